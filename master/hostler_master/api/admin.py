"""The routes by which an operator sees and steers the cluster."""

import asyncio
from typing import Literal

import msgspec
from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ConfigDict, Field

from hostler_common import route_pb2
from hostler_common.errors import BackendFailed, BadRequest, DeadlineExceeded, NotFound
from hostler_master.fleet.replicas import Replica
from hostler_master.master import Master
from hostler_master.routing.job import Job
from hostler_master.routing.node_request import ask
from hostler_master.routing.resolver import SNAPSHOT_SECONDS
from hostler_master.status.cluster_status import NodeRow, RefusedRow, ReplicaRow
from hostler_master.store import public_ids
from hostler_master.store.public_ids import Ledger


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ModelName(Body):
    model: str = Field(description="A public model ID")


class NodeName(Body):
    node_id: str


class Load(ModelName):
    node_id: str | None = Field(default=None, description="Left out, the master chooses a replica")


class Unload(Body):
    model: str | None = Field(default=None, description="Left out, every model of the node")
    node_id: str | None = Field(
        default=None, description="Left out, the model's every node, or else the master's own"
    )
    target: Literal["all", "text", "embeddings"] = "all"


class Done(BaseModel):
    ok: bool = True
    node_id: str | None = None
    handed_to: str | None = Field(
        default=None, description="The model that took over a forgotten ID, by its former ID"
    )


class ReplicaList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ReplicaRow]


class NodeList(BaseModel):
    object: Literal["list"] = "list"
    data: list[NodeRow]
    store_error: str | None = None
    refused: list[RefusedRow] = Field(default=[], description="Nodes that tried to join in the last 30 s")


class Log(BaseModel):
    node_id: str
    lines: list[str]


class LogList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Log]


