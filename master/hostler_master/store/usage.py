"""The tables of usage: counts by hour, key and model, and each key's last use and tokens today. Blocking.

Hours and days are counted from 1970, in UTC.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sql

from hostler_master.store.revisions import last_revision, next_revision
from hostler_master.store.upsert import insert_for, upsert

HOUR, DAY = 3600, 86_400
HOURLY_DAYS = 35  # after these, a day's rows are merged into that of its first hour
KEPT_DAYS = 400
COUNTS = ("requests", "prompt_tokens", "completion_tokens", "tool_calls")

_COUNTER = "usage"


def _numbers(*names: str) -> list[sql.ColumnClause[int]]:
    return [sql.column(name, sql.BigInteger) for name in names]


_usage = sql.table("hostler_usage", sql.column("key"), sql.column("model"), *_numbers("hour", *COUNTS))
_activity = sql.table(
    "hostler_key_activity",
    sql.column("name"),
    sql.column("last_used", sql.Double),
    *_numbers("revision", "day", "tokens"),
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
    last_used: float = 0
    day: int = 0
    tokens: int = 0  # on that day


@dataclass(frozen=True)
class UsageQuery:
    by: Sequence[str]  # of key, model, hour and day
    since: float
    key: str | None = None
    model: str | None = None
    among: Sequence[str] | None = None  # only these models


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
    _add_activity(connection, batch, revision)


def read_activity(connection: sql.Connection, seen: int) -> tuple[int, dict[str, Activity]]:
    """Returns the table's revision, and what has changed after `seen`."""
    revision = last_revision(connection, _COUNTER)
    if revision == seen:
        return revision, {}
    since = seen if revision > seen else 0  # a lower revision means that the store was emptied
    rows = connection.execute(sql.select(_activity).where(_activity.c.revision > since))
    return revision, {row.name: Activity(row.last_used, row.day, row.tokens) for row in rows}


def models_since(connection: sql.Connection, since: float) -> list[str]:
    query = sql.select(_usage.c.model).where(_usage.c.hour >= int(since // HOUR)).distinct()
    return list(connection.execute(query).scalars())


def summarize(connection: sql.Connection, query: UsageQuery, limit: int) -> list[dict[str, Any]]:
    """Sums usage into at most `limit` rows. An `hour` or a `day` in them is its first hour."""
    hour = _usage.c.hour
    groups = [
        (hour - hour % sql.literal_column("24")).label(name) if name == "day" else _usage.c[name]
        for name in query.by
    ]
    conditions = [hour >= int(query.since // HOUR)]
    conditions += [_usage.c.key == query.key] if query.key else []
    conditions += [_usage.c.model == query.model] if query.model else []
    conditions += [] if query.among is None else [_usage.c.model.in_(query.among)]
    select = sql.select(*groups, *_sums()).where(*conditions).group_by(*groups).order_by(*groups)
    return [dict(row) for row in connection.execute(select.limit(limit)).mappings()]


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
    connection.execute(_activity.delete().where(_activity.c.last_used < first_day * DAY))
    connection.execute(_writers.delete().where(_writers.c.sealed_at < first_day * DAY))
    return False


def _sums() -> list[sql.Label[int]]:
    return [
        sql.cast(sql.func.coalesce(sql.func.sum(_usage.c[name]), 0), sql.BigInteger).label(name)
        for name in COUNTS
    ]


def _add_counts(connection: sql.Connection, rows: list[dict[str, Any]]) -> None:
    upsert(connection, _usage, ["hour", "key", "model"], rows, adds=True)


def _add_activity(connection: sql.Connection, batch: Batch, revision: int) -> None:
    rows: dict[str, dict[str, Any]] = {
        name: {"name": name, "revision": revision, "last_used": used, "day": 0, "tokens": 0}
        for name, used in ({row.key: 0.0 for row in batch.rows} | batch.last_uses).items()
    }
    for counted in sorted(batch.rows, key=lambda counted: counted.hour):
        row, day = rows[counted.key], counted.hour // 24
        earlier = row["tokens"] if row["day"] == day else 0
        row.update(day=day, tokens=earlier + counted.prompt_tokens + counted.completion_tokens)
    if not rows:
        return
    insert = insert_for(connection, _activity)
    old, new = _activity.c, insert.excluded
    changes = {
        "revision": new.revision,
        "last_used": sql.case((new.last_used > old.last_used, new.last_used), else_=old.last_used),
        "day": sql.case((new.day > old.day, new.day), else_=old.day),
        "tokens": sql.case(
            (new.day > old.day, new.tokens), (new.day == old.day, old.tokens + new.tokens), else_=old.tokens
        ),
    }
    connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=changes), [*rows.values()])
