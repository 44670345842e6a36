"""Issues and revokes browsers' sessions, and MCP clients' codes and tokens.

A grant's code and all its refresh tokens begin with one random prefix, whose hash is the grant's ID. So one
that comes a second time still leads to its grant, and revokes it, as either use may be a thief's.
"""

import secrets
import time
from typing import NamedTuple

import sqlalchemy as sql
from msgspec.structs import replace

from hostler_common.config.credentials import new_key
from hostler_common.config.timings import Timings
from hostler_master.accounts.directory import Directory
from hostler_master.accounts.keyring import digest_of
from hostler_master.accounts.people import People
from hostler_master.store import people
from hostler_master.store.people import Changed, PendingCode, SignIn
from hostler_master.store.usage import DAY

GRANT_IDLE_SECONDS = 30 * DAY
MAX_OF_A_KIND = 50  # A person has this many sessions, and this many grants. One more ends the least recent.
_PREFIX_LENGTH = 32


class Tokens(NamedTuple):
    access: str
    refresh: str
    seconds: int


class SignIns:
    """Each method raises Unavailable while the store is down."""

    def __init__(self, manager: People, directory: Directory, timings: Timings) -> None:
        self._people = manager
        self._directory = directory
        self._timings = timings

    async def start_session(self, owner: str) -> str:
        """Returns the secret for the session's cookie."""
        secret, now = new_key("session"), time.time()
        await self._add(SignIn(digest_of(secret.encode()), owner, now, now + self._timings.session))
        return secret

    async def start_grant(
        self, owner: str, client_id: str, client_name: str, model: str, pending: PendingCode
    ) -> str:
        """Returns the authorization code."""
        code, now = _renewal("code", secrets.token_hex(_PREFIX_LENGTH // 2)), time.time()
        grant = SignIn(
            _grant_id(code),
            owner,
            now,
            now + self._timings.authorization_code,
            client_id=client_id,
            client_name=client_name,
            model=model,
            code=pending,
            renewal_digest=digest_of(code.encode()),
        )
        await self._add(grant)
        return code

    async def find_grant(self, renewal: str) -> SignIn | None:
        """Returns the grant of a code or a refresh token, even of a used one. Raises StoreError."""
        known = self._directory.sign_ins.get(_grant_id(renewal))
        if known is None or known.is_revoked:  # Anyone can send one, so a guess must cost the store nothing.
            return known
        return await self._people.store.run(lambda db: people.find_sign_in(db, _grant_id(renewal)))

    async def renew(self, renewal: str) -> Tokens | None:
        """Exchanges a code or a refresh token, once. A second use revokes the grant, and gets None."""
        seconds = self._timings.access_token
        tokens = Tokens(new_key("token"), _renewal("refresh", _prefix(renewal)), int(seconds))

        def edit(connection: sql.Connection, revision: int) -> Changed:
            now, grant = time.time(), people.find_sign_in(connection, _grant_id(renewal))
            if grant is None or grant.is_revoked or grant.expires_at <= now:
                return Changed(revision, [], [])
            if grant.renewal_digest != digest_of(renewal.encode()):
                return people.write(connection, revision, sign_ins=[replace(grant, is_revoked=True)])
            renewed = replace(
                grant,
                code=None,
                expires_at=now + GRANT_IDLE_SECONDS,
                renewal_digest=digest_of(tokens.refresh.encode()),
                access_digest=digest_of(tokens.access.encode()),
                access_expires_at=now + seconds,
            )
            return people.write(connection, revision, sign_ins=[renewed])

        written = (await self._people.change(edit)).sign_ins
        return tokens if written and not written[0].is_revoked else None

    async def revoke(self, owner: str, sign_in_id: str) -> bool:
        """Returns whether the person had such a session or grant."""

        def edit(connection: sql.Connection, revision: int) -> Changed:
            found = [
                each for each in people.sign_ins_of(connection, owner, time.time()) if each.id == sign_in_id
            ]
            return people.write(
                connection, revision, sign_ins=[replace(each, is_revoked=True) for each in found]
            )

        return bool((await self._people.change(edit)).sign_ins)

    async def _add(self, new: SignIn) -> None:
        def edit(connection: sql.Connection, revision: int) -> Changed:
            own = people.sign_ins_of(connection, new.person, new.created_at)
            alike = [each for each in own if bool(each.client_id) == bool(new.client_id)]
            surplus = sorted(alike, key=lambda each: -each.expires_at)[MAX_OF_A_KIND - 1 :]
            ended = [replace(each, is_revoked=True, expires_at=new.created_at) for each in surplus]
            return people.write(connection, revision, sign_ins=[*ended, new])

        await self._people.change(edit)


def _renewal(role: str, prefix: str) -> str:
    return f"hostler-{role}-{prefix}{secrets.token_hex(24)}"


def _prefix(renewal: str) -> str:
    return renewal.rpartition("-")[2][:_PREFIX_LENGTH]


def _grant_id(renewal: str) -> str:
    return digest_of(_prefix(renewal).encode())
