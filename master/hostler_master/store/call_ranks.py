"""The table that shows whether learning helps: where called tools had ranked, summed by hour. It blocks."""

from collections import Counter
from collections.abc import Mapping

import sqlalchemy as sql

from hostler_master.store.upsert import upsert
from hostler_master.store.usage import DAY, HOUR

KEPT_DAYS = 400
_SUMS = (
    *("calls", "first", "first_five", "reciprocal"),
    *("unlearned_first", "unlearned_first_five", "unlearned_reciprocal"),
)
_table = sql.table(
    "hostler_call_ranks",
    sql.column("hour", sql.BigInteger),
    sql.column("subject"),
    *(sql.column(name, sql.Double) for name in _SUMS),
)

HOURS = _table.c.hour
# Calls, by their rank with learning and without; 0 is not found.
RankCounts = Counter[tuple[int, int]]


def add(connection: sql.Connection, ranks: Mapping[tuple[int, str], RankCounts]) -> None:
    """`ranks` goes by the hour since 1970 and the subject."""
    rows = [{"hour": hour, "subject": subject, **_sums(calls)} for (hour, subject), calls in ranks.items()]
    upsert(connection, _table, ["hour", "subject"], rows, adds=True)


def drop_old(connection: sql.Connection, now: float) -> None:
    connection.execute(_table.delete().where(_table.c.hour < int((now - KEPT_DAYS * DAY) // HOUR)))


def summarize(
    connection: sql.Connection, span: sql.ColumnElement[bool], hours: int, subject: str, limit: int
) -> list[tuple[str, float, dict[str, float]]]:
    """Returns, for each subject and each period of `hours`, its start in Unix time and its sums."""
    period = (_table.c.hour - _table.c.hour % sql.literal_column(str(hours))).label("period")
    query = (
        sql.select(_table.c.subject, period, *(sql.func.sum(_table.c[name]) for name in _SUMS))
        .where(span, _table.c.subject == subject if subject else sql.true())
        .group_by(_table.c.subject, period)
        .order_by(period)
        .limit(limit)
    )
    return [
        (name, hour * HOUR, dict(zip(_SUMS, sums, strict=True)))
        for name, hour, *sums in connection.execute(query)
    ]


def _sums(calls: RankCounts) -> dict[str, float]:
    sums = dict.fromkeys(_SUMS, 0.0)
    for ranks, count in calls.items():
        sums["calls"] += count
        for prefix, rank in zip(("", "unlearned_"), ranks, strict=True):
            if rank:
                sums[f"{prefix}first"] += count * (rank == 1)
                sums[f"{prefix}first_five"] += count * (rank <= 5)
                sums[f"{prefix}reciprocal"] += count / rank
    return sums
