"""The table of nodes that have joined, by which a restarted master knows which are missing. It blocks."""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sql

from hostler_master.store.upsert import upsert

_table = sql.table("hostler_roster", sql.column("node_id"), sql.column("address"), sql.column("version"))


class KnownNode(NamedTuple):
    node_id: str
    address: str = ""
    version: str = ""


def read(connection: sql.Connection) -> list[KnownNode]:
    return [KnownNode(*row) for row in connection.execute(sql.select(_table))]


def change(connection: sql.Connection, joined: Collection[KnownNode], gone: Collection[str]) -> None:
    # They are sorted, so that two masters which save the same nodes cannot deadlock.
    upsert(connection, _table, ["node_id"], [node._asdict() for node in sorted(joined)])
    if gone:
        connection.execute(_table.delete().where(_table.c.node_id.in_(gone)))
