"""The table of stored responses. Each row has one turn, and names the row before it. Blocking.

A response is of no use without those before it, so a conversation is kept or dropped whole.
"""

from typing import NamedTuple

import sqlalchemy as sql

from hostler_common.sizes import MB
from hostler_master.store.upsert import upsert
from hostler_master.store.usage import DAY

KEPT_DAYS = 30  # from a conversation's last response
MAX_RESPONSES = 20_000  # for each owner, as is the next
MAX_BYTES = 256 * MB
KEPT_WHEN_FULL = 0.9  # Making more room than is needed spares the next requests that work.

_table = sql.table(
    "hostler_responses",
    *map(sql.column, ("id", "owner", "conversation", "previous", "turn", "response")),
    sql.column("created_at", sql.Double),
    *(sql.column(name, sql.BigInteger) for name in ("size", "history_size")),
)
_last_used = sql.func.max(_table.c.created_at)


class Link(NamedTuple):
    """A row's place in its conversation."""

    id: str
    conversation: str  # It is the ID of the first row.
    history_size: int  # The bytes of its items and of all before them.


def find(connection: sql.Connection, row_id: str) -> Link | None:
    columns = (_table.c[name] for name in Link._fields)
    row = connection.execute(sql.select(*columns).where(_table.c.id == row_id)).first()
    return Link(*row) if row else None


def turns_up_to(connection: sql.Connection, row_id: str) -> dict[str, str]:
    """Returns the turn of a row and of each before it, by row."""
    chain = sql.select(_table.c.id, _table.c.previous).where(_table.c.id == row_id).cte(recursive=True)
    chain = chain.union(
        sql.select(_table.c.id, _table.c.previous).join(chain, _table.c.id == chain.c.previous)
    )
    turns = sql.select(_table.c.id, _table.c.turn).where(_table.c.id.in_(sql.select(chain.c.id)))
    return {row.id: row.turn for row in connection.execute(turns)}


def read_response(connection: sql.Connection, row_id: str) -> str | None:
    return connection.execute(sql.select(_table.c.response).where(_table.c.id == row_id)).scalar()


def add(
    connection: sql.Connection, link: Link, owner: str, previous: str, turn: str, response: str, now: float
) -> None:
    """Stores a response, and drops the owner's least recent conversations if they no longer fit."""
    row = {"owner": owner, "previous": previous, "turn": turn, "response": response, "created_at": now}
    upsert(connection, _table, ["id"], [{**link._asdict(), **row, "size": len(turn) + len(response)}])
    totals = sql.select(sql.func.count(), sql.func.sum(_table.c.size)).where(_table.c.owner == owner)
    count, size = connection.execute(totals).one()
    if count <= MAX_RESPONSES and size <= MAX_BYTES:
        return
    by_age = totals.add_columns(_table.c.conversation).group_by(_table.c.conversation).order_by(_last_used)
    surplus = []
    for its_count, its_size, conversation in connection.execute(by_age).all():
        is_enough = count <= MAX_RESPONSES * KEPT_WHEN_FULL and size <= MAX_BYTES * KEPT_WHEN_FULL
        if is_enough or (conversation == link.conversation and count <= MAX_RESPONSES and size <= MAX_BYTES):
            break
        surplus.append(conversation)
        count, size = count - its_count, size - its_size
    connection.execute(_table.delete().where(_table.c.owner == owner, _table.c.conversation.in_(surplus)))


def delete(connection: sql.Connection, row_id: str) -> bool:
    return bool(connection.execute(_table.delete().where(_table.c.id == row_id)).rowcount)


def drop_old(connection: sql.Connection, now: float) -> bool:
    """Drops some of the conversations that are past their age, and returns whether there were any."""
    columns = _table.c.owner, _table.c.conversation
    old = sql.select(*columns).group_by(*columns).having(_last_used < now - KEPT_DAYS * DAY).limit(200)
    return bool(connection.execute(_table.delete().where(sql.tuple_(*columns).in_(old))).rowcount)
