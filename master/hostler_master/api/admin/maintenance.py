"""The routes that change the cluster while it serves: draining a node, and reloading configs."""

import asyncio
from contextlib import nullcontext
from dataclasses import dataclass

import msgspec
from fastapi import APIRouter
from pydantic import BaseModel, Field

from hostler_common.config.reloading import READ_SECONDS, LiveConfig, Reloaded
from hostler_common.errors import (
    BadRequest,
    ConfigError,
    Conflict,
    DeadlineExceeded,
    NotFound,
    RequestError,
    Unavailable,
)
from hostler_common.rpc import route_pb2
from hostler_master.accounts.caller import Caller
from hostler_master.api.admin.auditing import audited
from hostler_master.api.admin.bodies import Body, Done
from hostler_master.fleet.known_nodes import KnownNodes
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import NodeConnection
from hostler_master.fleet.sessions import NodeSessions
from hostler_master.http.fastapi_bridge import CallerOf
from hostler_master.routing.ledger_cache import POLL_SECONDS, LedgerCache
from hostler_master.routing.node_request import ask_node

IDLE_LOOKS = 3  # in a row, and POLL_SECONDS apart, so that every master has heard of the drain


class NodeName(Body):
    node_id: str


class Drain(NodeName):
    wait: bool = Field(default=False, description="Answer once the node has no request left")


class Reload(Body):
    node_id: str | None = Field(default=None, description="Left out, this master and then all its nodes")


class NodeReload(BaseModel):
    node_id: str
    changed: list[str] = []
    needs_restart: list[str] = []
    error: str | None = Field(default=None, description="Why nothing changed there")


class ReloadOutcome(BaseModel):
    ok: bool = Field(description="False if a node has an error")
    changed: list[str]
    needs_restart: list[str]
    nodes: list[NodeReload]


@dataclass
class Maintenance:
    live: LiveConfig
    stopping: asyncio.Event
    registry: Registry
    known_nodes: KnownNodes
    sessions: NodeSessions
    ledger_cache: LedgerCache

    def routes(self) -> APIRouter:
        routes = APIRouter(tags=["admin"])
        for verb in (self.drain, self.resume, self.reload):
            routes.post(f"/router/v1/{verb.__name__}", response_model_exclude_none=True)(verb)
        return routes

    async def drain(self, wanted: Drain, caller: CallerOf) -> Done:
        """Give a node no new requests until it is resumed, across restarts."""
        node_id = wanted.node_id
        self._require_known(node_id)
        was_drained = node_id in self.ledger_cache.ledger.drained
        with nullcontext() if was_drained else audited(caller, "drain", node=node_id):
            await self.ledger_cache.change(
                lambda ledger: setattr(ledger, "drained", sorted({*ledger.drained, node_id}))
            )
        if wanted.wait:
            await self._await_idle(node_id)
        return Done()

    async def resume(self, wanted: NodeName, caller: CallerOf) -> Done:
        """Give a drained node requests again."""
        if wanted.node_id not in self.ledger_cache.ledger.drained:
            self._require_known(wanted.node_id)
        with audited(caller, "resume", node=wanted.node_id):
            await self.ledger_cache.change(
                lambda ledger: setattr(ledger, "drained", sorted({*ledger.drained} - {wanted.node_id}))
            )
        return Done()

    async def reload(self, caller: CallerOf, wanted: Reload | None = None) -> ReloadOutcome:
        """Read the YAML, key files and certificates again, as SIGHUP does. Each reads its own."""
        connections, own = list(self.registry.nodes.values()), Reloaded()
        if wanted and wanted.node_id:
            connections = [self._node(wanted.node_id)]
        else:
            try:
                own = await self.live.reload(caller.name)
            except ConfigError as error:
                raise BadRequest(f"nothing was changed: {error}") from error
            connections = [
                node for node in connections if node.departed_at is None and node.address != "local"
            ]
        nodes = await asyncio.gather(*(self._reload_node(connection, caller) for connection in connections))
        return ReloadOutcome(
            ok=not any(node.error for node in nodes),
            changed=own.changed,
            needs_restart=own.needs_restart,
            nodes=sorted(nodes, key=lambda node: node.node_id),
        )

    def _require_known(self, node_id: str) -> None:
        if node_id not in self.known_nodes.missing():
            self._node(node_id)

    def _node(self, node_id: str) -> NodeConnection:
        if node_id not in self.registry.nodes:
            raise NotFound(f'node "{node_id[:200]}" was not found')
        return self.registry.nodes[node_id]

    async def _await_idle(self, node_id: str) -> None:
        seconds, idle_looks = self.live.config.limits.drain_timeout, 0
        deadline = self.registry.clock() + seconds
        while True:
            idle_looks = idle_looks + 1 if await self.sessions.is_idle(node_id) else 0
            if node_id not in self.ledger_cache.ledger.drained:
                raise Conflict(f"{node_id} was resumed before it was idle")
            if idle_looks == IDLE_LOOKS:
                return
            if self.stopping.is_set():
                raise Unavailable(f"the master is stopping; {node_id} stays drained")
            if not idle_looks and self.registry.clock() > deadline:
                raise DeadlineExceeded(
                    f"{node_id} is still busy after limits.drain_timeout ({seconds:g} s); it stays drained"
                )
            await asyncio.sleep(POLL_SECONDS)

    async def _reload_node(self, node: NodeConnection, caller: Caller) -> NodeReload:
        node_id = node.node_id
        request = route_pb2.Request(reload=route_pb2.Reload(), caller=caller.name)
        try:
            async with asyncio.timeout(READ_SECONDS + 5):
                body = await ask_node(node, request, self.live.config.limits.control_bytes)
            outcome = msgspec.json.decode(body, type=Reloaded)
        except (RequestError, TimeoutError, ValueError) as error:
            return NodeReload(node_id=node_id, error=str(error) or "it did not answer")
        return NodeReload(node_id=node_id, changed=outcome.changed, needs_restart=outcome.needs_restart)
