"""Keeps the stored ledger in step with the registry, and answers look-ups from memory."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from hostler_common.errors import StoreError
from hostler_master.fleet.peer_masters import BEAT_SECONDS
from hostler_master.fleet.pool import Pool
from hostler_master.fleet.registry import Registry
from hostler_master.store import public_ids
from hostler_master.store.client import MAX_SECONDS, StoreClient, not_saved
from hostler_master.store.heartbeats import MasterHeartbeat
from hostler_master.store.ledger import Ledger, LedgerEntry, ModelKey
from hostler_master.store.store import TIMEOUT_SECONDS, Store

log = logging.getLogger("hostler.master")

T = TypeVar("T")

POLL_SECONDS = 0.5  # for other masters' changes, and for the end of an outage
REVIEW_SECONDS = 60
# Each pass reads the whole ledger. While nodes keep joining, as after a restart, passes are this far apart.
PAUSE_SECONDS_AN_ENTRY = 0.00015


class LedgerCache:
    """Owns this master's copy of the ledger, and makes every write to it, one at a time.

    The copy is always one that the store has held. While the store is down, it is the last one read.
    """

    def __init__(self, store: Store, registry: Registry) -> None:
        self._store = store
        self._registry = registry
        self._revision = -1
        self._heartbeat = MasterHeartbeat(secrets.token_hex(8), 0, {})
        self._exchanged_at = -float(BEAT_SECONDS)
        self._offers_version = registry.offers_version  # the last that `run` has dealt with
        self._has_foreign_changes = False
        self._writing = asyncio.Lock()
        self.changes = registry.changes  # shared, as most waits depend on both
        self.ledger = Ledger()
        self.by_id: dict[str, LedgerEntry] = {}
        self.by_key: dict[ModelKey, LedgerEntry] = {}
        self.readings = 0  # rises each time that the copy is replaced
        self._client = StoreClient(store, "known models are still served, and new ones wait")
        self._announced_error = ""
        self._reviewed_at = registry.uptime
        self._was_settled = False

    @property
    def store_error(self) -> str:
        return self._client.error

    async def load(self) -> None:
        """Reads the ledger for the first time. Raises StoreError."""
        revision, ledger, _ = await self._client.call(partial(self._store.update, lambda ledger: None))
        self._publish(revision, ledger)

    async def run(self) -> None:
        await self._client.poll(
            self._refresh, POLL_SECONDS, lone_seconds=POLL_SECONDS, wait=self._wait_for_work
        )

    def close(self) -> None:
        self._client.close()

    def local_id(self, public_id: str) -> str:
        return entry.local_id if (entry := self.by_id.get(public_id)) else public_id

    def own_id(self, public_id: str) -> str:
        """Returns the first of a model's IDs, given any of them. An unknown one stays as it is."""
        entry = self.by_id.get(public_id)
        return entry.ids[0] if entry else public_id

    def look_up(self, public_id: str) -> tuple[LedgerEntry | None, Pool | None]:
        """Returns a model's entry, and its replicas on connected nodes."""
        entry = self.by_id.get(public_id)
        return entry, self._registry.pools.get(entry.key) if entry else None

    def is_caught_up(self) -> bool:
        """Returns whether all that the nodes have reported has its public IDs, as far as the store allows."""
        return bool(self.store_error) or self._offers_version == self._registry.offers_version

    async def caught_up(self) -> None:
        """Waits for `is_caught_up`, but not for a store that has already been silent for long."""
        await self.changes.wait_until(
            self.is_caught_up, max(TIMEOUT_SECONDS - self._client.silent_seconds, 0)
        )

    async def change(self, edit: Callable[[Ledger], T], seconds: float = MAX_SECONDS) -> T:
        """Stores an edit, or raises Unavailable. `edit` runs in a thread, perhaps more than once."""
        try:
            async with asyncio.timeout(seconds) as wait_for_turn, self._writing:
                wait_for_turn.reschedule(None)  # From here on, only the call knows whether it has committed.
                seen = self._revision
                revision, ledger, outcome = await self._client.call(
                    partial(self._store.update, edit), seconds
                )
                self._has_foreign_changes |= self._store.is_shared and revision != seen
                self._publish(revision, ledger)
                return outcome
        except StoreError as error:
            self._client.note(error)
            self.changes.notify()
            raise not_saved(error) from error
        except TimeoutError:
            raise not_saved(StoreError("the store did not answer")) from None

    def _is_behind(self) -> bool:
        return self._has_foreign_changes or self._offers_version != self._registry.offers_version

    async def _exchange_heartbeats(self, *, at_once: bool) -> bool:
        """Returns whether the nodes of the other masters have changed."""
        registry, last = self._registry, self._heartbeat
        if not self._store.is_shared or not (at_once or registry.uptime - self._exchanged_at >= BEAT_SECONDS):
            return False
        self._heartbeat = MasterHeartbeat(last.master, last.beat + 1, registry.connected())
        self._exchanged_at = registry.uptime
        others = await self._client.call(
            partial(self._store.exchange, self._heartbeat, registry.peers.dead_masters)
        )
        return registry.peers.apply_heartbeats(others, registry.clock())

    async def _reconcile(self) -> None:
        async with self._writing:
            view = self._registry.view()
            revision, ledger, _ = await self._client.call(
                partial(self._store.update, lambda ledger: public_ids.reconcile(ledger, view))
            )
            self._publish(revision, ledger)

    def _publish(self, revision: int, ledger: Ledger) -> None:
        if (revision, ledger) == (self._revision, self.ledger):
            return
        self._revision, self.ledger = revision, ledger
        self.readings += 1
        self.by_key = {entry.key: entry for entry in ledger.entries if entry.ids}
        self.by_id = {public_id: entry for entry in self.by_key.values() for public_id in entry.ids}
        self._registry.follow(ledger)
        self._registry.peers.follow(ledger, self._registry.clock())
        self.changes.notify()

    async def _wait_for_work(self, seconds: float) -> None:
        if self.store_error != self._announced_error:
            if not self.store_error:
                log.info("the store is back")
            self._announced_error = self.store_error
            self.changes.notify()
        if self._is_behind():
            await asyncio.sleep(len(self.ledger.entries) * PAUSE_SECONDS_AN_ENTRY)
        await self.changes.wait_until(self._is_behind, seconds)

    async def _refresh(self) -> None:
        registry = self._registry
        offers_version, is_settled = registry.offers_version, registry.is_settled
        due = self._is_behind() or is_settled != self._was_settled or bool(self.store_error)
        due = due or registry.uptime - self._reviewed_at > REVIEW_SECONDS
        self._has_foreign_changes = False
        try:
            due = await self._exchange_heartbeats(at_once=due) or due
            if due := due or await self._client.call(partial(self._store.has_changed, self._revision)):
                await self._reconcile()
                self._reviewed_at, self._was_settled = registry.uptime, is_settled
        finally:
            self._offers_version = offers_version
            if due:
                self.changes.notify()
