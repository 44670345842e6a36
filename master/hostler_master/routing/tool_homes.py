"""Chooses the replica that takes a model's tool calls, and keeps that choice."""

import asyncio
import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from hostler_common.errors import Unavailable
from hostler_master.fleet.pool import Pool
from hostler_master.fleet.recent_nodes import RecentNodes
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import Replica
from hostler_master.routing.job import Job
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.routing.shared_homes import nodes_with_all, plan_homes
from hostler_master.store.ledger import Ledger, LedgerEntry, ModelKey
from hostler_master.store.store import TIMEOUT_SECONDS

log = logging.getLogger("hostler.master")

MAX_AFFINITY_KEYS = 100_000


class _Move(NamedTuple):
    old: str
    new: str


class ToolHomes:
    """The one owner of where tool calls go. The picker asks it, and status reads it.

    Tool servers hold state, so a home stays for as long as it can take calls. A model's home is
    stored, so that masters agree on it. An affinity key's home is computed, and cached in memory.
    """

    def __init__(self, registry: Registry, ledger_cache: LedgerCache) -> None:
        self._registry = registry
        self._ledger_cache = ledger_cache
        self._moving = asyncio.Lock()
        self._unsaved: dict[ModelKey, _Move] = {}  # made while the store did not answer
        self._affinities: WeakKeyDictionary[Pool, RecentNodes[bytes]] = WeakKeyDictionary()

    def node_of(self, entry: LedgerEntry) -> str:
        """Returns the model's tool home, or "" if its tools have never been used."""
        move = self._unsaved.get(entry.key) if self._unsaved else None
        return move.new if move and move.old == entry.home else entry.home

    async def for_model(self, job: Job, entry: LedgerEntry, pool: Pool) -> Replica | None:
        """Returns the model's home, moved first if it cannot take calls.

        Only a new home must suit the job.
        """
        if pool.toolsets:
            return await self._for_toolset_user(job, entry, pool)
        if home := _usable(pool, self.node_of(entry), job):
            return home
        async with self._moving:
            for _ in range(2):  # another master's choice may be a node that we have just lost
                entry = self._ledger_cache.by_key.get(entry.key, entry)
                if home := _usable(pool, self.node_of(entry), job):
                    return home
                old, new = self.node_of(entry), pool.cheapest(job.may_go_to, tools=True)
                if new is not None and not self._ledger_cache.store_error:
                    await self._move({entry.key: _Move(entry.home, new.node.node_id)})
                # Without the store, which that may just have shown, masters agree only by computing the same.
                if self._ledger_cache.store_error and (
                    new := _rendezvous(pool.replicas, _hash(entry.identity), job)
                ):
                    await self._move({entry.key: _Move(entry.home, new.node.node_id)})
                if new is None:
                    return None
                _log_move(f"the tools of {entry.ids[0]}", old, new.node.node_id)
        entry = self._ledger_cache.by_key.get(entry.key, entry)
        return _usable(pool, self.node_of(entry), job) or pool.cheapest(job.may_go_to, tools=True)

    def is_with_its_toolsets(self, entry: LedgerEntry, pool: Pool) -> bool:
        home, group = self.node_of(entry), self._registry.toolset_groups[entry.key]
        keys = (group.toolsets[name] for name in pool.toolsets if name in group.toolsets)
        toolsets = filter(None, map(self._ledger_cache.by_key.get, keys))
        return bool(home) and all(self.node_of(toolset) == home for toolset in toolsets)

    def for_affinity_key(self, job: Job, entry: LedgerEntry, pool: Pool) -> Replica | None:
        """Rendezvous hashing gives every master the same choice. The cache keeps it when a node joins."""
        cached_with, candidates = pool, pool.replicas
        group = self._registry.toolset_groups[entry.key] if pool.toolsets else None
        if group and group.toolsets and (complete := nodes_with_all(group) & candidates.keys()):
            cached_with = group.members[group.toolsets[min(group.toolsets)]]
            candidates = {node_id: candidates[node_id] for node_id in complete}
        if cached_with not in self._affinities:
            self._affinities[cached_with] = RecentNodes(MAX_AFFINITY_KEYS)
        cache, hashed = self._affinities[cached_with], _hash(job.affinity)
        home = _usable(pool, cache.get(hashed), job) or _rendezvous(candidates, hashed, job)
        if home is None:
            return _rendezvous(pool.replicas, hashed, job)
        _log_move(f"an affinity key's tools of {job.record.model}", cache.get(hashed), home.node.node_id)
        cache.put(hashed, home.node.node_id)
        return home

    async def save_after_outages(self) -> None:
        while True:
            await self._ledger_cache.changes.wait_until(
                lambda: self._unsaved and not self._ledger_cache.store_error
            )
            async with self._moving:
                with suppress(Unavailable):
                    await self._save(dict(self._unsaved))

    async def _for_toolset_user(self, job: Job, entry: LedgerEntry, pool: Pool) -> Replica | None:
        """Returns the home of a model that shares toolsets.

        One model's failure moves no home, as the other models would lose their state.
        """
        home = _usable(pool, self.node_of(entry), job)
        if home is not None and self.is_with_its_toolsets(entry, pool):
            return home
        if self._plan(entry.key):
            async with self._moving:
                plan = self._plan(entry.key)
                entries = [self._ledger_cache.by_key[key] for key in plan]
                for moved in entries:
                    _log_move(f"the tools of {moved.ids[0]}", self.node_of(moved), plan[moved.key])
                if plan:
                    await self._move({moved.key: _Move(moved.home, plan[moved.key]) for moved in entries})
        entry = self._ledger_cache.by_key.get(entry.key, entry)
        group = self._registry.toolset_groups.get(entry.key)
        stand_in = _hash(group.name if group else entry.identity)
        return _usable(pool, self.node_of(entry), job) or _rendezvous(pool.replicas, stand_in, job)

    def _plan(self, asked: ModelKey) -> dict[ModelKey, str]:
        if (group := self._registry.toolset_groups.get(asked)) is None:
            return {}
        entries = filter(None, map(self._ledger_cache.by_key.get, group.members))
        homes = {entry.key: self.node_of(entry) for entry in entries if not entry.disabled}
        plan = plan_homes(asked, group, homes)
        if self._registry.is_settled:
            return plan
        heard_from = {"", *self._registry.nodes}  # another member's home may yet rejoin, with its state
        return {key: home for key, home in plan.items() if key == asked or homes[key] in heard_from}

    async def _move(self, moves: Mapping[ModelKey, _Move]) -> None:
        if not self._ledger_cache.store_error:
            with suppress(Unavailable):
                await self._save(moves)
                return
        self._unsaved.update(moves)
        self._ledger_cache.changes.notify()

    async def _save(self, moves: Mapping[ModelKey, _Move]) -> None:
        """Stores moves of tool homes. If another master has moved a home first, its choice stands."""

        def edit(ledger: Ledger) -> None:
            for entry in ledger.entries:
                if entry.key in moves and entry.home == moves[entry.key].old:
                    entry.home = moves[entry.key].new

        await self._ledger_cache.change(edit, TIMEOUT_SECONDS)
        for key in moves:
            self._unsaved.pop(key, None)


def _log_move(tools: str, old: str, new: str) -> None:
    if old not in ("", new):
        log.warning("%s moved from node %s to node %s; their servers' state is left behind", tools, old, new)


def _usable(pool: Pool, node_id: str, job: Job) -> Replica | None:
    replica = pool.replicas.get(node_id)
    return replica if replica is not None and job.is_taken_by(replica) else None


def _hash(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="replace"), digest_size=16).digest()


def _rendezvous(replicas: Mapping[str, Replica], hashed_key: bytes, job: Job) -> Replica | None:
    """Chooses a replica by rendezvous hashing, so that all masters agree without the store."""
    return max(
        filter(job.may_go_to, replicas.values()),
        key=lambda replica: hashlib.blake2b(hashed_key + replica.node.node_id.encode()).digest(),
        default=None,
    )
