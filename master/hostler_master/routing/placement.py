"""Chooses the replica for one attempt at a job."""

from collections.abc import Collection
from functools import partial

from hostler_common.errors import NotFound, Refusal, Unavailable
from hostler_common.operations import TOOL_OPERATIONS
from hostler_master.fleet.pool import Pool
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import Replica
from hostler_master.routing.job import Job
from hostler_master.routing.resolver import Resolver
from hostler_master.routing.tool_homes import ToolHomes
from hostler_master.store.public_ids import LedgerEntry


class Placement:
    def __init__(self, registry: Registry, resolver: Resolver, homes: ToolHomes) -> None:
        self._registry = registry
        self._resolver = resolver
        self._homes = homes

    async def place(self, job: Job, tried: Collection[Replica]) -> tuple[Pool, Replica]:
        """The replica takes requests, has the job's features, and is not among those tried."""
        public_id, tools = job.request.public_id, job.request.operation in TOOL_OPERATIONS
        job.record.model = self._resolver.known_id(public_id)
        if self._resolver.nodes_may_be_rejoining:
            await self._resolver.await_rejoining_nodes(public_id, partial(self._has_enough_nodes, job))
        entry, pool = await self._resolver.resolve(public_id, tools=tools)
        job.record.model = entry.ids[0]
        if job.node_id:
            replica = _named_replica(job, pool, tried)
        elif not tools:
            unsuited = [r for r in pool.replicas.values() if not job.can_run_on(r)] if job.features else []
            replica = pool.choose(self._registry.clock(), [*tried, *unsuited], job.conversation)
        elif job.affinity:
            replica = self._homes.for_affinity_key(job.affinity, pool, tried, job.can_run_on)
        else:
            replica = await self._homes.for_model(entry, pool, tried, job.can_run_on)
        if replica is None:
            raise _no_replica(job, pool)
        if not job.can_run_on(replica):  # a tool home is not moved for this, as it would lose its state
            raise _too_old(job, replica)
        return pool, replica

    def _has_enough_nodes(self, job: Job, entry: LedgerEntry, pool: Pool) -> bool:
        """Whether a node that has yet to rejoin could neither avert a refusal nor hold the tools' state."""
        if job.node_id:
            return job.node_id in pool.replicas
        usable = [r for r in pool.replicas.values() if r.node.accepts_requests and job.can_run_on(r)]
        if job.request.operation not in TOOL_OPERATIONS:
            return bool(usable)
        if job.affinity:
            return False  # its home is a hash over all the nodes
        home = self._homes.node_of(entry)
        return (not home or home in self._registry.members) and any(replica.mcp for replica in usable)


def _named_replica(job: Job, pool: Pool, tried: Collection[Replica]) -> Replica | None:
    replica = pool.replicas.get(job.node_id)
    if replica is None:
        raise NotFound(f'node "{job.node_id[:200]}" has no replica of {job.request.public_id}')
    return replica if replica.node.accepts_requests and replica not in tried else None


def _no_replica(job: Job, pool: Pool) -> Refusal:
    for replica in pool.replicas.values():
        if replica.node.accepts_requests and not job.can_run_on(replica):
            return _too_old(job, replica)
    return Unavailable(f"every replica of {job.request.public_id} is on a node that is drained or stopping")


def _too_old(job: Job, replica: Replica) -> Refusal:
    missing = ", ".join(sorted(job.features - replica.node.features))
    return Unavailable(
        f"this request needs {missing}, which node {replica.node.node_id} lacks; upgrade that node"
    )
