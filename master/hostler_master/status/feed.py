"""Tells each open dashboard what has changed since it last asked.

Nothing is done while no page is open. Pages whose keys have the same patterns share one board.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import msgspec
from pydantic import BaseModel

from hostler_common.patterns import Patterns
from hostler_master.accounts.caller import Caller
from hostler_master.declarations.book import Book
from hostler_master.status.cluster_status import ClusterStatus
from hostler_master.status.cursors import Cursors
from hostler_master.status.node_rows import load_row, node_row, without_load
from hostler_master.status.replica_rows import replica_row
from hostler_master.status.table import Table
from hostler_master.status.traffic import Traffic, traffic_row

MAX_BOARDS = 16
IDLE_BOARD_SECONDS = 60
ROWS_PER_SECOND = 2500  # that a board compares, so a small cluster is shown at once and a large one cheaply
MAX_STALE_SECONDS = 3
WORK_BETWEEN_PAUSES = 500  # about 2 ms

_TABLES = ("nodes", "loads", "replicas", "declarations", "refused", "traffic")


class DeclaredRow(BaseModel):
    name: str
    replicas: int = 0
    failure: str = ""


class _Board:
    """The cluster as keys with one set of patterns see it."""

    def __init__(self, revision: int) -> None:
        self.tables = {name: Table(revision) for name in _TABLES}
        self.revision = revision
        self.fresh_until = -float("inf")
        self.read_at = 0.0
        self.lock = asyncio.Lock()


class Feed:
    """Owns the boards. Revisions are counted across them, so no new board can mistake an old cursor."""

    def __init__(
        self, status: ClusterStatus, book: Book, traffic: Traffic, clock: Callable[[], float]
    ) -> None:
        self._status = status
        self._book = book
        self._traffic = traffic
        self._clock = clock
        self._cursors = Cursors()
        self._revision = 0
        self._boards: dict[tuple[Patterns, bool], _Board] = {}  # the last to be read at the end

    async def changes(self, caller: Caller, cursors: Iterable[str]) -> dict[str, object]:
        """With `whole`, the tables replace all that the reader had from this master."""
        board, after = self._board_of(caller), self._cursors.number_in(cursors)
        async with board.lock:
            if self._clock() >= board.fresh_until:
                await self._refresh(board, caller)
            is_whole = not max(table.floor for table in board.tables.values()) <= after <= board.revision
            tables: dict[str, dict[str, msgspec.Raw]] = {
                name: table.rows() if is_whole else table.changed_after(after)
                for name, table in board.tables.items()
            }
            return {"cursor": self._cursors.at(board.revision), "whole": is_whole, "tables": tables}

    def drop_idle(self) -> None:
        cutoff = self._clock() - IDLE_BOARD_SECONDS
        self._boards = {view: board for view, board in self._boards.items() if board.read_at > cutoff}

    def _board_of(self, caller: Caller) -> _Board:
        view = caller.grant.models, bool(caller.grant.tools)
        board = self._boards.pop(view) if view in self._boards else _Board(self._revision + 1)
        self._boards[view] = board
        board.read_at = self._clock()
        if len(self._boards) > MAX_BOARDS:
            del self._boards[next(iter(self._boards))]
        return board

    async def _refresh(self, board: _Board, caller: Caller) -> None:
        self._revision += 1
        revision, work = self._revision, 0
        for cost in self._follow(board.tables, caller, revision):
            work += cost
            if work > WORK_BETWEEN_PAUSES:
                work = 0
                await asyncio.sleep(0)
        rows = sum(map(len, board.tables.values()))
        board.revision = revision
        board.fresh_until = self._clock() + min(rows / ROWS_PER_SECOND, MAX_STALE_SECONDS)

    def _follow(self, tables: dict[str, Table], caller: Caller, revision: int) -> Iterator[int]:
        nodes = [(facts.node_id, facts) for facts in self._status.node_survey.facts(caller)]
        yield from tables["loads"].follow(nodes, load_row, revision)
        steady = ((node_id, without_load(facts)) for node_id, facts in nodes)
        yield from tables["nodes"].follow(steady, node_row, revision)

        # A model with no node is told from its namesakes by its public ID. No node's ID has a slash.
        replicas = (
            (f"{facts.node_id}/{facts.local_id}" if facts.node_id else f"/{facts.name}", facts)
            for facts in self._status.replica_survey.facts(caller)
        )
        yield from tables["replicas"].follow(replicas, partial(replica_row, caller=caller), revision)

        declared = ((row.name, row) for row in self._book.declared if caller.sees(row.name))
        yield from tables["declarations"].follow(
            declared,
            lambda row: DeclaredRow(name=row.name, replicas=row.replicas, failure=row.failure),
            revision,
        )

        refused = ((f"{row.node_id}/{row.address}", row) for row in self._status.node_survey.refused())
        yield from tables["refused"].follow(refused, lambda row: row, revision)

        intervals = ((str(each.start), (each, each.changes)) for each in self._traffic.recent(time.time()))
        yield from tables["traffic"].follow(intervals, lambda facts: traffic_row(facts[0], caller), revision)
