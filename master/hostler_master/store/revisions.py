"""Numbers the changes to a table, so that a master can read only the rows that are new to it. It blocks."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

_counters = sql.table("hostler_counters", sql.column("name"), sql.column("value", sql.BigInteger))


def last_revision(connection: sql.Connection, counter: str) -> int:
    query = sql.select(_counters.c.value).where(_counters.c.name == counter)
    return int(connection.execute(query).scalar_one())


def next_revision(connection: sql.Connection, counter: str, *, above: int = 0) -> int:
    """Raises a counter, and returns it.

    Other writers wait until the transaction ends, so revisions become visible in their order.
    """
    value = _counters.c.value
    raised = sql.case((value < above, above), else_=value) + 1
    connection.execute(_counters.update().where(_counters.c.name == counter).values(value=raised))
    return last_revision(connection, counter)


def next_revision_for_nodes(connection: sql.Connection, counter: str, *, above: int = 0) -> int:
    """Returns a revision that is never behind the clock, so that nodes follow a restored store too."""
    return next_revision(connection, counter, above=max(above, time.time_ns() // 1000))


def upsert(
    connection: sql.Connection,
    table: sql.TableClause,
    key: Sequence[str],
    rows: Sequence[Mapping[str, Any]],
    *,
    adds: bool = False,
) -> None:
    """Inserts rows. One whose `key` is there replaces the stored values, or with `adds` is added to them."""
    if rows:
        insert = insert_for(connection, table)
        new = {name: insert.excluded[name] for name in rows[0] if name not in key}
        changes = {name: table.c[name] + value for name, value in new.items()} if adds else new
        connection.execute(insert.on_conflict_do_update(index_elements=key, set_=changes), rows)


def insert_for(connection: sql.Connection, table: sql.TableClause) -> postgresql.Insert | sqlite.Insert:
    return postgresql.insert(table) if connection.dialect.name == "postgresql" else sqlite.insert(table)
