"""The routes by which an operator steers models, and stops the master."""

import asyncio
from copy import copy
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter
from pydantic import BaseModel, Field

from hostler_common.config.settings import Config
from hostler_common.errors import BackendFailed, BadRequest, DeadlineExceeded, NotFound
from hostler_common.logs import audit
from hostler_common.rpc import route_pb2
from hostler_master.accounts.caller import Caller
from hostler_master.api.admin.auditing import audited
from hostler_master.api.admin.background import BackgroundWorkOf
from hostler_master.api.admin.bodies import Body, Done, Listing
from hostler_master.api.mcp.capabilities import start_servers
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import Replica
from hostler_master.http.fastapi_bridge import CallerOf, RecordOf
from hostler_master.routing.aliases import Aliases
from hostler_master.routing.dispatch import Dispatcher
from hostler_master.routing.job import Job
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.routing.node_request import ask
from hostler_master.routing.record import RequestRecord
from hostler_master.routing.resolver import Resolver
from hostler_master.routing.tool_homes import ToolHomes
from hostler_master.store import public_ids
from hostler_master.store.ledger import Ledger


class ModelName(Body):
    model: str = Field(description="A public model ID")


Wait = Annotated[bool, Field(description="If false, what takes more than a moment is answered with 202")]


class Load(ModelName):
    wait: Wait = True
    node_id: str | None = Field(default=None, description="Left out, the master chooses a replica")


class NewHome(ModelName):
    node_id: str


class Unload(Body):
    model: str | None = Field(default=None, description="Left out, every model of the node")
    node_id: str | None = Field(
        default=None, description="Left out, the model's every node, or else the master's own"
    )
    target: Literal["all", "text", "embeddings"] = "all"
    wait: Wait = True


class Log(BaseModel):
    node_id: str
    lines: list[str]


