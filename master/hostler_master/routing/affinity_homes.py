"""Gives each affinity key a tool home of its own, and keeps that choice."""

import logging
import time
from contextlib import suppress
from functools import partial

from hostler_common.errors import StoreError, Unavailable
from hostler_common.tasks import KeyedSemaphore
from hostler_master.fleet.pool import Pool
from hostler_master.fleet.recent_nodes import RecentNodes
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import Replica
from hostler_master.routing.home_rules import HomeRules
from hostler_master.routing.job import Job
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.routing.rendezvous import choose_node, hash_of
from hostler_master.routing.shared_homes import nodes_with_all
from hostler_master.store import affinities
from hostler_master.store.client import StoreClient
from hostler_master.store.ledger import LedgerEntry
from hostler_master.store.store import Store

log = logging.getLogger("hostler.master")

MAX_CACHED = 100_000


class AffinityHomes:
    """Homes are stored, so that masters agree and a restart moves none. Without the store, a hash decides.

    The store is asked at a key's first call, and again after nodes have come, gone or been drained.
    """

    def __init__(self, store: Store, registry: Registry, ledger_cache: LedgerCache, rules: HomeRules) -> None:
        self._store = StoreClient(store, "")
        self._registry = registry
        self._ledger_cache = ledger_cache
        self._rules = rules
        self._turns = KeyedSemaphore(1)
        self._last_known: RecentNodes[str] = RecentNodes(MAX_CACHED)
        self._confirmed: RecentNodes[tuple[int, str]] = RecentNodes(MAX_CACHED)  # by the offers' version too

    async def replica_for(self, job: Job, entry: LedgerEntry, pool: Pool) -> Replica | None:
        key = self._id(entry, pool, job.affinity)
        if replica := job.usable(pool, self._confirmed.get((self._registry.offers_version, key))):
            return replica
        home = await self._settle(
            job, key, "", self._last_known.get(key) or self._first_home(job, entry, pool)
        )
        if replica := job.usable(pool, home):
            return replica
        allowed = (
            each.node.node_id for each in self._rules.destinations(entry, pool, home) if job.may_go_to(each)
        )
        if not (new := choose_node(hash_of(job.affinity), self._preferred(entry, pool, set(allowed)))):
            if reason := self._rules.why_held(entry, pool, home):
                raise Unavailable(reason)
            return None
        if pool.toolsets and pool.toolsets[0] != entry.local_id and home not in entry.holders:
            return pool.replicas[new]  # The home stays, as it is its toolset's too.
        log.warning("an affinity key's tools of %s moved from node %s to node %s", entry.ids[0], home, new)
        return job.usable(pool, await self._settle(job, key, home, new))

    async def node_of(self, entry: LedgerEntry, pool: Pool, affinity: str) -> str:
        key = self._id(entry, pool, affinity)
        if not self._ledger_cache.store_error:
            with suppress(StoreError):
                return await self._store.run(partial(affinities.read, affinity=key))
        return self._last_known.get(key)

    def close(self) -> None:
        self._store.close()

    def _id(self, entry: LedgerEntry, pool: Pool, affinity: str) -> str:
        """A model shares its affinity keys' homes with its first toolset."""
        return hash_of(f"{(pool.toolsets or entry.ids)[0]}\n{affinity}").hex()

    def _first_home(self, job: Job, entry: LedgerEntry, pool: Pool) -> str:
        """A node that is away counts until it is released, as the key may be older than the table."""
        here = {
            node_id
            for node_id, replica in pool.replicas.items()
            if replica.mcp and replica.node.state != "drained"
        }
        absent = entry.tools_digests.keys() - pool.replicas.keys()
        away = {node_id for node_id in absent if not self._rules.is_released(entry, node_id)}
        return choose_node(hash_of(job.affinity), self._preferred(entry, pool, here) | away)

    def _preferred(self, entry: LedgerEntry, pool: Pool, node_ids: set[str]) -> set[str]:
        """Returns the nodes that have all the models which share toolsets with this one, if any has."""
        group = self._registry.toolset_groups.get(entry.key) if pool.toolsets else None
        return (nodes_with_all(group) & node_ids if group else None) or node_ids

    async def _settle(self, job: Job, key: str, old: str, new: str) -> str:
        version, caller = self._registry.offers_version, job.caller.name
        if new and not self._ledger_cache.store_error:
            with suppress(StoreError):
                async with self._turns.of(caller):
                    settle = partial(affinities.settle, affinity=key, caller=caller, old=old, new=new)
                    new = await self._store.run(partial(settle, now=time.time()))
                self._confirmed.put((version, key), new)
        self._last_known.put(key, new)
        return new
