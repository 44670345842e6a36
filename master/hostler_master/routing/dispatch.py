"""Takes a request from a public ID to a replica that answers it, moving it only when that is safe."""

import asyncio
from dataclasses import dataclass

from hostler_common import route_pb2
from hostler_common.errors import (
    BackendFailed,
    NodeLost,
    NotFound,
    QueueFull,
    Refusal,
    StaleModel,
    Unavailable,
)
from hostler_common.operations import TOOL_OPERATIONS
from hostler_master.fleet.pool import Lease, Pool
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import Replica
from hostler_master.routing.directory import Directory
from hostler_master.routing.node_request import NodeRequest
from hostler_master.store import public_ids
from hostler_master.store.public_ids import LedgerEntry

MAX_ATTEMPTS = 4
REJOIN_SECONDS = 5  # after the master starts, a request waits this long for its model's nodes
CATCH_UP_SECONDS = 1  # for a node's snapshot, which travels apart from its replies
POLL_SECONDS = 0.02

_BUSY_STATUSES = (502, 503, 504)


@dataclass(slots=True)
class Job:
    request: route_pb2.Request
    body: bytes = b""
    conversation: int | None = None
    affinity: str = ""
    node_id: str = ""  # only this node will do
    # What it came to, for logs and metrics.
    model: str = ""
    node: str = ""


