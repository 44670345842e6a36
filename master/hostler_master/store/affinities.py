"""The table of each affinity key's tool home. Blocking."""

import sqlalchemy as sql

from hostler_master.store.upsert import insert_for
from hostler_master.store.usage import DAY, KEPT_DAYS

MAX_OF_ONE_CALLER = 100_000
_table = sql.table(
    "hostler_affinities", *map(sql.column, ("id", "caller", "node")), sql.column("used_at", sql.Double)
)


def read(connection: sql.Connection, affinity: str) -> str:
    return connection.execute(sql.select(_table.c.node).where(_table.c.id == affinity)).scalar() or ""


def settle(connection: sql.Connection, affinity: str, caller: str, old: str, new: str, now: float) -> str:
    """Stores `new` as the home, unless one other than `old` is stored. Returns the one that stands."""
    if not read(connection, affinity):
        own = sql.select(_table.c.id).where(_table.c.caller == caller).order_by(_table.c.used_at.desc())
        connection.execute(_table.delete().where(_table.c.id.in_(own.offset(MAX_OF_ONE_CALLER - 1))))
    insert = insert_for(connection, _table).values(id=affinity, caller=caller, node=new, used_at=now)
    changes = {"used_at": now, "node": sql.case((_table.c.node == old, new), else_=_table.c.node)}
    connection.execute(insert.on_conflict_do_update(index_elements=["id"], set_=changes))
    return read(connection, affinity)


def drop_old(connection: sql.Connection, now: float) -> None:
    connection.execute(_table.delete().where(_table.c.used_at < now - KEPT_DAYS * DAY))
