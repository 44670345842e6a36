"""Keeps the stored ledger in step with the registry, and answers look-ups from memory."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from hostler_common.errors import StoreError, Unavailable
from hostler_common.tasks import wait_for_event
from hostler_master.fleet.registry import Registry
from hostler_master.store import public_ids
from hostler_master.store.public_ids import Ledger, LedgerEntry, ModelKey
from hostler_master.store.store import TIMEOUT_SECONDS, Store

log = logging.getLogger("hostler.master")

T = TypeVar("T")

POLL_SECONDS = 0.5
REVIEW_SECONDS = 60


class Directory:
    def __init__(self, store: Store, registry: Registry) -> None:
        self._store = store
        self._registry = registry
        self._revision = -1
        self._writing = asyncio.Lock()
        self._dirty = asyncio.Event()
        self._current = asyncio.Event()
        self._unsaved_homes: dict[ModelKey, tuple[str, str]] = {}  # chosen while the store was down
        self.ledger = Ledger()
        self.by_id: dict[str, LedgerEntry] = {}
        self.by_key: dict[ModelKey, LedgerEntry] = {}
        self.store_error = ""
        registry.on_offers_changed = self._mark_dirty

    async def load(self) -> None:
        """Raises StoreError."""
        await self._apply(lambda ledger: None)
        self._current.set()

    async def run(self) -> None:
        reviewed_at, was_settled = self._registry.uptime, False
        while True:
            await wait_for_event(self._dirty, POLL_SECONDS)
            view = self._registry.view()
            due = self._dirty.is_set() or view.settled != was_settled or bool(self.store_error)
            due = due or self._registry.uptime - reviewed_at > REVIEW_SECONDS
            self._dirty.clear()
            try:
                if due or (
                    self._store.is_shared and await asyncio.to_thread(self._store.revision) != self._revision
                ):
                    await self._reconcile()
                    reviewed_at, was_settled = self._registry.uptime, view.settled
            except StoreError as error:
                self._note_outage(error)
            if not self._dirty.is_set():
                self._current.set()

    async def caught_up(self) -> None:
        """Waits, briefly, until what the nodes have reported has its public IDs."""
        if not self.store_error:
            await wait_for_event(self._current, TIMEOUT_SECONDS)

    async def change(self, edit: Callable[[Ledger], T]) -> T:
        """For an operator's change, which must be stored or refused."""
        try:
            async with asyncio.timeout(3 * TIMEOUT_SECONDS):
                return await self._apply(edit)
        except (StoreError, TimeoutError) as error:
            raise Unavailable(
                f"the change was not saved: {str(error) or 'the store did not answer'}"
            ) from error

    async def move_home(self, key: ModelKey, old: str, new: str) -> None:
        """If another master has moved it first, that choice stands."""
        with suppress(StoreError, TimeoutError):
            if not self.store_error:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    await self._apply(lambda ledger: _move_homes(ledger, {key: (old, new)}))
                return
        if entry := self.by_key.get(key):
            self._unsaved_homes[key] = (self._unsaved_homes.get(key, (old,))[0], new)
            entry.home = new
            self._mark_dirty()

    async def _reconcile(self) -> None:
        async with self._writing:
            view, homes = self._registry.view(), dict(self._unsaved_homes)

            def edit(ledger: Ledger) -> None:
                public_ids.reconcile(ledger, view)
                _move_homes(ledger, homes)

            revision, ledger, _ = await asyncio.to_thread(self._store.update, edit)
            self._unsaved_homes = {
                key: move for key, move in self._unsaved_homes.items() if homes.get(key) != move
            }
            self._publish(revision, ledger)
        if self.store_error:
            self.store_error = ""
            log.info("the store is back")

    async def _apply(self, edit: Callable[[Ledger], T]) -> T:
        async with self._writing:
            seen = self._revision
            revision, ledger, outcome = await asyncio.to_thread(self._store.update, edit)
            self._publish(revision, ledger)
            if self._store.is_shared and revision != seen:
                self._dirty.set()  # it may hold another master's changes too
            return outcome

    def _publish(self, revision: int, ledger: Ledger) -> None:
        _move_homes(ledger, self._unsaved_homes)
        self._revision, self.ledger = revision, ledger
        self.by_key = {entry.key: entry for entry in ledger.entries if entry.ids}
        self.by_id = {public_id: entry for entry in self.by_key.values() for public_id in entry.ids}
        self._registry.set_drained(ledger.drained)

    def _mark_dirty(self) -> None:
        self._current.clear()
        self._dirty.set()

    def _note_outage(self, error: StoreError) -> None:
        if not self.store_error:
            log.error("%s; known models are still served, and new ones wait", error)
        self.store_error = str(error)


def _move_homes(ledger: Ledger, moves: dict[ModelKey, tuple[str, str]]) -> None:
    for entry in ledger.entries if moves else ():
        if entry.key in moves and entry.home == moves[entry.key][0]:
            entry.home = moves[entry.key][1]
