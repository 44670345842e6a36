"""Runs transactions off the event loop, each within a time limit."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import sqlalchemy as sql

from hostler_common.errors import StoreError
from hostler_master.store.store import TIMEOUT_SECONDS, Store

log = logging.getLogger("hostler.master")

T = TypeVar("T")

MAX_SECONDS = 3 * TIMEOUT_SECONDS
LONE_POLL_SECONDS = 5  # no other master writes, so this only saves usage, and notices a store that was lost


class StoreCalls:
    """Owns threads of its own, so that a database that hangs takes none from the requests."""

    def __init__(self, store: Store, subject: str) -> None:
        """`subject` says, for the log, what an outage means."""
        self.is_shared = store.is_shared
        self.error = ""  # of the last call in the background
        self._store = store
        self._subject = subject
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="store")

    async def run(self, work: Callable[[sql.Connection], T]) -> T:
        """Raises StoreError. After a timeout, the transaction may yet take effect."""
        try:
            async with asyncio.timeout(MAX_SECONDS):
                return await asyncio.wrap_future(self._threads.submit(self._store.transact, work))
        except TimeoutError:
            raise StoreError(f"the store did not answer within {MAX_SECONDS} s") from None

    async def keep_calling(self, refresh: Callable[[], Awaitable[None]], shared_seconds: float) -> None:
        """Calls `refresh` for ever: often if another master may write, or to see an outage end."""
        while True:
            await asyncio.sleep(shared_seconds if self.is_shared or self.error else LONE_POLL_SECONDS)
            try:
                await refresh()
                self.note(None)
            except StoreError as error:
                self.note(error)

    def note(self, error: StoreError | None) -> None:
        """Logs an outage once."""
        if error and not self.error:
            log.error("%s; %s", error, self._subject)
        self.error = str(error or "")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
