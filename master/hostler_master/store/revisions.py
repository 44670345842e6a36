"""Numbers the changes to a table, so that a master can read only the rows that are new to it. It blocks."""

import time

import sqlalchemy as sql

_counters = sql.table("hostler_counters", sql.column("name"), sql.column("value", sql.BigInteger))


def last_revision(connection: sql.Connection, counter: str) -> int:
    query = sql.select(_counters.c.value).where(_counters.c.name == counter)
    return int(connection.execute(query).scalar_one())


def set_counter(connection: sql.Connection, counter: str, value: int) -> None:
    connection.execute(_counters.update().where(_counters.c.name == counter).values(value=value))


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
