"""The tables of people who have signed on, and of their sessions and MCP clients. Blocking."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import sqlalchemy as sql

from hostler_master.store.keys import owner_id
from hostler_master.store.revisions import last_revision, next_revision
from hostler_master.store.upsert import upsert

ACCOUNT_PREFIX = "person:"

_COUNTER = "people"
_people = sql.table(
    "hostler_people",
    *map(sql.column, ("id", "name", "document")),
    sql.column("revision", sql.BigInteger),
    sql.column("check_due_at", sql.Double),
)
_sign_ins = sql.table(
    "hostler_sign_ins",
    *map(sql.column, ("id", "person", "document")),
    sql.column("revision", sql.BigInteger),
    sql.column("expires_at", sql.Double),
)


class Person(msgspec.Struct, frozen=True, omit_defaults=True):
    """A row is never deleted, so that a name and its usage never pass to someone else."""

    id: str  # It is a hash of the next two.
    issuer: str
    subject: str
    name: str
    created_at: float  # A removal sets it anew, so that someone who is let back in is a new owner.
    email: str = ""  # It is only shown.
    groups: tuple[str, ...] = ()
    signed_in_at: float = 0
    confirmed_at: float = 0  # The provider last vouched for them then.
    has_refresh_token: bool = False
    refused_at: float | None = None  # The provider would not renew their token then.
    removed_at: float | None = None
    former_owners: tuple[str, ...] = ()

    @property
    def owner(self) -> str:
        return owner_id(self.id, repr(self.created_at))

    @property
    def account(self) -> str:
        """The name that their limits, usage and log lines go by. No key can have it."""
        return ACCOUNT_PREFIX + self.name


class PendingCode(msgspec.Struct, frozen=True):
    """What a client must show to exchange its authorization code."""

    challenge: str
    redirect_uri: str
    names_redirect_uri: bool


class SignIn(msgspec.Struct, frozen=True, omit_defaults=True):
    """A browser's session or, with a `client_id`, an MCP client's grant. It has only hashes of secrets."""

    id: str
    person: str  # It is the person's `owner`.
    created_at: float
    expires_at: float
    is_revoked: bool = False
    client_id: str = ""
    client_name: str = ""
    model: str = ""  # Its tokens are good for this model's MCP endpoint alone.
    code: PendingCode | None = None  # It is None once the code has been exchanged.
    renewal_digest: str = ""  # It is that of the code, or of the one refresh token that is unused.
    access_digest: str = ""
    access_expires_at: float = 0


class Changed(NamedTuple):
    revision: int
    people: list[Person]
    sign_ins: list[SignIn]


_decode_person = msgspec.json.Decoder(Person).decode
_decode_sign_in = msgspec.json.Decoder(SignIn).decode


def read_since(connection: sql.Connection, seen: int) -> Changed:
    revision = last_revision(connection, _COUNTER)
    if revision <= seen:
        return Changed(revision, [], [])
    people = _select_people(connection, _people.c.revision > seen)
    return Changed(revision, people, _select_sign_ins(connection, _sign_ins.c.revision > seen))


def begin_change(connection: sql.Connection, *, above: int = 0) -> int:
    """Keeps other masters out until the transaction ends, and returns the revision to write with."""
    return next_revision(connection, _COUNTER, above=above)


def find_person(connection: sql.Connection, person_id: str) -> Person | None:
    return next(iter(_select_people(connection, _people.c.id == person_id)), None)


def person_named(connection: sql.Connection, name: str) -> Person | None:
    return next(iter(_select_people(connection, _people.c.name == name)), None)


def names(connection: sql.Connection) -> set[str]:
    return set(connection.execute(sql.select(_people.c.name)).scalars())


def find_sign_in(connection: sql.Connection, sign_in_id: str) -> SignIn | None:
    return next(iter(_select_sign_ins(connection, _sign_ins.c.id == sign_in_id)), None)


def sign_ins_of(connection: sql.Connection, owner: str, now: float) -> list[SignIn]:
    """Returns those that have neither expired nor been revoked."""
    rows = _select_sign_ins(connection, sql.and_(_sign_ins.c.person == owner, _sign_ins.c.expires_at > now))
    return [row for row in rows if not row.is_revoked]


def write(
    connection: sql.Connection, revision: int, people: Iterable[Person] = (), sign_ins: Iterable[SignIn] = ()
) -> Changed:
    changed = Changed(revision, list(people), list(sign_ins))
    rows = [{**_row(each, revision), "name": each.name} for each in changed.people]
    upsert(connection, _people, ["id"], rows)
    rows = [
        {**_row(each, revision), "person": each.person, "expires_at": each.expires_at}
        for each in changed.sign_ins
    ]
    upsert(connection, _sign_ins, ["id"], rows)
    return changed


def schedule_check(connection: sql.Connection, person_id: str, when: float | None) -> None:
    connection.execute(_people.update().where(_people.c.id == person_id).values(check_due_at=when))


def claim_checks(
    connection: sql.Connection, now: float, latest: float, claimed_until: float, limit: int
) -> list[Person]:
    """Returns people whose check is due, and keeps other masters from checking them for a while.

    A time after `latest` was set under a wrong clock or a longer interval, and counts as due.
    """
    due_at = _people.c.check_due_at
    is_due = sql.or_(due_at <= now, due_at > latest)
    due = connection.execute(sql.select(_people.c.id).where(is_due).order_by(due_at).limit(limit)).scalars()
    claim = _people.update().values(check_due_at=claimed_until)
    # They are sorted, so that two masters cannot deadlock.
    won = [
        each for each in sorted(due) if connection.execute(claim.where(_people.c.id == each, is_due)).rowcount
    ]
    return _select_people(connection, _people.c.id.in_(won)) if won else []


def drop_expired(connection: sql.Connection, now: float) -> None:
    connection.execute(_sign_ins.delete().where(_sign_ins.c.expires_at < now))


def _row(value: Person | SignIn, revision: int) -> dict[str, object]:
    return {"id": value.id, "revision": revision, "document": msgspec.json.encode(value).decode()}


def _select_people(connection: sql.Connection, condition: sql.ColumnElement[bool]) -> list[Person]:
    documents = connection.execute(sql.select(_people.c.document).where(condition)).scalars()
    return list(map(_decode_person, documents))


def _select_sign_ins(connection: sql.Connection, condition: sql.ColumnElement[bool]) -> list[SignIn]:
    documents = connection.execute(sql.select(_sign_ins.c.document).where(condition)).scalars()
    return list(map(_decode_sign_in, documents))
