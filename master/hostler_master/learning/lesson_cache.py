"""Saves lessons in the store, publishes them when they are due, and follows what other masters publish."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import sqlalchemy as sql

from hostler_common.config.settings import Ranking
from hostler_common.errors import StoreError
from hostler_master.learning import steps
from hostler_master.learning.inbox import Inbox
from hostler_master.store import call_ranks, learning
from hostler_master.store.client import StoreClient
from hostler_master.store.learning import Subject
from hostler_master.store.store import Store

SAVE_SECONDS = 1


class LessonCache:
    """Owns the inbox, and this master's copy of the subjects. While the store is down, both stay."""

    def __init__(self, store: Store, options: Ranking) -> None:
        self.store = StoreClient(
            store, "nodes rank by what they have learned, and new lessons wait in memory"
        )
        self.inbox = Inbox()
        self.subjects: dict[str, Subject] = {}
        self._options = options
        self._unconfirmed = Inbox()
        self._revision = 0
        self._changing = asyncio.Lock()

    async def run(self, after_each: Callable[[], None]) -> None:
        async def refresh() -> None:
            has_work = self.inbox or self._unconfirmed or self._has_due_step()
            if has_work or self.store.is_shared or self.store.error:
                await self.catch_up()
            after_each()

        await self.store.poll(refresh, SAVE_SECONDS, lone_seconds=SAVE_SECONDS)

    async def catch_up(self) -> None:
        """Saves new lessons, publishes those that are due, and reads what other masters have published.

        Raises StoreError.
        """
        async with self._changing:
            await self._save()
            await self._read()
            if self._has_due_step():
                await self.store.run(partial(_publish, now=time.time()))
                await self._read()

    async def reset(self, name: str) -> None:
        """Forgets all that was learned for a toolset or model. Raises StoreError."""
        async with self._changing:
            await self._save()
            await self.store.run(partial(learning.reset, name=name, now=time.time()))
            with suppress(StoreError):  # The reset is saved, whatever the store does next.
                await self._read()

    async def close(self) -> None:
        if not self.store.error:
            with suppress(StoreError):
                await self._save()
        self.store.close()

    def _has_due_step(self) -> bool:
        now = time.time()
        return any(steps.is_due(subject, now) for subject in self.subjects.values())

    async def _save(self) -> None:
        """Saves the waiting lessons. A batch of unknown outcome is sent again, and may count twice."""
        for _ in range(2):  # one that failed before, and then what has come since
            if not self._unconfirmed:
                self._unconfirmed, self.inbox = self.inbox, Inbox()
            if batch := self._unconfirmed:
                await self.store.run(partial(_save, batch=batch, longest_wait=self._options.publish_every))
                self._unconfirmed = Inbox()

    async def _read(self) -> None:
        self._revision, changed = await self.store.run(partial(learning.read_if_changed, seen=self._revision))
        if changed is not None:
            self.subjects = changed


def _save(connection: sql.Connection, batch: Inbox, longest_wait: float) -> None:
    revision, now = learning.begin_change(connection), time.time()
    known = learning.read_subjects(connection, list(batch.lines))
    for name, lines in batch.lines.items():
        subject = steps.with_lessons(known.get(name, Subject(name)), len(lines), now, longest_wait)
        learning.write_subject(connection, subject)
    learning.append(connection, revision, batch.lines)
    call_ranks.add(connection, batch.ranks)


def _publish(connection: sql.Connection, now: float) -> None:
    revision = learning.begin_change(connection)
    for subject in learning.read_subjects(connection).values():
        if steps.is_due(subject, now):  # unless another master has just taken the step
            learning.write_subject(connection, steps.published(subject, revision, now))
