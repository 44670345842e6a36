"""Runs transactions off the event loop, each within a time limit."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import sqlalchemy as sql

from hostler_common.errors import StoreError
from hostler_master.store.store import TIMEOUT_SECONDS, Store

log = logging.getLogger("hostler.master")

T = TypeVar("T")

MAX_SECONDS = 3 * TIMEOUT_SECONDS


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

    def note(self, error: StoreError | None) -> None:
        """Logs an outage once."""
        if error and not self.error:
            log.error("%s; %s", error, self._subject)
        self.error = str(error or "")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
