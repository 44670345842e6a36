"""Keeps the directory in step with the store, and makes every change to a person."""

import time
from collections.abc import Callable
from functools import partial

import sqlalchemy as sql
from msgspec.structs import replace

from hostler_common.errors import NotFound, StoreError
from hostler_master.accounts import person_changes
from hostler_master.accounts.directory import Directory
from hostler_master.accounts.person_changes import Identity
from hostler_master.store import keys, people, secrets
from hostler_master.store.client import StoreClient, saving
from hostler_master.store.people import ACCOUNT_PREFIX, Changed, Person
from hostler_master.store.store import Store

SHARED_POLL_SECONDS = 1
REFRESH_TOKEN = f"{secrets.PROVIDER}refresh_token"


class People:
    """A change is in the store before it is in the directory. In an outage, the directory stays."""

    def __init__(self, store: Store, directory: Directory) -> None:
        self.store = StoreClient(store, "people who are signed in keep working, and nobody else can sign in")
        self._data_keys = store.data_keys
        self._directory = directory
        self._revision = 0

    async def run(self) -> None:
        await self.store.poll(self.refresh, SHARED_POLL_SECONDS)

    async def refresh(self) -> None:
        """Reads what has changed in the store. Raises StoreError."""
        seen, directory = self._revision, self._directory
        changed = await self.store.run(partial(people.read_since, seen=seen))
        if changed.revision < seen:  # It was emptied or restored, which must bring nobody back.
            known = list(directory.people.values()), list(directory.sign_ins.values())
            await self.store.run(lambda db: _restore(db, Changed(seen, *known)))
        elif changed.revision > self._revision:  # or else a later reading has overtaken this one
            self._revision = changed.revision
            directory.update(changed.people, changed.sign_ins)

    async def change(self, edit: Callable[[sql.Connection, int], Changed]) -> Changed:
        """Runs `edit` with the revision to write, and keeps other masters out. Raises Unavailable."""
        with saving():
            await self.refresh()
            changed = await self.store.run(lambda db: edit(db, people.begin_change(db)))
        try:
            await self.refresh()
        except StoreError:
            self._directory.update(changed.people, changed.sign_ins)  # It is saved, so it must hold here too.
        return changed

    async def sign_in(
        self, identity: Identity, refresh_token: str, check_after: float, *, may_be_new: bool
    ) -> Person | None:
        """Stores what the provider has said. Returns None for a stranger, unless they `may_be_new`."""

        def edit(connection: sql.Connection, revision: int) -> Changed:
            now, person = time.time(), people.find_person(connection, identity.person_id)
            if person is None and not may_be_new:
                return Changed(revision, [], [])
            person = person or person_changes.new_person(identity, people.names(connection), now)
            person = person_changes.signed_in(person, identity, now, gave_refresh_token=bool(refresh_token))
            changed = people.write(connection, revision, [person])
            if refresh_token:
                cipher = self._data_keys.ensure_cipher(connection)
                secrets.write(connection, cipher, person.owner, REFRESH_TOKEN, refresh_token, now)
                people.schedule_check(connection, person.id, now + check_after)
            return changed

        return next(iter((await self.change(edit)).people), None)

    async def note_check(self, checked: Person, identity: Identity | None, next_at: float) -> None:
        """Stores the provider's answer, which is None for a refusal. A sign-in since then counts for more."""

        def edit(connection: sql.Connection, revision: int) -> Changed:
            now, person = time.time(), people.find_person(connection, checked.id)
            if person is None or person.signed_in_at != checked.signed_in_at:
                return Changed(revision, [], [])
            people.schedule_check(connection, person.id, next_at if identity else None)
            if identity is None:
                return people.write(connection, revision, [person_changes.refused(person, now)])
            return people.write(connection, revision, [person_changes.confirmed(person, identity, now)])

        await self.change(edit)

    async def remove(self, name: str) -> Person:
        """Ends a person's sessions, tokens and keys, and deletes their secrets, in one transaction."""

        def edit(connection: sql.Connection, revision: int) -> Changed:
            now, person = time.time(), _named(connection, name)
            keys.revoke_personal(connection, person.name, now)
            secrets.drop_owners(connection, [person.owner])
            people.schedule_check(connection, person.id, None)
            ended = [
                replace(each, is_revoked=True) for each in people.sign_ins_of(connection, person.owner, now)
            ]
            return people.write(connection, revision, [person_changes.removed(person, now)], ended)

        return (await self.change(edit)).people[0]

    async def readmit(self, name: str) -> Person:
        def edit(connection: sql.Connection, revision: int) -> Changed:
            return people.write(connection, revision, [person_changes.readmitted(_named(connection, name))])

        return (await self.change(edit)).people[0]

    async def tidy(self, now: float) -> None:
        """Raises StoreError."""
        await self.store.run(partial(people.drop_expired, now=now))
        self._directory.drop_expired(now)

    def close(self) -> None:
        self.store.close()


def _named(connection: sql.Connection, name: str) -> Person:
    if (person := people.person_named(connection, name.lower().removeprefix(ACCOUNT_PREFIX))) is None:
        raise NotFound("there is no person of that name; `hostler person list` shows the names")
    return person


def _restore(connection: sql.Connection, known: Changed) -> None:
    revision = people.begin_change(connection, above=known.revision)
    people.write(connection, revision, known.people, known.sign_ins)
    for person in known.people:
        secrets.drop_owners(connection, person.former_owners)
        people.schedule_check(connection, person.id, 0 if person.has_refresh_token else None)