@dataclass
class Admin:
    config: Config
    stopping: asyncio.Event
    registry: Registry
    ledger_cache: LedgerCache
    aliases: Aliases
    resolver: Resolver
    dispatcher: Dispatcher
    homes: ToolHomes

    def routes(self) -> APIRouter:
        routes = APIRouter(tags=["admin"])
        for verb in (self.load, self.unload, self.disable, self.enable, self.forget, self.move_tools):
            path = "/router/v1/" + verb.__name__.replace("_", "-")
            routes.post(path, response_model_exclude_none=True)(verb)
        return routes

    def keyed_routes(self) -> APIRouter:
        """Returns the routes that need the admin key in every profile."""
        routes = APIRouter(tags=["admin"])
        routes.get("/router/v1/logs")(self.logs)
        routes.post("/router/v1/shutdown", response_model_exclude_none=True)(self.shutdown)
        return routes

    async def load(
        self, wanted: Load, caller: CallerOf, record: RecordOf, background: BackgroundWorkOf
    ) -> Done:
        """Load a model on one replica, and start its MCP servers. A hang-up does not stop it."""
        work = self._load(wanted, caller, record)
        return await (work if wanted.wait else background.begin(work))

    async def unload(
        self, caller: CallerOf, record: RecordOf, background: BackgroundWorkOf, wanted: Unload | None = None
    ) -> Done:
        """Unload once running requests have ended."""
        wanted = wanted or Unload()
        work = self._unload(wanted, caller, record)
        return await (work if wanted.wait else background.begin(work))

    async def disable(self, wanted: ModelName, caller: CallerOf) -> Done:
        """Make a model answer 404 until it is enabled, across restarts."""
        with audited(caller, "disable", model=wanted.model):
            await self.ledger_cache.change(
                lambda ledger: setattr(ledger.find(wanted.model), "disabled", True)
            )
        return Done()

    async def enable(self, wanted: ModelName, caller: CallerOf) -> Done:
        """Serve a disabled model again."""
        with audited(caller, "enable", model=wanted.model):
            await self.ledger_cache.change(
                lambda ledger: setattr(ledger.find(wanted.model), "disabled", False)
            )
        return Done()

    async def forget(self, wanted: ModelName, caller: CallerOf) -> Done:
        """Free an alias, or an ID with no replica, and hand it to the model that waits for it."""
        view = self.registry.view()

        def edit(ledger: Ledger) -> str | None:
            public_ids.reconcile(ledger, view)
            successor = public_ids.forget(ledger, wanted.model, view)
            return next(name for name in successor.ids if name != wanted.model) if successor else None

        with audited(caller, "forget", model=wanted.model):
            return Done(handed_to=await self.ledger_cache.change(edit))

    async def move_tools(self, wanted: NewHome, caller: CallerOf) -> Done:
        """Make a node the model's tool home now, even if its copy differs. No data moves with it."""
        with audited(caller, "move_tools", model=wanted.model, node=wanted.node_id):
            await self.homes.move_by_hand(self._public_id(wanted.model, caller), wanted.node_id)
        return Done(node_id=wanted.node_id)

    async def logs(
        self, caller: CallerOf, record: RecordOf, model: str, node_id: str | None = None
    ) -> Listing[Log]:
        """Show the recent output of a model's backend and tool servers, with secrets removed."""
        replicas = self._replicas(self._public_id(model, caller), node_id)
        bodies = await self._ask_each(replicas, route_pb2.Request(read_log=route_pb2.ReadLog()), record)
        try:
            outputs = [msgspec.json.decode(body, type=list[str]) for body in bodies]
        except ValueError as error:
            raise BackendFailed("a node sent a malformed log") from error
        pairs = zip(replicas, outputs, strict=True)
        return Listing(data=[Log(node_id=replica.node.node_id, lines=lines) for replica, lines in pairs])

    async def shutdown(self, caller: CallerOf) -> Done:
        """Stop this master as SIGTERM would."""
        audit(caller.name, "shutdown")
        self.stopping.set()
        return Done()

    async def _load(self, wanted: Load, caller: Caller, record: RequestRecord) -> Done:
        model = self._public_id(wanted.model, caller)
        await self.resolver.look_for_new_file(model)
        request = route_pb2.Request(load=route_pb2.Load(), public_id=model)
        job = Job(record, request, caller=caller, node_id=wanted.node_id or "")
        node_request, _ = await self.dispatcher.send(job)
        node_request.close()
        audit(caller.name, "load", model=record.model, node=record.node)
        report = node_request.replica.report
        if report.weights and report.mcp and not report.mcp_capabilities and not wanted.node_id:
            await start_servers(self.dispatcher, model, caller, record.request_id)
        await self.resolver.await_reports(
            [node_request.replica], loaded=bool(node_request.replica.report.weights)
        )
        return Done(node_id=job.record.node)

    async def _unload(self, wanted: Unload, caller: Caller, record: RequestRecord) -> Done:
        if wanted.model is not None:
            replicas = self._replicas(self._public_id(wanted.model, caller), wanted.node_id)
        else:
            node = self.registry.nodes.get(wanted.node_id or self.config.cluster.node_id)
            if node is None or node.departed_at is not None:
                raise (NotFound if wanted.node_id else BadRequest)(
                    "name a model, or the node_id of a connected node"
                )
            capability = {"text": "completion", "embeddings": "embedding"}.get(wanted.target)
            replicas = [r for r in node.replicas.values() if capability in (None, *r.report.capabilities)]
        audit(caller.name, "unload", model=wanted.model or "*", node=wanted.node_id or "")
        await self._ask_each(replicas, route_pb2.Request(unload=route_pb2.Unload()), record)
        await self.resolver.await_reports(replicas, loaded=False)
        return Done()

    def _public_id(self, name: str, caller: Caller) -> str:
        """Resolves a name. A model wins over an alias, or one that an alias hides could not be managed."""
        return name if name in self.ledger_cache.by_id else self.aliases.first(name, caller)

    def _replicas(self, public_id: str, node_id: str | None) -> list[Replica]:
        pool = self.registry.pools.get(self.ledger_cache.ledger.find(public_id).key)
        replicas = [r for name, r in sorted(pool.replicas.items()) if node_id in (None, name)] if pool else []
        if node_id and not replicas:
            raise NotFound(f'node "{node_id[:200]}" has no replica of {public_id}')
        return replicas

    async def _ask_each(
        self, replicas: list[Replica], request: route_pb2.Request, record: RequestRecord
    ) -> list[bytes]:
        request.request_id, limit = record.request_id, self.config.limits.control_bytes
        try:
            async with asyncio.timeout(self.config.limits.queue_timeout + 10):
                return await asyncio.gather(*(ask(replica, copy(request), limit) for replica in replicas))
        except TimeoutError:
            raise DeadlineExceeded("a node did not answer within limits.queue_timeout") from None