class Dispatcher:
    def __init__(self, registry: Registry, directory: Directory) -> None:
        self._registry = registry
        self._directory = directory
        self._moving_home = asyncio.Lock()

    async def resolve(self, public_id: str, *, tools: bool = False) -> tuple[LedgerEntry, Pool]:
        entry, pool = self._look_up(public_id)
        if entry is None or pool is None:
            entry, pool = await self._resolve_slowly(public_id)
        if tools and not pool.has_mcp:
            raise NotFound(
                f'MCP model "{public_id}" was not found: its mcp_enabled or its node\'s mcp.enabled is off'
            )
        return entry, pool

    def has_choice(self, public_id: str) -> bool:
        pool = self._look_up(public_id)[1]
        return pool is not None and len(pool.replicas) > 1

    async def send(self, job: Job) -> tuple[NodeRequest, route_pb2.Reply]:
        """Returns once a reply has begun. The caller closes what it is given."""
        request = job.request
        tools = request.operation in TOOL_OPERATIONS
        tried: list[Replica] = []
        failure: Refusal | None = None
        for attempt in range(1, MAX_ATTEMPTS + 1):
            try:
                pool, replica = await self._place(job, tools, tried)
            except Unavailable as error:
                raise failure or error from None
            job.node = replica.node.node_id
            replica.picked(self._registry.clock())
            lease = Lease(pool, replica, uses_backend=not tools or replica.tools_need_backend)
            node_request = NodeRequest(lease, request, job.body)
            try:
                reply = await node_request.head()
            except BaseException as error:
                node_request.close()
                if not isinstance(error, Refusal) or not self._may_move(error, replica, request.operation):
                    raise
                if isinstance(error, StaleModel):
                    await self._await_snapshot(replica)
                else:
                    tried.append(replica)
                failure = error
                continue
            if reply.status < 500 or reply.status == 501:
                replica.succeeded()
                return node_request, reply
            replica.failed(self._registry.clock())
            tried.append(replica)
            others = any(
                other.node.accepts_requests and other not in tried for other in pool.replicas.values()
            )
            if reply.status not in _BUSY_STATUSES or not others or attempt == MAX_ATTEMPTS:
                return node_request, reply
            node_request.close()
        assert failure is not None
        raise failure

    async def ask(self, replica: Replica, request: route_pb2.Request, limit: int) -> bytes:
        """An errand for one replica, which never moves."""
        pool = self._registry.pools.get(replica.key) or Pool()
        with NodeRequest(Lease(pool, replica, uses_backend=False), request, b"") as node_request:
            await node_request.head()
            return await node_request.read_all(limit)

    def _may_move(self, error: Refusal, replica: Replica, operation: int) -> bool:
        is_call = operation == route_pb2.CALL_TOOL
        if not isinstance(error, BackendFailed | Unavailable):
            return False
        if isinstance(error, BackendFailed) and not (is_call and error.started):
            replica.failed(self._registry.clock())
        if is_call and error.started:
            return False
        # Tools keep their state at home, so a passing hitch there is no reason to leave.
        is_passing = type(error) in (QueueFull, Unavailable) or (
            error.started and not isinstance(error, NodeLost)
        )
        return not (operation in TOOL_OPERATIONS and is_passing)

    async def _place(self, job: Job, tools: bool, tried: list[Replica]) -> tuple[Pool, Replica]:
        public_id = job.request.public_id
        job.model = known.ids[0] if (known := self._directory.by_id.get(public_id)) else ""
        entry, pool = await self.resolve(public_id, tools=tools)
        job.model = entry.ids[0]
        if job.node_id:
            if job.node_id not in pool.replicas:
                raise NotFound(f'node "{job.node_id[:200]}" has no replica of {public_id}')
            chosen = pool.replicas[job.node_id]
            replica = chosen if chosen.node.accepts_requests and chosen not in tried else None
        elif not tools:
            replica = pool.choose(self._registry.clock(), tried, job.conversation)
        elif job.affinity:
            replica = pool.choose_by_key(job.affinity, tried)
        elif (replica := pool.tool_replica(entry.home, tried)) is None:
            pool, replica = await self._find_home(public_id, tried)
        if replica is None:
            raise Unavailable(f"every replica of {public_id} is on a node that is drained or stopping")
        return pool, replica

    async def _find_home(self, public_id: str, tried: list[Replica]) -> tuple[Pool, Replica | None]:
        home = self._directory.by_id[public_id].home
        while home and home not in self._registry.members and self._registry.uptime < REJOIN_SECONDS:
            await asyncio.sleep(POLL_SECONDS)
        entry, pool = await self.resolve(public_id, tools=True)
        async with self._moving_home:
            for _ in range(2):  # another master's choice may be a node that we have just lost
                entry = self._directory.by_key.get(entry.key, entry)
                # Without the store, masters can only agree by computing the same thing.
                by_hash = bool(self._directory.store_error)
                if pool.tool_replica(entry.home, tried) is None and (
                    new := pool.choose_by_key(entry.identity, tried) if by_hash else pool.choose_home(tried)
                ):
                    await self._directory.move_home(entry.key, entry.home, new.node.node_id)
        entry = self._directory.by_key.get(entry.key, entry)
        return pool, pool.tool_replica(entry.home, tried) or pool.choose_home(tried)

    def _look_up(self, public_id: str) -> tuple[LedgerEntry | None, Pool | None]:
        entry = self._directory.by_id.get(public_id)
        if entry is not None and entry.disabled:
            raise NotFound(f'model "{public_id}" was not found: it is disabled')
        return entry, None if entry is None else self._registry.pools.get(entry.key)

    async def _resolve_slowly(self, public_id: str) -> tuple[LedgerEntry, Pool]:
        await self._directory.caught_up()
        await self._recheck_broken(public_id)
        while True:
            entry, pool = self._look_up(public_id)
            if entry is not None and pool is not None:
                return entry, pool
            if entry is None or not entry.holders or self._registry.uptime >= REJOIN_SECONDS:
                raise self._absence(public_id, entry)
            await asyncio.sleep(POLL_SECONDS)

    async def _recheck_broken(self, public_id: str) -> None:
        """A file mended a moment ago works at once. One still broken gives the caller its cause."""
        entry, pool = self._look_up(public_id)
        broken = self._registry.pools.get((entry.local_id if entry else public_id, ""))
        replicas = (
            [r for r in broken.replicas.values() if not entry or r.node.node_id in entry.holders]
            if broken
            else []
        )
        if pool is None and replicas:
            await self.ask(replicas[0], route_pb2.Request(operation=route_pb2.RESCAN), 1024)
            await self._await_snapshot(replicas[0])

    async def _await_snapshot(self, replica: Replica) -> None:
        member, report = replica.node, replica.report
        deadline = self._registry.clock() + CATCH_UP_SECONDS
        while member.replicas.get(replica.key[0]) is replica and replica.report is report:
            if self._registry.clock() > deadline or member.departed_at is not None:
                break
            await asyncio.sleep(POLL_SECONDS)
        await self._directory.caught_up()

    def _absence(self, public_id: str, entry: LedgerEntry | None) -> Refusal:
        if entry is None and self._directory.store_error:
            offered = any(name == public_id for name, _ in self._registry.pools)
            if offered:
                return Unavailable(f"{public_id} is new, and gets its public ID when the store is back")
        heir = entry and public_ids.heir(self._directory.ledger, public_id, self._registry.view())
        if entry is None or not (entry.holders or heir):
            return NotFound(f'model "{public_id[:200]}" was not found')
        remedy = f"if it is gone for good, `hostler forget {public_id}` frees the ID"
        if heir:
            remedy += f" for the different model that is now served as {heir.ids[0]}"
        return Unavailable(f"{public_id} has no replica that is up; {remedy}")
