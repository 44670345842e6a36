"""The table of declarations: a row for each name, with how far its rollout has come. Blocking."""

from collections.abc import Callable, Sequence

import msgspec
import sqlalchemy as sql

from hostler_common.declarations import Version
from hostler_master.store.revisions import last_revision, next_revision_for_nodes, upsert

_COUNTER = "declarations"
_table = sql.table(
    "hostler_declarations", sql.column("name"), sql.column("revision", sql.BigInteger), sql.column("document")
)


class Declaration(msgspec.Struct, frozen=True, omit_defaults=True):
    """A removed one keeps its row, with no version, so that a node which was away hears of the removal."""

    name: str
    revision: int = 0
    applied: int = 0  # the revision at which an admin last applied it
    wanted: Version | None = None
    nodes: list[str | dict[str, str]] | dict[str, str] = []
    replicas: int = 0
    # The rest is what masters have decided. Any of them may take the next step.
    stable: Version | None = None  # the last that was rolled out to the end
    failure: str = ""  # why the rollout of `wanted` has stopped
    is_proven: bool = False  # `wanted` has loaded on some node
    turn: str = ""  # the node that is changing its version now
    spare: str = ""  # a node that is kept loaded until the rollout ends
    kept_on: tuple[str, ...] = ()  # the nodes that keep it loaded
    is_moving: bool = False  # `nodes` has changed, and those left out serve until another does

    @property
    def is_rolling_out(self) -> bool:
        return bool(self.wanted and self.stable and self.wanted.id != self.stable.id and not self.failure)

    @property
    def target(self) -> Version | None:
        """What every node should come to serve."""
        return self.stable if self.failure else self.wanted


_decode = msgspec.json.Decoder(Declaration).decode

# Given the stored row and the revision that a new one would get. None leaves the row as it is.
Edit = Callable[[Declaration, int], Declaration | None]


def read_since(connection: sql.Connection, seen: int) -> tuple[int, list[Declaration]]:
    """The table's revision, and the rows that have changed after `seen`."""
    revision = last_revision(connection, _COUNTER)
    return revision, _select(connection, _table.c.revision > seen) if revision > seen else []


def change(connection: sql.Connection, name: str, edit: Edit) -> Declaration:
    """Returns the row as it then is."""
    revision = next_revision_for_nodes(connection, _COUNTER)
    before = next(iter(_select(connection, _table.c.name == name)), Declaration(name))
    after = edit(before, revision)
    return before if after is None else _write(connection, [after], revision)[0]


def restore(connection: sql.Connection, rows: Sequence[Declaration], seen: int) -> None:
    """For a store that has lost what it held at revision `seen`."""
    _write(connection, rows, next_revision_for_nodes(connection, _COUNTER, above=seen))


def _select(connection: sql.Connection, condition: sql.ColumnElement[bool]) -> list[Declaration]:
    return list(map(_decode, connection.execute(sql.select(_table.c.document).where(condition)).scalars()))


def _write(connection: sql.Connection, rows: Sequence[Declaration], revision: int) -> list[Declaration]:
    written = [msgspec.structs.replace(row, revision=revision) for row in rows]
    values = [
        {"name": row.name, "revision": revision, "document": msgspec.json.encode(row).decode()}
        for row in written
    ]
    if values:
        insert = upsert(connection, _table)
        changes = {name: insert.excluded[name] for name in ("revision", "document")}
        connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=changes), values)
    return written
