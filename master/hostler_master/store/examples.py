"""The tables of tools' example requests. Blocking.

What a model wrote is kept by the version of a tool, which is a digest of its text, so equal tools share it.
A correction is kept by the toolset or model and the tool's name, and so outlasts the tool's versions.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sql

from hostler_common.rpc.examples import WRITE_SECONDS, Claim, Written
from hostler_master.store.revisions import last_revision, next_revision, next_revision_for_nodes
from hostler_master.store.upsert import upsert
from hostler_master.store.usage import DAY

KEPT_DAYS = 90  # after a node last had the tool
_REVISION = "examples"
_LOCK = "example_writers"
_AT_ONCE = 500

_written = sql.table(
    "hostler_examples",
    *map(sql.column, ("version", "examples", "model", "error", "writer")),
    *(sql.column(name, sql.Double) for name in ("claimed_at", "seen_at")),
)
_tools = sql.table(
    "hostler_example_tools",
    *map(sql.column, ("subject", "tool", "version", "correction")),
    sql.column("seen_at", sql.Double),
)


class ToolRow(NamedTuple):
    tool: str
    version: str
    seen_at: float
    correction: list[str] | None
    written: list[str] | None
    model: str | None
    error: str | None

    def examples_under(self, model: str) -> list[str] | None:
        """Returns None if they are yet to be written. Another model may succeed where one has failed."""
        if self.correction is not None:
            return self.correction
        return None if self.error and self.model != model else self.written


class Counts(NamedTuple):
    subject: str
    tools: int
    corrected: int
    written: int
    failed: int


def revision(connection: sql.Connection) -> int:
    """Returns the number of the last correction or reset."""
    return last_revision(connection, _REVISION)


def read_tools(connection: sql.Connection, subject: str, tool: str | None = None) -> list[ToolRow]:
    own = (_tools.c.tool, _tools.c.version, _tools.c.seen_at, _tools.c.correction)
    query = sql.select(*own, _written.c.examples, _written.c.model, _written.c.error).select_from(_joined())
    return sorted(
        ToolRow(name, version, seen_at, _decoded(correction), _decoded(written), model, error)
        for name, version, seen_at, correction, written, model, error in connection.execute(
            query.where(_of(subject, tool))
        )
    )


def count_tools(connection: sql.Connection) -> list[Counts]:
    is_answered = sql.and_(_tools.c.correction.is_(None), _written.c.examples.is_not(None))
    kinds = (
        _tools.c.correction.is_not(None),
        sql.and_(is_answered, _written.c.error == ""),
        sql.and_(is_answered, _written.c.error != ""),
    )
    counts = (sql.func.count(sql.case((kind, 1))) for kind in kinds)
    query = sql.select(_tools.c.subject, sql.func.count(), *counts).select_from(_joined())
    return sorted(Counts(*row) for row in connection.execute(query.group_by(_tools.c.subject)))


def note_tools(connection: sql.Connection, subject: str, versions: Mapping[str, str], now: float) -> None:
    """Records the tools that a node has. A tool that is gone stays listed only if it has a correction."""
    next_revision(connection, _LOCK)
    known = {row.tool: row for row in read_tools(connection, subject)}
    changed = [
        {"subject": subject, "tool": tool, "version": version, "seen_at": now}
        for tool, version in versions.items()
        if (row := known.get(tool)) is None or row.version != version or row.seen_at < now - DAY / 2
    ]
    upsert(connection, _tools, ["subject", "tool"], changed)
    for some in _in_parts([row["version"] for row in changed]):
        connection.execute(_written.update().where(_written.c.version.in_(some)).values(seen_at=now))
    gone = [tool for tool, row in known.items() if tool not in versions and row.correction is None]
    for some in _in_parts(gone):
        connection.execute(_tools.delete().where(_of(subject), _tools.c.tool.in_(some)))


def claim(connection: sql.Connection, version: str, model: str, writer: str, now: float) -> Claim:
    """Lets one node write a version's examples, and keeps others from it for a while."""
    next_revision(connection, _LOCK)
    if row := connection.execute(sql.select(_written).where(_written.c.version == version)).first():
        if row.examples is not None and not (row.error and row.model != model):
            return Claim.ALREADY_WRITTEN
        if row.examples is None and row.writer != writer and now - row.claimed_at < WRITE_SECONDS:
            return Claim.TAKEN
    _write(connection, version, None, model, "", writer, now)
    return Claim.GRANTED


def save(connection: sql.Connection, version: str, model: str, written: Written, now: float) -> None:
    _write(connection, version, json.dumps(written.examples), model, written.error, "", now)


def correct(connection: sql.Connection, subject: str, tool: str, examples: Sequence[str]) -> bool:
    """Returns whether the tool is known."""
    _begin_change(connection)
    update = _tools.update().where(_of(subject, tool)).values(correction=json.dumps(examples))
    return bool(connection.execute(update).rowcount)


def reset(connection: sql.Connection, subject: str, tool: str | None) -> int:
    """Deletes the corrections and what was written, so that it is written anew. Returns how many tools."""
    _begin_change(connection)
    versions = sql.select(_tools.c.version).where(_of(subject, tool))
    connection.execute(_written.delete().where(_written.c.version.in_(versions)))
    return connection.execute(_tools.update().where(_of(subject, tool)).values(correction=None)).rowcount


def delete_unused(connection: sql.Connection, now: float) -> None:
    """Deletes only what a model can write again."""
    next_revision(connection, _LOCK)
    long_ago = now - KEPT_DAYS * DAY
    connection.execute(_written.delete().where(_written.c.seen_at < long_ago))
    connection.execute(_tools.delete().where(_tools.c.seen_at < long_ago, _tools.c.correction.is_(None)))


def _begin_change(connection: sql.Connection) -> None:
    next_revision(connection, _LOCK)
    next_revision_for_nodes(connection, _REVISION)


def _write(
    connection: sql.Connection,
    version: str,
    examples: str | None,
    model: str,
    error: str,
    writer: str,
    now: float,
) -> None:
    row = {"version": version, "examples": examples, "model": model, "error": error, "writer": writer}
    upsert(connection, _written, ["version"], [row | {"claimed_at": now, "seen_at": now}])


def _joined() -> sql.Join:
    return _tools.outerjoin(_written, _tools.c.version == _written.c.version)


def _of(subject: str, tool: str | None = None) -> sql.ColumnElement[bool]:
    return sql.and_(_tools.c.subject == subject, sql.true() if tool is None else _tools.c.tool == tool)


def _decoded(stored: str | None) -> list[str] | None:
    return None if stored is None else list(json.loads(stored))


def _in_parts(values: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (values[start : start + _AT_ONCE] for start in range(0, len(values), _AT_ONCE))
