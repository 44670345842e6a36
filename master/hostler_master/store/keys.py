"""The table of named keys: a row for each secret that was issued, found by its hash. It blocks."""

import hashlib
from collections.abc import Callable, Sequence

import msgspec
import sqlalchemy as sql

from hostler_common.errors import Conflict
from hostler_master.store import secrets
from hostler_master.store.revisions import last_revision, next_revision
from hostler_master.store.upsert import upsert

MAX_SECRETS = 100_000
MAX_PERSONAL_SECRETS = 200  # for each person, so that nobody can use up the rest

_COUNTER = "keys"
_table = sql.table(
    "hostler_keys",
    *map(sql.column, ("digest", "name", "document")),
    sql.column("revision", sql.BigInteger),
    sql.column("ends_at", sql.Double),
)


def owner_id(name: str, origin: str) -> str:
    """Returns the ID by which an owner's data is kept apart.

    A name may pass to someone else. `origin` tells its holders apart, and stays through a rotation.
    """
    return hashlib.sha256(f"{name} {origin}".encode()).hexdigest()[:16]


class Permissions(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a key or a group may do."""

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
    person: str = ""  # It is the `owner` of the person whose key it is. Its name is then `PERSON:KEY`.

    @property
    def owner(self) -> str:
        """The owner that it is, unless it is a person's."""
        return owner_id(self.name, repr(self.created_at))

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
        if changed[-1].person and len(_of_person(connection, name.partition(":")[0])) >= MAX_PERSONAL_SECRETS:
            raise Conflict(f"you have made {MAX_PERSONAL_SECRETS} keys; revoked ones count for 90 days")
    _write(connection, changed, revision)
    lasting = {key.owner for key in changed if key.replaced_at is None and key.revoked_at is None}
    secrets.drop_owners(connection, {key.owner for key in before} - lasting)
    return changed


def revoke_personal(connection: sql.Connection, person_name: str, now: float) -> None:
    revision = next_revision(connection, _COUNTER)
    own = [key for key in _of_person(connection, person_name) if key.revoked_at is None]
    _write(connection, [msgspec.structs.replace(key, revoked_at=now) for key in own], revision)


def restore(connection: sql.Connection, keys: Sequence[StoredKey], seen: int) -> None:
    """Writes the keys back to a store that has lost what it held at revision `seen`."""
    _write(connection, keys, next_revision(connection, _COUNTER, above=seen))


def drop_ended(connection: sql.Connection, before: float) -> None:
    ended = _select(connection, _table.c.ends_at < before)
    secrets.drop_owners(connection, [key.owner for key in ended if key.replaced_at is None])
    connection.execute(_table.delete().where(_table.c.ends_at < before))


def _of_person(connection: sql.Connection, person_name: str) -> list[StoredKey]:
    return _select(connection, _table.c.name.startswith(f"{person_name}:", autoescape=True))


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
