"""The tables of usage: counts by hour, key and model, and each key's last use. Blocking.

Hours and days are counted from 1970, in UTC.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sql

from hostler_master.store.revisions import last_revision, next_revision
from hostler_master.store.upsert import insert_for, upsert

HOUR, DAY = 3600, 86_400
HOURLY_DAYS = 35  # after these, a day's rows are merged into that of its first hour
KEPT_DAYS = 400
MAX_TOTALS = 100_000
COUNTS = ("requests", "prompt_tokens", "completion_tokens", "tool_calls")

_COUNTER = "usage"


def _numbers(*names: str) -> list[sql.ColumnClause[int]]:
    return [sql.column(name, sql.BigInteger) for name in names]


_usage = sql.table("hostler_usage", sql.column("key"), sql.column("model"), *_numbers("hour", *COUNTS))
HOURS = _usage.c.hour
_uses = sql.table(
    "hostler_key_uses", sql.column("name"), sql.column("last_used", sql.Double), *_numbers("revision")
)
_writers = sql.table(
    "hostler_usage_writers", sql.column("writer"), sql.column("sealed_at", sql.Double), *_numbers("batch")
)


class UsageRow(msgspec.Struct):
    hour: int
    key: str
    model: str
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    tool_calls: int = 0


class Batch(msgspec.Struct):
    """What one master counted in a while. It never changes, so saving it again adds nothing."""

    writer: str  # new with each process
    number: int
    sealed_at: float
    rows: list[UsageRow]
    last_uses: dict[str, float]


class Activity(NamedTuple):
    revision: int
    day: int
    last_uses: Mapping[str, float] = {}
    tokens: Mapping[str, int] = {}  # by key, on that day


@dataclass(frozen=True)
class UsageQuery:
    by: Sequence[str]  # of key, model, hour and day
    since: float
    key: str | None = None
    model: str | None = None
    sees: Callable[[str], bool] | None = None  # It picks the models, for a caller with patterns.


Totals = dict[tuple[Any, ...], tuple[int, ...]]  # COUNTS, by the values of a query's `by`


def save(connection: sql.Connection, batch: Batch) -> None:
    revision = next_revision(connection, _COUNTER)
    ours = _writers.c.writer == batch.writer
    if (connection.execute(sql.select(_writers.c.batch).where(ours)).scalar() or 0) >= batch.number:
        return  # it was saved, and the answer was lost
    connection.execute(_writers.delete().where(ours))
    connection.execute(
        _writers.insert().values(writer=batch.writer, batch=batch.number, sealed_at=batch.sealed_at)
    )
    _add_counts(connection, list(map(msgspec.structs.asdict, batch.rows)))
    _note_uses(connection, batch, revision)


def read_activity(connection: sql.Connection, seen: int, day: int) -> Activity:
    """Returns the last use, and the tokens on `day`, of each key that has been used after revision `seen`."""
    revision = last_revision(connection, _COUNTER)
    if revision == seen:
        return Activity(revision, day)
    is_new = _uses.c.revision > (seen if revision > seen else 0)  # a lower one means that it was emptied
    uses = connection.execute(sql.select(_uses.c.name, _uses.c.last_used).where(is_new))
    spent = sql.func.sum(_usage.c.prompt_tokens + _usage.c.completion_tokens)
    # The hours are listed, and not given as a range, so that the index finds each key's rows.
    today = (
        HOURS.in_(range(day * 24, day * 24 + 24)),
        _usage.c.key.in_(sql.select(_uses.c.name).where(is_new)),
    )
    tokens = connection.execute(sql.select(_usage.c.key, spent).where(*today).group_by(_usage.c.key))
    return Activity(
        revision, day, {row.name: row.last_used for row in uses}, {key: int(n) for key, n in tokens}
    )


def add_to_totals(
    connection: sql.Connection, span: sql.ColumnElement[bool], query: UsageQuery, totals: Totals
) -> None:
    """Adds the usage in a span of hours to `totals`, in which an `hour` or a `day` is its first hour."""
    groups = [
        (HOURS - HOURS % sql.literal_column("24")).label(name) if name == "day" else _usage.c[name]
        for name in query.by
    ]
    conditions = [span]
    conditions += [_usage.c.key == query.key] if query.key else []
    conditions += [_usage.c.model == query.model] if query.model else []
    if query.sees is not None:
        used = connection.execute(sql.select(_usage.c.model).where(span).distinct()).scalars()
        conditions.append(_usage.c.model.in_(list(filter(query.sees, used))))
    select = sql.select(*groups, *_sums()).where(*conditions).group_by(*groups)
    for row in connection.execute(select.limit(MAX_TOTALS + 1)):
        group, counts = row[: len(groups)], row[len(groups) :]
        totals[group] = tuple(map(add, totals[group], counts)) if group in totals else counts


def tidy(connection: sql.Connection, now: float) -> bool:
    """Rolls up the oldest day that is due, or else drops what is too old. Returns whether more is due."""
    next_revision(connection, _COUNTER)  # for its lock, as another master may be doing the same
    hour, today = _usage.c.hour, int(now // DAY)
    due = sql.select(sql.func.min(hour)).where(hour < (today - HOURLY_DAYS) * 24, hour % 24 != 0)
    if (oldest := connection.execute(due).scalar()) is not None:
        midnight, names = oldest - oldest % 24, (_usage.c.key, _usage.c.model)
        in_day = hour.between(midnight + 1, midnight + 23)
        sums = connection.execute(sql.select(*names, *_sums()).where(in_day).group_by(*names)).mappings()
        _add_counts(connection, [{**row, "hour": midnight} for row in sums])
        connection.execute(_usage.delete().where(in_day))
        return True
    first_day = today - KEPT_DAYS
    connection.execute(_usage.delete().where(hour < first_day * 24))
    connection.execute(_uses.delete().where(_uses.c.last_used < first_day * DAY))
    connection.execute(_writers.delete().where(_writers.c.sealed_at < first_day * DAY))
    return False


def _sums() -> list[sql.Label[int]]:
    return [
        sql.cast(sql.func.coalesce(sql.func.sum(_usage.c[name]), 0), sql.BigInteger).label(name)
        for name in COUNTS
    ]


def _add_counts(connection: sql.Connection, rows: list[dict[str, Any]]) -> None:
    upsert(connection, _usage, ["hour", "key", "model"], rows, adds=True)


def _note_uses(connection: sql.Connection, batch: Batch, revision: int) -> None:
    uses = {row.key: 0.0 for row in batch.rows} | batch.last_uses
    if not uses:
        return
    insert = insert_for(connection, _uses)
    old, new = _uses.c.last_used, insert.excluded.last_used
    # A use that lies in the future was noted under a wrong clock, and must not hide the later ones.
    is_later = sql.or_(new > old, sql.and_(new > 0, old > batch.sealed_at + HOUR))
    changes = {"revision": revision, "last_used": sql.case((is_later, new), else_=old)}
    rows = [{"name": name, "revision": revision, "last_used": used} for name, used in uses.items()]
    connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=changes), rows)
