"""The table of nodes that have joined, by which a master that restarts knows whom it is missing.

It blocks.
"""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sql

from hostler_master.store.revisions import upsert

_table = sql.table("hostler_roster", sql.column("node_id"), sql.column("address"), sql.column("version"))


class KnownNode(NamedTuple):
    node_id: str
    address: str = ""
    version: str = ""


def read(connection: sql.Connection) -> list[KnownNode]:
    return [KnownNode(*row) for row in connection.execute(sql.select(_table))]


def change(connection: sql.Connection, joined: Collection[KnownNode], gone: Collection[str]) -> None:
    if joined:
        insert = upsert(connection, _table)
        latest = {"address": insert.excluded.address, "version": insert.excluded.version}
        # In order, so that two masters which save the same nodes cannot deadlock.
        rows = [node._asdict() for node in sorted(joined)]
        connection.execute(insert.on_conflict_do_update(index_elements=["node_id"], set_=latest), rows)
    if gone:
        connection.execute(_table.delete().where(_table.c.node_id.in_(gone)))
