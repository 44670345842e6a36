"""Runs transactions off the event loop, each within a time limit."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from typing import TypeVar

import sqlalchemy as sql

from hostler_common.errors import CommitInDoubt, StoreError, Unavailable, Unconfirmed
from hostler_master.store.commit_gate import CommitGate, current_gate
from hostler_master.store.store import TIMEOUT_SECONDS, Store

log = logging.getLogger("hostler.master")

T = TypeVar("T")

MAX_SECONDS = 3 * TIMEOUT_SECONDS


def not_saved(error: StoreError) -> Unavailable:
    """Returns the error for an admin whose change the store did not confirm."""
    if isinstance(error, CommitInDoubt):
        return Unconfirmed(f"the change may have been saved; check once the store is back: {error}")
    return Unavailable(f"the change was not saved: {error}")


@contextmanager
def saving() -> Iterator[None]:
    """Turns a failure of the store into the error of `not_saved`."""
    try:
        yield
    except StoreError as error:
        raise not_saved(error) from error


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turns a failure of the store into an error that tells the caller what cannot be read."""
    try:
        yield
    except StoreError as error:
        raise Unavailable(f"{what} cannot be read now: {error}") from error


class StoreClient:
    """Owns threads of its own, so that a database that hangs takes none from the requests."""

    def __init__(self, store: Store, subject: str) -> None:
        """`subject` says, for the log, what an outage means."""
        self.is_shared = store.is_shared
        self.error = ""  # of the last call in the background
        self._store = store
        self._subject = subject
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="store")
        self._began: dict[CommitGate, float] = {}  # when each running call began, the oldest first

    @property
    def silent_seconds(self) -> float:
        """How long the oldest call has waited for its answer."""
        return next((time.monotonic() - began for began in self._began.values()), 0)

    async def run(self, work: Callable[[sql.Connection], T]) -> T:
        """Runs a transaction. Raises StoreError, and then nothing is saved unless that is a CommitInDoubt."""
        return await self.call(partial(self._store.transact, work))

    async def call(self, work: Callable[[], T], seconds: float = MAX_SECONDS) -> T:
        """Runs any blocking call of the store within the time limit. Raises StoreError."""
        gate, context = CommitGate(), Context()
        context.run(current_gate.set, gate)
        self._began[gate] = time.monotonic()
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(self._threads.submit(context.run, work))
        except TimeoutError:
            kind = CommitInDoubt if gate.close() else StoreError
            raise kind(f"the store did not answer within {seconds:.0f} s") from None
        finally:
            gate.close()
            del self._began[gate]

    async def poll(
        self,
        refresh: Callable[[], Awaitable[None]],
        seconds: float,
        *,
        lone_seconds: float | None = None,
        wait: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> None:
        """Calls `refresh` for ever, and keeps `error` current.

        The pause is `seconds` if another master may write or the store is down, and otherwise `lone_seconds`.
        A `wait` of the caller's own may cut it short.
        """
        lone_seconds = lone_seconds or self._store.lone_poll_seconds
        while True:
            await wait(seconds if self.is_shared or self.error else lone_seconds)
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
