"""Tells each open dashboard what has changed since it last asked.

Nothing is done while no page is open. Pages whose keys have the same patterns share one view.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import msgspec
from pydantic import BaseModel

from hostler_common.patterns import NameFilter
from hostler_master.accounts.caller import Caller
from hostler_master.declarations.cache import DeclarationCache
from hostler_master.status.cluster_status import ClusterStatus
from hostler_master.status.cursors import Cursors
from hostler_master.status.node_rows import load_row, node_row, without_load
from hostler_master.status.replica_rows import replica_row
from hostler_master.status.table import Table
from hostler_master.status.traffic import Traffic, traffic_row

MAX_VIEWS = 16
IDLE_VIEW_SECONDS = 60
ROWS_PER_SECOND = 2500  # that a view compares, so a small cluster is shown at once and a large one cheaply
MAX_STALE_SECONDS = 3
WORK_BETWEEN_PAUSES = 500  # about 2 ms

_TABLES = ("nodes", "loads", "replicas", "declarations", "refused", "traffic")


class DeclaredRow(BaseModel):
    name: str
    replicas: int = 0
    failure: str = ""


class _SharedView:
    """The cluster as keys with one set of patterns see it."""

    def __init__(self, revision: int) -> None:
        self.tables = {name: Table(revision) for name in _TABLES}
        self.revision = revision
        self.fresh_until = -float("inf")
        self.read_at = 0.0
        self.lock = asyncio.Lock()


class Feed:
    """Owns the views. Revisions are counted across them, so no new view can mistake an old cursor."""

    def __init__(
        self, status: ClusterStatus, cache: DeclarationCache, traffic: Traffic, clock: Callable[[], float]
    ) -> None:
        self._status = status
        self._cache = cache
        self._traffic = traffic
        self._clock = clock
        self._cursors = Cursors()
        self._revision = 0
        self._views: dict[tuple[NameFilter, bool], _SharedView] = {}  # the last to be read at the end

    async def changes(self, caller: Caller, cursors: Iterable[str]) -> dict[str, object]:
        """Returns what has changed since the cursors.

        With `whole`, the tables replace all that the reader had from this master.
        """
        view, after = self._view_for(caller), self._cursors.number_in(cursors)
        async with view.lock:
            if self._clock() >= view.fresh_until:
                await self._refresh(view, caller)
            is_whole = not max(table.floor for table in view.tables.values()) <= after <= view.revision
            tables: dict[str, dict[str, msgspec.Raw]] = {
                name: table.rows() if is_whole else table.changed_after(after)
                for name, table in view.tables.items()
            }
            return {"cursor": self._cursors.at(view.revision), "whole": is_whole, "tables": tables}

    def drop_idle(self) -> None:
        cutoff = self._clock() - IDLE_VIEW_SECONDS
        self._views = {scope: view for scope, view in self._views.items() if view.read_at > cutoff}

    def _view_for(self, caller: Caller) -> _SharedView:
        scope = caller.models, caller.has_tool_patterns
        view = self._views.pop(scope) if scope in self._views else _SharedView(self._revision + 1)
        self._views[scope] = view
        view.read_at = self._clock()
        if len(self._views) > MAX_VIEWS:
            del self._views[next(iter(self._views))]
        return view

    async def _refresh(self, view: _SharedView, caller: Caller) -> None:
        self._revision += 1
        revision, work = self._revision, 0
        for cost in self._follow(view.tables, caller, revision):
            work += cost
            if work > WORK_BETWEEN_PAUSES:
                work = 0
                await asyncio.sleep(0)
        rows = sum(map(len, view.tables.values()))
        view.revision = revision
        view.fresh_until = self._clock() + min(rows / ROWS_PER_SECOND, MAX_STALE_SECONDS)

    def _follow(self, tables: dict[str, Table], caller: Caller, revision: int) -> Iterator[int]:
        nodes = [(facts.node_id, facts) for facts in self._status.node_lister.facts(caller)]
        yield from tables["loads"].follow(nodes, load_row, revision)
        steady = ((node_id, without_load(facts)) for node_id, facts in nodes)
        yield from tables["nodes"].follow(steady, node_row, revision)

        # A model with no node is told from its namesakes by its public ID. No node's ID has a slash.
        replicas = (
            (f"{facts.node_id}/{facts.local_id}" if facts.node_id else f"/{facts.name}", facts)
            for facts in self._status.replica_lister.facts(caller)
        )
        yield from tables["replicas"].follow(replicas, partial(replica_row, caller=caller), revision)

        declared = ((row.name, row) for row in self._cache.declared if caller.sees(row.name))
        yield from tables["declarations"].follow(
            declared,
            lambda row: DeclaredRow(name=row.name, replicas=row.replicas, failure=row.failure),
            revision,
        )

        refused = ((f"{row.node_id}/{row.address}", row) for row in self._status.node_lister.refused())
        yield from tables["refused"].follow(refused, lambda row: row, revision)

        intervals = ((str(each.start), (each, each.changes)) for each in self._traffic.recent(time.time()))
        yield from tables["traffic"].follow(intervals, lambda facts: traffic_row(facts[0], caller), revision)
