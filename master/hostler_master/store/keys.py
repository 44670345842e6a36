"""The table of named keys: a row for each secret that was issued, found by its hash. It blocks."""

from collections.abc import Callable, Sequence

import msgspec
import sqlalchemy as sql

from hostler_common.errors import Conflict
from hostler_master.store.revisions import last_revision, next_revision
from hostler_master.store.upsert import upsert

MAX_SECRETS = 100_000

_COUNTER = "keys"
_table = sql.table(
    "hostler_keys",
    *map(sql.column, ("digest", "name", "document")),
    sql.column("revision", sql.BigInteger),
    sql.column("ends_at", sql.Double),
)


class Permissions(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a key may do."""

    allow: tuple[str, ...]
    models: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    requests_per_minute: int | None = None
    tokens_per_day: int | None = None
    concurrency: int | None = None
    priority: str = "normal"


class StoredKey(msgspec.Struct, frozen=True, omit_defaults=True):
    """One secret of a named key. Of those with one name, only the newest has no `replaced_at`."""

    digest: str
    name: str
    permissions: Permissions = msgspec.field(name="grant")
    created_at: float  # of the key, and not of this secret; all times are Unix seconds
    expires_at: float | None = None
    revoked_at: float | None = None
    replaced_at: float | None = None  # it lies ahead during a rotation's overlap

    @property
    def ends_at(self) -> float | None:
        return min(filter(None, (self.expires_at, self.revoked_at, self.replaced_at)), default=None)


_decode = msgspec.json.Decoder(StoredKey).decode


def read_since(connection: sql.Connection, seen: int) -> tuple[int, list[StoredKey]]:
    """Returns the table's revision, and the rows that have changed after `seen`."""
    revision = last_revision(connection, _COUNTER)
    return revision, _select(connection, _table.c.revision > seen) if revision > seen else []


def change(
    connection: sql.Connection, name: str, edit: Callable[[list[StoredKey]], list[StoredKey]]
) -> list[StoredKey]:
    """Gives `edit` the rows of this name, and stores and returns the rows that it makes of them."""
    revision = next_revision(connection, _COUNTER)
    before = _select(connection, _table.c.name == name)
    changed = edit(before)
    if {key.digest for key in changed} - {key.digest for key in before}:
        count = connection.execute(sql.select(sql.func.count()).select_from(_table)).scalar_one()
        if count >= MAX_SECRETS:
            raise Conflict(f"the store holds {MAX_SECRETS} secrets; revoked ones leave it after 90 days")
    _write(connection, changed, revision)
    return changed


def restore(connection: sql.Connection, keys: Sequence[StoredKey], seen: int) -> None:
    """Writes the keys back to a store that has lost what it held at revision `seen`."""
    _write(connection, keys, next_revision(connection, _COUNTER, above=seen))


def drop_ended(connection: sql.Connection, before: float) -> None:
    connection.execute(_table.delete().where(_table.c.ends_at < before))


def _select(connection: sql.Connection, condition: sql.ColumnElement[bool]) -> list[StoredKey]:
    return list(map(_decode, connection.execute(sql.select(_table.c.document).where(condition)).scalars()))


def _write(connection: sql.Connection, keys: Sequence[StoredKey], revision: int) -> None:
    rows = [
        {
            "digest": key.digest,
            "name": key.name,
            "revision": revision,
            "ends_at": key.ends_at,
            "document": msgspec.json.encode(key).decode(),
        }
        for key in keys
    ]
    upsert(connection, _table, ["digest"], rows)
