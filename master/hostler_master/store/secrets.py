"""The table of each owner's secrets and OAuth tokens, encrypted under the data key. Blocking.

A value is encrypted together with its owner and its name, so a copy under any other opens for nobody.
"""

import logging
from collections.abc import Collection
from contextlib import suppress

import msgspec
import sqlalchemy as sql
from cryptography.fernet import InvalidToken, MultiFernet

from hostler_common.errors import Conflict
from hostler_master.store.revisions import last_revision, next_revision
from hostler_master.store.upsert import upsert

log = logging.getLogger("hostler.master")

# A name begins with one of these kinds.
SECRET = "secret/"  # The owner has set it.
TOKENS = "tokens/"  # They are for an upstream MCP server.
FLOW = "flow/"  # It is a registration with such a server, or an authorization that is under way.
PROVIDER = "provider/"  # It is the refresh token by which a person is checked.
USED_BY_CALLS = (SECRET, TOKENS)
MAX_OF_A_KIND = 100  # for each owner

_COUNTER = "secrets"
_table = sql.table(
    "hostler_secrets", *map(sql.column, ("owner", "name", "value")), sql.column("expires_at", sql.Double)
)
_owners = sql.table("hostler_secret_owners", sql.column("owner"), sql.column("revision", sql.BigInteger))


def changed_since(connection: sql.Connection, seen: int) -> tuple[int, dict[str, int]]:
    """Returns the table's revision, and that of each owner whose USED_BY_CALLS have changed after `seen`."""
    revision = last_revision(connection, _COUNTER)
    if revision <= seen:
        return revision, {}
    rows = connection.execute(sql.select(_owners).where(_owners.c.revision > seen))
    return revision, {row.owner: row.revision for row in rows}


def begin_change(connection: sql.Connection) -> int:
    """Keeps other masters out until the transaction ends."""
    return next_revision(connection, _COUNTER)


def read_for_calls(connection: sql.Connection, cipher: MultiFernet, owner: str) -> tuple[int, dict[str, str]]:
    revision = last_revision(connection, _COUNTER)
    kinds = sql.or_(*(_table.c.name.startswith(kind) for kind in USED_BY_CALLS))
    return revision, _select(connection, cipher, owner, kinds)


def read(connection: sql.Connection, cipher: MultiFernet, owner: str, name: str, now: float) -> str | None:
    return _select(connection, cipher, owner, sql.and_(_table.c.name == name, _is_live(now))).get(name)


def write(
    connection: sql.Connection,
    cipher: MultiFernet,
    owner: str,
    name: str,
    value: str | None,
    now: float,
    seconds: float | None = None,
) -> int:
    """Stores a value, or with None deletes it. Returns the revision. Raises Conflict past the limit."""
    revision = begin_change(connection)
    replaced = sql.or_(_table.c.name == name, sql.not_(_is_live(now)))
    connection.execute(_table.delete().where(_table.c.owner == owner, replaced))
    if value is not None:
        kind = name[: name.index("/") + 1]
        alike = sql.select(sql.func.count()).where(_table.c.owner == owner, _table.c.name.startswith(kind))
        if connection.execute(alike).scalar_one() >= MAX_OF_A_KIND:
            raise Conflict(f"you have {MAX_OF_A_KIND} of these, which is the limit; delete one first")
        encrypted = cipher.encrypt(msgspec.json.encode([owner, name, value])).decode()
        expires_at = None if seconds is None else now + seconds
        connection.execute(
            _table.insert().values(owner=owner, name=name, value=encrypted, expires_at=expires_at)
        )
    if name.startswith(USED_BY_CALLS):
        upsert(connection, _owners, ["owner"], [{"owner": owner, "revision": revision}])
    return revision


def drop_owners(connection: sql.Connection, owners: Collection[str]) -> None:
    for owner in owners:
        for table in (_table, _owners):
            connection.execute(table.delete().where(table.c.owner == owner))


def drop_old(connection: sql.Connection, now: float) -> None:
    connection.execute(_table.delete().where(_table.c.expires_at < now))


def _is_live(now: float) -> sql.ColumnElement[bool]:
    return sql.or_(_table.c.expires_at.is_(None), _table.c.expires_at > now)


def _select(
    connection: sql.Connection, cipher: MultiFernet, owner: str, condition: sql.ColumnElement[bool]
) -> dict[str, str]:
    values = {}
    for row in connection.execute(sql.select(_table).where(_table.c.owner == owner, condition)):
        with suppress(InvalidToken):
            *place, value = msgspec.json.decode(cipher.decrypt(row.value), type=tuple[str, str, str])
            if place == [owner, row.name]:
                values[row.name] = value
                continue
        log.error(
            "a stored secret cannot be decrypted, and counts as unset; restore store.key, or set it again"
        )
    return values
