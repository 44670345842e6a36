"""Chooses the replica that takes a model's tool calls, and keeps that choice."""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from hostler_common.config.settings import Config
from hostler_common.errors import NotFound, Unavailable
from hostler_master.fleet.pool import Pool
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import Replica
from hostler_master.routing.affinity_homes import AffinityHomes
from hostler_master.routing.home_rules import HomeRules
from hostler_master.routing.job import Job
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.routing.rendezvous import choose_node, hash_of
from hostler_master.routing.shared_homes import plan_homes, serving_nodes
from hostler_master.store.ledger import Ledger, LedgerEntry, ModelKey
from hostler_master.store.store import TIMEOUT_SECONDS, Store
from hostler_master.store.usage import DAY

log = logging.getLogger("hostler.master")


class _Move(NamedTuple):
    old: str
    new: str
    leaves_state: bool


class ToolHomes:
    """The one owner of where tool calls go. The picker asks it, and status reads it.

    A model's home is stored, so that masters agree on it. It moves only as HomeRules allow.
    """

    def __init__(self, config: Config, store: Store, registry: Registry, ledger_cache: LedgerCache) -> None:
        self.rules = HomeRules(config, registry, ledger_cache)
        self.affinities = AffinityHomes(store, registry, ledger_cache, self.rules)
        self._registry = registry
        self._ledger_cache = ledger_cache
        self._moving = asyncio.Lock()
        self._unsaved: dict[ModelKey, _Move] = {}  # made while the store did not answer

    def node_of(self, entry: LedgerEntry) -> str:
        """Returns the model's tool home, or "" if its tools have never been used."""
        move = self._unsaved.get(entry.key) if self._unsaved else None
        return move.new if move and move.old == entry.home else entry.home

    async def for_model(self, job: Job, entry: LedgerEntry, pool: Pool) -> Replica | None:
        """Returns the model's home, moved first if it cannot take calls and may move. Raises Unavailable."""
        home = job.usable(pool, self.node_of(entry))
        if home is not None and (not pool.toolsets or self.is_with_its_toolsets(entry, pool)):
            return home
        await (self._move_group(entry.key) if pool.toolsets else self._move_alone(job, entry.key, pool))
        entry = self._ledger_cache.by_key.get(entry.key, entry)
        if home := job.usable(pool, self.node_of(entry)):
            return home
        for held, its_pool in [(entry, pool), *self._held_toolsets(entry, pool)]:
            if reason := self.rules.why_held(held, its_pool, self.node_of(held)):
                raise Unavailable(
                    reason if job.caller.sees(held.ids[0]) else f"a toolset of {job.model} is away"
                )
        # One request's failure moves no shared home, but stateless servers can answer it elsewhere.
        stand_ins = self.rules.destinations(entry, pool, self.node_of(entry))
        return _by_hash(entry, filter(job.may_go_to, stand_ins))

    def is_with_its_toolsets(self, entry: LedgerEntry, pool: Pool) -> bool:
        home = self.node_of(entry)
        return bool(home) and all(self.node_of(toolset) == home for toolset, _ in self._toolsets(entry, pool))

    async def in_use(self, entry: LedgerEntry, pool: Pool, affinity: str) -> list[Replica]:
        """Returns the replicas on which a tool call to this model may be running."""
        home = await self.affinities.node_of(entry, pool, affinity) if affinity else self.node_of(entry)
        return [
            each for node_id, each in pool.replicas.items() if node_id == home or (each.mcp and each.leases)
        ]

    def notice(self, entry: LedgerEntry, pool: Pool) -> str:
        """Returns what status should say of a home that holds calls up, or has lately left data behind."""
        if reason := self.rules.why_held(entry, pool, home := self.node_of(entry)):
            return reason
        if entry.former_home and time.time() - entry.moved_at < DAY:
            return f"its tools moved from node {entry.former_home} to {home}, without any data kept there"
        return ""

    async def move_by_hand(self, public_id: str, node_id: str) -> None:
        """Moves a home against any rule, with those of the models that share it and its toolsets."""
        entry = self._ledger_cache.ledger.find(public_id)
        group, pool = self._registry.toolset_groups.get(entry.key), self._registry.pools.get(entry.key)
        pools = group.members if group else {entry.key: pool or Pool()}
        there = {
            key for key, each in pools.items() if node_id in each.replicas and each.replicas[node_id].mcp
        }
        if entry.key not in there:
            raise NotFound(f'node "{node_id[:200]}" does not serve the tools of {public_id}')
        async with self._moving:
            entries = filter(None, map(self._ledger_cache.by_key.get, there))
            sharing = [each.key for each in entries if self.node_of(each) == self.node_of(entry)]
            await self._save(self._moves(dict.fromkeys(sharing, node_id)))

    async def save_after_outages(self) -> None:
        while True:
            await self._ledger_cache.changes.wait_until(
                lambda: self._unsaved and not self._ledger_cache.store_error
            )
            async with self._moving:
                with suppress(Unavailable):
                    await self._save(dict(self._unsaved))

    async def _move_alone(self, job: Job, key: ModelKey, pool: Pool) -> None:
        async with self._moving:
            for _ in range(2):  # another master's choice may be a node that we have just lost
                entry = self._ledger_cache.by_key.get(key)
                if entry is None or job.usable(pool, old := self.node_of(entry)):
                    return
                allowed = self.rules.destinations(entry, pool, old, is_unused=job.chosen_home == old)
                candidates = set(filter(job.may_go_to, allowed))
                if (new := pool.cheapest(candidates.__contains__, tools=True)) is None:
                    return
                if not self._ledger_cache.store_error:
                    await self._move({key: new.node.node_id})
                # Without the store, which that may just have shown, masters agree only by computing the same.
                if self._ledger_cache.store_error:
                    new = _by_hash(entry, candidates) or new
                    await self._move({key: new.node.node_id})
                job.chosen_home = new.node.node_id

    async def _move_group(self, asked: ModelKey) -> None:
        if self._plan(asked):
            async with self._moving:
                if plan := self._plan(asked):
                    await self._move(plan)

    def _plan(self, asked: ModelKey) -> dict[ModelKey, str]:
        if (group := self._registry.toolset_groups.get(asked)) is None:
            return {}
        entries = filter(None, map(self._ledger_cache.by_key.get, group.members))
        homes, allowed = {}, {}
        for entry in (entry for entry in entries if not entry.disabled):
            pool, homes[entry.key] = group.members[entry.key], self.node_of(entry)
            movable = {
                replica.node.node_id for replica in self.rules.destinations(entry, pool, homes[entry.key])
            }
            allowed[entry.key] = movable | (serving_nodes(group, entry.key) & {homes[entry.key]})
            if entry.key == asked and not homes[asked] and self._held_toolsets(entry, pool):
                return {}
        plan = plan_homes(asked, group, homes, allowed)
        if self._registry.is_settled:
            return plan
        heard_from = {"", *self._registry.nodes}  # another member's home may yet rejoin
        return {key: home for key, home in plan.items() if key == asked or homes[key] in heard_from}

    def _toolsets(self, entry: LedgerEntry, pool: Pool) -> list[tuple[LedgerEntry, Pool]]:
        if (group := self._registry.toolset_groups.get(entry.key)) is None:
            return []
        keys = (group.toolsets[name] for name in pool.toolsets if name in group.toolsets)
        return [
            (each, group.members[each.key]) for each in filter(None, map(self._ledger_cache.by_key.get, keys))
        ]

    def _held_toolsets(self, entry: LedgerEntry, pool: Pool) -> list[tuple[LedgerEntry, Pool]]:
        """Returns the model's toolsets that wait for a node which has the model too."""
        return [
            (toolset, its_pool)
            for toolset, its_pool in self._toolsets(entry, pool)
            if (home := self.node_of(toolset)) in entry.holders
            and self.rules.why_held(toolset, its_pool, home)
        ]

    def _moves(self, new_homes: Mapping[ModelKey, str]) -> dict[ModelKey, _Move]:
        moves = {}
        for key, new in new_homes.items():
            entry, pool = self._ledger_cache.by_key[key], self._registry.pools.get(key, Pool())
            old, replica = self.node_of(entry), pool.replicas.get(new)
            leaves_state = old not in ("", new) and not (
                replica and self.rules.loses_no_data(entry, pool, old, replica)
            )
            moves[key] = _Move(entry.home, new, leaves_state)
            if old not in ("", new):
                loss = "; their servers' state is left behind" if leaves_state else ""
                log.warning("the tools of %s moved from node %s to node %s%s", entry.ids[0], old, new, loss)
        return moves

    async def _move(self, new_homes: Mapping[ModelKey, str]) -> None:
        moves = self._moves(new_homes)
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
                if (move := moves.get(entry.key)) and entry.home == move.old != move.new:
                    entry.home, entry.former_home = move.new, move.old if move.leaves_state else ""
                    entry.moved_at = time.time()

        await self._ledger_cache.change(edit, TIMEOUT_SECONDS)
        for key in moves:
            self._unsaved.pop(key, None)


def _by_hash(entry: LedgerEntry, replicas: Iterable[Replica]) -> Replica | None:
    by_node = {replica.node.node_id: replica for replica in replicas}
    return by_node.get(choose_node(hash_of(entry.identity), by_node))