class Admin:
    def __init__(self, master: Master) -> None:
        self._master = master
        self._registry = master.registry
        self._directory = master.directory
        self._limits = master.config.limits

    def routes(self) -> APIRouter:
        routes = APIRouter(tags=["admin"])
        routes.get("/metrics", response_class=Response)(self.metrics)
        for listing in (self.models, self.nodes):
            routes.get(f"/router/v1/{listing.__name__}")(listing)
        for verb in (self.load, self.unload, self.disable, self.enable, self.forget, self.drain, self.resume):
            routes.post(f"/router/v1/{verb.__name__}", response_model_exclude_none=True)(verb)
        return routes

    def keyed_routes(self) -> APIRouter:
        """These need the admin key in every profile."""
        routes = APIRouter(tags=["admin"])
        routes.get("/router/v1/logs")(self.logs)
        routes.post("/router/v1/shutdown", response_model_exclude_none=True)(self.shutdown)
        return routes

    async def models(self) -> ReplicaList:
        """Every replica of every model, with its state and errors."""
        await self._directory.caught_up()
        return ReplicaList(data=self._master.status.replicas())

    async def nodes(self) -> NodeList:
        """Every node, with those that left in the last hour."""
        await self._directory.caught_up()
        status = self._master.status
        return NodeList(
            data=status.nodes(), store_error=self._directory.store_error or None, refused=status.refused()
        )

    async def metrics(self) -> Response:
        """Prometheus metrics."""
        status = self._master.status
        state = status.replicas(), status.nodes(), not self._directory.store_error
        return Response(
            await asyncio.to_thread(self._master.metrics.render, *state), media_type=CONTENT_TYPE_LATEST
        )

    async def load(self, wanted: Load, http: Request) -> Done:
        """Load a model on one replica, and answer once it is ready. A hang-up does not stop it."""
        request = route_pb2.Request(operation=route_pb2.LOAD, public_id=wanted.model)
        job = Job(http.state.record, request, node_id=wanted.node_id or "")
        node_request, _ = await self._master.dispatcher.send(job)
        node_request.close()
        await self._await_reports([node_request.replica], loaded=bool(node_request.replica.report.weights))
        return Done(node_id=job.record.node)

    async def unload(self, http: Request, wanted: Unload | None = None) -> Done:
        """Unload once running requests have ended."""
        wanted = wanted or Unload()
        if wanted.model is not None:
            replicas = self._replicas(wanted.model, wanted.node_id)
        else:
            member = self._registry.members.get(wanted.node_id or self._master.config.cluster.node_id)
            if member is None or member.departed_at is not None:
                raise (NotFound if wanted.node_id else BadRequest)(
                    "name a model, or the node_id of a connected node"
                )
            capability = {"text": "completion", "embeddings": "embedding"}.get(wanted.target)
            replicas = [r for r in member.replicas.values() if capability in (None, *r.report.capabilities)]
        await self._ask_each(replicas, route_pb2.UNLOAD, http)
        await self._await_reports(replicas, loaded=False)
        return Done()

    async def disable(self, wanted: ModelName) -> Done:
        """Make a model answer 404 until it is enabled, across restarts."""
        await self._directory.change(lambda ledger: setattr(ledger.find(wanted.model), "disabled", True))
        return Done()

    async def enable(self, wanted: ModelName) -> Done:
        """Serve a disabled model again."""
        await self._directory.change(lambda ledger: setattr(ledger.find(wanted.model), "disabled", False))
        return Done()

    async def forget(self, wanted: ModelName) -> Done:
        """Free an alias, or an ID with no replica, and hand it to the model that waits for it."""
        view = self._registry.view()

        def edit(ledger: Ledger) -> str | None:
            public_ids.reconcile(ledger, view)
            heir = public_ids.forget(ledger, wanted.model, view)
            return next(name for name in heir.ids if name != wanted.model) if heir else None

        return Done(handed_to=await self._directory.change(edit))

    async def drain(self, wanted: NodeName) -> Done:
        """Give a node no new requests until it is resumed, across restarts."""
        if wanted.node_id not in self._registry.members:
            raise NotFound(f'node "{wanted.node_id[:200]}" was not found')
        await self._directory.change(
            lambda ledger: setattr(ledger, "drained", sorted({*ledger.drained, wanted.node_id}))
        )
        return Done()

    async def resume(self, wanted: NodeName) -> Done:
        """Give a drained node requests again."""
        if wanted.node_id not in (*self._registry.members, *self._directory.ledger.drained):
            raise NotFound(f'node "{wanted.node_id[:200]}" was not found')
        await self._directory.change(
            lambda ledger: setattr(ledger, "drained", sorted({*ledger.drained} - {wanted.node_id}))
        )
        return Done()

    async def logs(self, http: Request, model: str, node_id: str | None = None) -> LogList:
        """The recent output of a model's backend and tool servers, with secrets removed."""
        replicas = self._replicas(model, node_id)
        bodies = await self._ask_each(replicas, route_pb2.READ_LOG, http)
        try:
            outputs = [msgspec.json.decode(body, type=list[str]) for body in bodies]
        except ValueError as error:
            raise BackendFailed("a node sent a malformed log") from error
        return LogList(
            data=[
                Log(node_id=r.node.node_id, lines=lines) for r, lines in zip(replicas, outputs, strict=True)
            ]
        )

    async def shutdown(self) -> Done:
        """Stop this master as SIGTERM would."""
        self._master.stopping.set()
        return Done()

    def _replicas(self, public_id: str, node_id: str | None) -> list[Replica]:
        pool = self._registry.pools.get(self._directory.ledger.find(public_id).key)
        replicas = [r for name, r in sorted(pool.replicas.items()) if node_id in (None, name)] if pool else []
        if node_id and not replicas:
            raise NotFound(f'node "{node_id[:200]}" has no replica of {public_id}')
        return replicas

    async def _ask_each(
        self, replicas: list[Replica], operation: route_pb2.Operation, http: Request
    ) -> list[bytes]:
        request_id, limit = http.state.record.request_id, self._limits.control_bytes
        try:
            async with asyncio.timeout(self._limits.queue_timeout + 10):
                return await asyncio.gather(
                    *(
                        ask(replica, route_pb2.Request(operation=operation, request_id=request_id), limit)
                        for replica in replicas
                    )
                )
        except TimeoutError:
            raise DeadlineExceeded("a node did not answer within limits.queue_timeout") from None

    async def _await_reports(self, replicas: list[Replica], *, loaded: bool) -> None:
        """A snapshot travels apart from the reply. Waiting for it lets the next listing agree with us."""

        def agrees(replica: Replica) -> bool:
            return replica.is_loaded if loaded else replica.report.state == "stopped"

        await self._registry.changes.wait_until(lambda: all(map(agrees, replicas)), SNAPSHOT_SECONDS)
