"""Runs a request that has an Idempotency-Key once, whichever masters its repeats reach."""

import asyncio
import base64
import hashlib
import hmac
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

import sqlalchemy as sql
from cryptography.fernet import Fernet, InvalidToken

from hostler_common.backoff import Backoff
from hostler_common.errors import Conflict, IdempotencyMismatch, Phase, RequestError, StoreError
from hostler_common.tasks import KeyedSemaphore, Tasks, in_thread_if_large
from hostler_master.accounts.caller import Caller
from hostler_master.store import idempotency
from hostler_master.store.client import StoreClient
from hostler_master.store.store import Store

T = TypeVar("T")
BEAT_SECONDS = 2
ABANDONED_SECONDS = 12  # Without a beat for this long, the master that ran the request has died.
POLL_BACKOFF = Backoff(0.02, 1)
_MAY_HAVE_RUN = "the first request with this Idempotency-Key may have run, but there is no reply to repeat"


class Claim:
    """One request's hold on its key. If `earlier_reply` is set, the request must not run.

    The reply is encrypted under the caller's own secret, so nobody can read it from the store alone.
    """

    def __init__(
        self, caller: Caller, secret: bytes, key: bytes, request: Iterable[bytes | memoryview]
    ) -> None:
        """`request` has the parts that a repeat must repeat. Hashing them may take a while."""
        self.caller = caller.name
        self.id = hashlib.sha256(caller.owner.encode() + key).hexdigest()
        self.fingerprint = hmac.digest(
            key, b"".join(hashlib.sha256(p).digest() for p in request), "sha256"
        ).hex()
        self.cipher = Fernet(base64.urlsafe_b64encode(hmac.digest(secret, key, "sha256")))
        self.earlier_reply: bytes | None = None
        self.is_saved = False


class Idempotency:
    def __init__(self, store: Store, store_error: Callable[[], str]) -> None:
        self._store_error = store_error
        self._store = StoreClient(store, "")
        self._turns = KeyedSemaphore(1)

    async def begin(self, claim: Claim) -> None:
        """Takes the key, or waits for the reply to the request that has it. Raises StoreError too."""
        if error := self._store_error():
            raise StoreError(error)
        take = partial(
            idempotency.claim, request=claim.id, caller=claim.caller, fingerprint=claim.fingerprint
        )
        polls, beat, beat_at = 0, -1, 0.0
        while earlier := await self._run(claim, partial(take, now=time.time())):
            if earlier.fingerprint != claim.fingerprint:
                raise IdempotencyMismatch(
                    "this Idempotency-Key was sent with another request; make a new one"
                )
            if earlier.reply is not None:
                with suppress(InvalidToken):
                    decrypt = partial(claim.cipher.decrypt, earlier.reply)
                    claim.earlier_reply = await in_thread_if_large(decrypt, len(earlier.reply))
                    return
                raise Conflict(_MAY_HAVE_RUN)
            if earlier.beat != beat:
                beat, beat_at = earlier.beat, time.monotonic()
            elif time.monotonic() - beat_at > ABANDONED_SECONDS:
                raise Conflict(_MAY_HAVE_RUN)
            await asyncio.sleep(POLL_BACKOFF.delay(polls := polls + 1))

    @asynccontextmanager
    async def running(self, claim: Claim) -> AsyncIterator[None]:
        """Holds a key that `begin` has taken. If the block fails without an effect, a repeat runs."""
        tasks, has_run = Tasks(), True
        tasks.spawn(self._keep_beating(claim))
        try:
            yield
        except RequestError as error:
            has_run = error.phase is Phase.RUNNING
            raise
        finally:
            await tasks.close()
            if not claim.is_saved:
                end = partial(idempotency.finish, caller=claim.caller, reply=idempotency.NO_REPLY)
                with suppress(StoreError):
                    await self._run(claim, partial(end if has_run else idempotency.release, request=claim.id))

    async def save(self, claim: Claim, reply: bytes) -> None:
        """If the store fails now, the client still gets its reply, and a repeat is refused."""

        def finish(connection: sql.Connection) -> None:
            idempotency.finish(connection, claim.id, claim.caller, claim.cipher.encrypt(reply).decode())

        with suppress(StoreError):
            await self._run(claim, finish)
        claim.is_saved = True

    def close(self) -> None:
        self._store.close()

    async def _keep_beating(self, claim: Claim) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            with suppress(StoreError):
                await self._run(claim, partial(idempotency.beat, request=claim.id))

    async def _run(self, claim: Claim, work: Callable[[sql.Connection], T]) -> T:
        async with self._turns.of(claim.caller):
            return await self._store.run(work)
