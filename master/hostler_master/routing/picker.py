"""Chooses the replica for one attempt at a job."""

from functools import partial

from hostler_common.errors import NotFound, RequestError, Unavailable
from hostler_master.fleet.pool import Pool
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import Replica
from hostler_master.routing.job import Job
from hostler_master.routing.resolver import Resolver
from hostler_master.routing.tool_homes import ToolHomes
from hostler_master.store.ledger import LedgerEntry


class ReplicaPicker:
    def __init__(self, registry: Registry, resolver: Resolver, homes: ToolHomes) -> None:
        self._registry = registry
        self._resolver = resolver
        self._homes = homes

    async def place(self, job: Job) -> tuple[Pool, Replica]:
        """Chooses a replica that takes requests and has not failed this job, and returns it with its pool."""
        public_id, tools = job.model, job.is_for_tools
        job.record.model = self._resolver.known_id(public_id, job.caller)
        if self._resolver.nodes_may_be_rejoining:
            await self._resolver.await_rejoining_nodes(public_id, partial(self._has_enough_nodes, job))
        entry, pool = await self._resolver.resolve(public_id, job.caller, tools=tools)
        job.record.model = entry.ids[0]
        if pool.load_failed_after_eviction and job.operation != "load":
            job.may_evict = False  # or a client that retries would empty one node after another
        if _starts_tools(job, entry, pool):
            job.starts_tools = tools = True
        if job.node_id:
            self._require_verified(job, entry, pool)
            replica = _named_replica(job, pool)
        elif not tools:
            replica = pool.choose(self._registry.clock(), job.may_go_to, job.prompt)
        elif job.affinity:
            replica = await self._homes.affinities.replica_for(job, entry, pool)
        else:
            replica = await self._homes.for_model(job, entry, pool)
        if replica is None:
            raise _no_replica(job, pool)
        return pool, replica

    def _require_verified(self, job: Job, entry: LedgerEntry, pool: Pool) -> None:
        node = self._registry.nodes.get(job.node_id)
        is_waiting = job.node_id in entry.holders and job.node_id not in pool.replicas
        if is_waiting and node and node.departed_at is None and entry.local_id in node.replicas:
            cause = "its files are broken, or are still being hashed"
            raise Unavailable(f"node {job.node_id} does not serve {job.model} now, as {cause}")

    def _has_enough_nodes(self, job: Job, entry: LedgerEntry, pool: Pool) -> bool:
        """Returns whether the job can be placed without waiting for nodes that have yet to rejoin."""
        if job.node_id:
            return job.node_id in pool.replicas
        has_replica = any(map(job.may_go_to, pool.replicas.values()))
        if not (job.is_for_tools or _starts_tools(job, entry, pool)):
            return has_replica
        if job.affinity:
            return False  # its home may be any of the nodes
        home = self._homes.node_of(entry)
        if pool.toolsets and not self._homes.is_with_its_toolsets(entry, pool):
            return False
        return (not home or home in self._registry.nodes) and has_replica


def _starts_tools(job: Job, entry: LedgerEntry, pool: Pool) -> bool:
    return job.operation == "load" and not entry.weights and pool.has_mcp


def _named_replica(job: Job, pool: Pool) -> Replica | None:
    replica = pool.replicas.get(job.node_id)
    if replica is None:
        raise NotFound(f'node "{job.node_id[:200]}" has no replica of {job.model}')
    return replica if job.is_taken_by(replica) else None


def _no_replica(job: Job, pool: Pool) -> RequestError:
    for replica in pool.replicas.values():
        if replica.is_hung or replica.report.load_failed_after_eviction:
            return Unavailable(f"{job.model} on node {replica.node.node_id}: {replica.report.error}")
    if job.request.evicts_nothing and any(map(job.is_taken_by, pool.replicas.values())):
        cause = ", and has no room without evicting another model; pin it, or load it" if job.may_load else ""
        return Unavailable(f"{job.model} is not loaded{cause}")
    return Unavailable(f"every replica of {job.model} is on a node that is drained or stopping")
