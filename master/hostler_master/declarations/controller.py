"""Takes each declaration's next step, and sends each node the desired states that it lacks."""

import asyncio
import logging
import time
from collections import Counter
from functools import partial

import msgspec
from msgspec.structs import replace

from hostler_common.errors import StoreError
from hostler_common.rpc.route_pb2 import DesiredState, MasterMessage
from hostler_common.spec.versions import Version, keys_beyond_hub
from hostler_master.declarations.cache import DeclarationCache
from hostler_master.declarations.kept_replicas import choose_kept
from hostler_master.declarations.node_status import NodeStatus, key_of, statuses_of
from hostler_master.declarations.rollout import assignment_for, next_step
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import NodeConnection
from hostler_master.fleet.sessions import NodeSessions
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.store.declarations import Declaration

log = logging.getLogger("hostler.master")

REVIEW_SECONDS = 1
PAUSE_IN_PASSES = 10  # so that a large cluster that keeps changing costs a tenth of the event loop


class Controller:
    """Drives rollouts on every master. None leads, as a step is stored only if its row is unchanged."""

    def __init__(
        self, cache: DeclarationCache, registry: Registry, ledger_cache: LedgerCache, sessions: NodeSessions
    ) -> None:
        self._cache = cache
        self._registry = registry
        self._ledger_cache = ledger_cache
        self._sessions = sessions
        self._absent_since: dict[str, float] = {}
        self._asked_about: set[str] = set()

    async def run(self) -> None:
        await self._registry.changes.wait_until(lambda: self._cache.rows)
        seen: object = None
        while True:
            await self._registry.changes.wait_until(partial(self._differs_from, seen), REVIEW_SECONDS)
            if self._differs_from(seen) or self._absent_since:
                seen = self._inputs()
                steps, busy_seconds = await self._decide()
                if await self._store(steps):
                    await asyncio.sleep(busy_seconds * PAUSE_IN_PASSES)
                else:
                    seen = None
                    await asyncio.sleep(REVIEW_SECONDS)

    def _inputs(self) -> object:
        registry, stored = self._registry, (self._cache.changes, self._ledger_cache.readings)
        return registry.reports, registry.is_settled, registry.peers.elsewhere, stored

    def _differs_from(self, seen: object) -> bool:
        return self._inputs() != seen

    async def _decide(self) -> tuple[list[Declaration], float]:
        """Sends the desired states of the rows. Returns those that should change, and the time it took."""
        rows, nodes = self._cache.declared, self._registry.nodes
        held = {name for node in nodes.values() for name in node.observed_states}
        removed = [row for name in held if (row := self._cache.rows.get(name)) and not row.wanted]
        kept_counts = Counter(node_id for row in rows for node_id in row.kept_on)
        about_to_load = {n for row in rows for n in row.kept_on if _is_about_to_load(nodes.get(n), row.name)}
        self._asked_about, steps, busy_seconds = set(), [], 0.0
        for row in (*removed, *rows):
            began, statuses = time.monotonic(), statuses_of(row, self._registry)
            self._send_desired_states(row, statuses)
            if row.wanted and (step := self._step(row, statuses, kept_counts, about_to_load)) != row:
                steps.append(step)
                kept_counts.update(newcomers := set(step.kept_on).difference(row.kept_on))
                about_to_load |= newcomers
            busy_seconds += time.monotonic() - began
            await asyncio.sleep(0)
        self._absent_since = {n: since for n, since in self._absent_since.items() if n in self._asked_about}
        return steps, busy_seconds

    def _step(
        self,
        row: Declaration,
        statuses: dict[str, NodeStatus],
        kept_counts: Counter[str],
        about_to_load: set[str],
    ) -> Declaration:
        registry = self._registry
        entry = self._ledger_cache.by_key.get(key_of(row.name))
        sees_all = registry.is_settled or all(n in registry.nodes for n in (entry.holders if entry else ()))
        row = next_step(row, statuses, self._may_return, sees_all=sees_all)
        if entry and entry.disabled:
            return replace(row, kept_on=())
        return replace(row, kept_on=choose_kept(row, statuses, self._may_return, kept_counts, about_to_load))

    def _may_return(self, node_id: str) -> bool:
        """Returns whether a node that is not connected to this master may yet come back."""
        registry, node = self._registry, self._registry.nodes.get(node_id)
        if node_id in self._ledger_cache.ledger.drained or (node and node.departed_at is None):
            return False
        if node_id in registry.peers.elsewhere:
            return not registry.peers.elsewhere[node_id]
        self._asked_about.add(node_id)
        since = self._absent_since.setdefault(node_id, registry.uptime)
        return registry.uptime - since < registry.timings.replace_grace or (
            node is None and not registry.is_settled
        )

    def _send_desired_states(self, row: Declaration, statuses: dict[str, NodeStatus]) -> None:
        for node_id, status in statuses.items():
            node, assignment = self._registry.nodes[node_id], assignment_for(row, status)
            observed = node.observed_states.get(row.name)
            if assignment is None or (observed and observed.assignment == assignment):
                continue
            if node.last_sent.get(row.name) != (row.revision, assignment):
                node.last_sent[row.name] = row.revision, assignment
                version = _as_sent_to(node, row.target) if assignment.version and row.target else b""
                wanted = DesiredState(
                    name=row.name, revision=row.revision, assignment=assignment, version=version
                )
                self._sessions.send(node, MasterMessage(desired_state=wanted))

    async def _store(self, steps: list[Declaration]) -> bool:
        """Returns False if the store is down."""
        for step in steps:
            if self._cache.store.error:
                return False
            before = self._cache.rows[step.name]
            try:
                after = await self._cache.change(step.name, partial(_if_unchanged, step))
            except StoreError as error:
                self._cache.store.note(error)
                return False
            _log_change(before, after)
        return True


def _if_unchanged(step: Declaration, stored: Declaration, _: int) -> Declaration | None:
    return step if stored.revision == step.revision else None


def _is_about_to_load(node: NodeConnection | None, name: str) -> bool:
    if node is None or name not in node.replicas or name not in node.observed_states:
        return False
    return not (node.replicas[name].is_resident or node.observed_states[name].load_error)


def _as_sent_to(node: NodeConnection, version: Version) -> bytes:
    """Encodes a version for a node, without the values of the keys that the node will refuse."""
    if node.snapshot.from_master != "any":
        blanked = dict.fromkeys(keys_beyond_hub(version.document), "")
        version = replace(version, document=version.document | blanked)
    return msgspec.json.encode(version)


def _log_change(before: Declaration, after: Declaration) -> None:
    if after.failure and not before.failure:
        log.error(
            "the rollout of %s has stopped, and its earlier version serves: %s", after.name, after.failure
        )
    if before.is_rolling_out and after.stable and after.stable == after.wanted:
        log.info("%s is rolled out at version %s", after.name, after.stable.id)
    if after.kept_on != before.kept_on:
        log.info("%s is kept loaded on %s", after.name, ", ".join(after.kept_on) or "no node")
