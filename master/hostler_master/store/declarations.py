"""The table of declarations: a row for each name, with how far its rollout has come. Blocking.

Any of a declaration's values may be a secret, so each row is encrypted whole.
"""

import logging
from collections.abc import Callable, Sequence

import msgspec
import sqlalchemy as sql
from cryptography.fernet import InvalidToken, MultiFernet

from hostler_common.spec.versions import Version
from hostler_master.store.data_keys import DataKeys
from hostler_master.store.revisions import last_revision, next_revision_for_nodes
from hostler_master.store.upsert import upsert

log = logging.getLogger("hostler.master")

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


_IS_PLAIN = _table.c.document.startswith("{")
_decode = msgspec.json.Decoder(Declaration).decode

# Given the stored row and the revision that a new one would get. None leaves the row as it is.
Edit = Callable[[Declaration, int], Declaration | None]


def read_since(connection: sql.Connection, keys: DataKeys, seen: int) -> tuple[int, list[Declaration]]:
    """Returns the table's revision, and the rows that have changed after `seen`."""
    revision = last_revision(connection, _COUNTER)
    if revision <= seen and not keys.has_new_tokens:
        return revision, []
    return revision, _select(connection, keys.cipher(connection, to_write=False), _table.c.revision > seen)


def change(connection: sql.Connection, keys: DataKeys, name: str, edit: Edit) -> Declaration:
    """Returns the row as it then is."""
    revision = next_revision_for_nodes(connection, _COUNTER)
    cipher = keys.cipher(connection, to_write=True)
    before = next(iter(_select(connection, cipher, _table.c.name == name)), Declaration(name))
    after = edit(before, revision)
    return before if after is None else _write(connection, cipher, [after], revision)[0]


def restore(connection: sql.Connection, keys: DataKeys, rows: Sequence[Declaration], seen: int) -> None:
    """Writes the declarations back to a store that has lost what it held at revision `seen`."""
    revision = next_revision_for_nodes(connection, _COUNTER, above=seen)
    _write(connection, keys.cipher(connection, to_write=True), rows, revision)


def has_plain_rows(connection: sql.Connection) -> bool:
    return connection.execute(sql.select(_table.c.name).where(_IS_PLAIN)).first() is not None


def encrypt_plain_rows(connection: sql.Connection, keys: DataKeys) -> None:
    """Migrates the rows of a store from before they were encrypted."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA secure_delete = ON")
    next_revision_for_nodes(connection, _COUNTER)  # which keeps other masters out meanwhile
    cipher = keys.cipher(connection, to_write=True)
    assert cipher is not None
    for name, _, document in connection.execute(sql.select(_table).where(_IS_PLAIN)).all():
        encrypted = cipher.encrypt(document.encode()).decode()
        connection.execute(_table.update().where(_table.c.name == name).values(document=encrypted))


def _select(
    connection: sql.Connection, cipher: MultiFernet | None, condition: sql.ColumnElement[bool]
) -> list[Declaration]:
    """Reads declarations. A row that cannot be decrypted is left out until its name is applied again."""
    rows = []
    for name, _, document in connection.execute(sql.select(_table).where(condition)):
        try:
            if cipher is None:
                raise InvalidToken
            rows.append(_decode(cipher.decrypt(document)))
        except InvalidToken:
            remedy = "restore store.key or add the earlier cluster.token, and restart; or apply it again"
            log.error("cannot decrypt the declaration %s; %s", name, remedy)
    return rows


def _write(
    connection: sql.Connection, cipher: MultiFernet | None, rows: Sequence[Declaration], revision: int
) -> list[Declaration]:
    assert cipher is not None
    written = [msgspec.structs.replace(row, revision=revision) for row in rows]
    encrypted = {row.name: cipher.encrypt(msgspec.json.encode(row)).decode() for row in written}
    values = [{"name": name, "revision": revision, "document": text} for name, text in encrypted.items()]
    upsert(connection, _table, ["name"], values)
    return written
