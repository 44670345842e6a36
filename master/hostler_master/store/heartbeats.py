"""The table in which each master that shares a store lists the nodes that are connected to it. It blocks."""

from collections.abc import Collection
from typing import NamedTuple

import msgspec
import sqlalchemy as sql

from hostler_master.store.upsert import upsert

_table = sql.table(
    "hostler_sightings", sql.column("master"), sql.column("beat", sql.BigInteger), sql.column("nodes")
)


class MasterHeartbeat(NamedTuple):
    master: str  # new with each process
    beat: int  # it rises while the master lives, so that no two clocks need agree
    nodes: dict[str, bool]  # by node ID, whether it is stopping


def exchange(
    connection: sql.Connection, ours: MasterHeartbeat, forget: Collection[str]
) -> list[MasterHeartbeat]:
    """Stores our row, deletes those of the masters in `forget`, and returns the others."""
    nodes = msgspec.json.encode(ours.nodes).decode()
    upsert(connection, _table, ["master"], [{"master": ours.master, "beat": ours.beat, "nodes": nodes}])
    if forget:
        connection.execute(_table.delete().where(_table.c.master.in_(forget)))
    rows = connection.execute(sql.select(_table).where(_table.c.master != ours.master))
    return [
        MasterHeartbeat(row.master, row.beat, msgspec.json.decode(row.nodes, type=dict[str, bool]))
        for row in rows
    ]
