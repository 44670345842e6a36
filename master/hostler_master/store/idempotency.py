"""The table of requests that came with an Idempotency-Key, and of their encrypted replies. Blocking."""

import secrets
from typing import NamedTuple

import sqlalchemy as sql

from hostler_common.errors import OverLimit
from hostler_common.sizes import MB
from hostler_master.store.upsert import insert_for
from hostler_master.store.usage import DAY

KEPT_SECONDS = DAY
MAX_REQUESTS = 100_000  # for each caller, as is the next
MAX_REPLY_BYTES = 64 * MB
NO_REPLY = ""
_table = sql.table(
    "hostler_idempotency",
    *map(sql.column, ("id", "caller", "fingerprint", "reply")),
    sql.column("created_at", sql.Double),
    *(sql.column(name, sql.BigInteger) for name in ("beat", "size")),
)


class Earlier(NamedTuple):
    fingerprint: str
    beat: int  # It rises for as long as some master runs the request.
    reply: str | None  # It is None until the request has ended.


def claim(
    connection: sql.Connection, request: str, caller: str, fingerprint: str, now: float
) -> Earlier | None:
    """Notes that a request is to run, or returns the earlier one with its key. Raises OverLimit."""
    first_beat = secrets.randbits(48)  # It tells our row from that of a master which was a moment quicker.
    row = {"caller": caller, "fingerprint": fingerprint, "created_at": now, "beat": first_beat, "size": 0}
    read = sql.select(*(_table.c[name] for name in Earlier._fields)).where(_table.c.id == request)
    while (found := connection.execute(read).first()) is None:
        recent = _table.c.caller == caller, _table.c.created_at > now - KEPT_SECONDS
        if connection.execute(sql.select(sql.func.count()).where(*recent)).scalar_one() >= MAX_REQUESTS:
            message = f"the key of {caller} has sent {MAX_REQUESTS:,} Idempotency-Keys in a day; leave it out"
            raise OverLimit(message, retry_after=3600)
        connection.execute(insert_for(connection, _table).values(id=request, **row).on_conflict_do_nothing())
    return None if found.beat == first_beat else Earlier(*found)


def beat(connection: sql.Connection, request: str) -> None:
    connection.execute(_table.update().where(_table.c.id == request).values(beat=_table.c.beat + 1))


def finish(connection: sql.Connection, request: str, caller: str, reply: str) -> None:
    """Stores a reply, and drops the caller's oldest ones if they no longer fit."""
    connection.execute(_table.update().where(_table.c.id == request).values(reply=reply, size=len(reply)))
    with_reply = _table.c.caller == caller, _table.c.size > 0
    stored_bytes = connection.execute(sql.select(sql.func.sum(_table.c.size)).where(*with_reply)).scalar()
    if (stored_bytes or 0) > MAX_REPLY_BYTES:
        with_newer = sql.func.sum(_table.c.size).over(order_by=_table.c.created_at.desc()).label("total")
        sizes = sql.select(_table.c.id, with_newer).where(*with_reply).subquery()
        surplus = sql.select(sizes.c.id).where(sizes.c.total > MAX_REPLY_BYTES)
        connection.execute(_table.update().where(_table.c.id.in_(surplus)).values(reply=NO_REPLY, size=0))


def release(connection: sql.Connection, request: str) -> None:
    connection.execute(_table.delete().where(_table.c.id == request))


def drop_old(connection: sql.Connection, now: float) -> None:
    connection.execute(_table.delete().where(_table.c.created_at < now - KEPT_SECONDS))
