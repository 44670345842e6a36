"""The parts that know keys, people, secrets, limits and usage, and the tasks that keep them current."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from hostler_common.config.settings import Config
from hostler_common.errors import StoreError
from hostler_common.tasks import Tasks
from hostler_master.accounts.caller import Caller
from hostler_master.accounts.idempotency import Idempotency
from hostler_master.accounts.key_manager import KeyManager
from hostler_master.accounts.keyring import Keyring
from hostler_master.accounts.people import People
from hostler_master.accounts.rate_limiter import UNLIMITED, Admission, RateLimiter, require_tokens_left
from hostler_master.accounts.sign_ins import SignIns
from hostler_master.accounts.stored_responses import StoredResponses
from hostler_master.accounts.usage_recorder import UsageRecorder
from hostler_master.accounts.vault import Vault
from hostler_master.store import affinities, call_ranks, idempotency, responses, retention, secrets, usage
from hostler_master.store.store import Store

FIRST_TIDY_SECONDS = 5
TIDY_SECONDS = 3600
CATCH_UP_SECONDS = 1


class Accounts:
    """Owns its tasks from `start` to `close`. No request for a model waits on the store here."""

    def __init__(self, config: Config, store: Store, clock: Callable[[], float]) -> None:
        self.keyring = Keyring(config.auth)
        self.keys = KeyManager(store, self.keyring)
        self.people = People(store, self.keyring.directory)
        self.sign_ins = SignIns(self.people, self.keyring.directory, config.timings)
        self.vault = Vault(store, lambda: self.store_error, self.keyring.directory.removed_owners)
        self.usage = UsageRecorder(store, config.cluster.store_dir)
        self._rate_limiter = RateLimiter()
        self.idempotency = Idempotency(store, lambda: self.store_error)
        self.responses = StoredResponses(store, lambda: self.store_error)
        self._auth = config.auth
        self._clock = clock
        self._tasks = Tasks()
        self._catching_up = asyncio.Lock()
        self._caught_up_to = float("-inf")

    @property
    def store_error(self) -> str:
        return self.keys.store.error or self.people.store.error or self.usage.store.error

    async def start(self) -> None:
        """Loads keys and usage, and starts polling the store. Raises StoreError."""
        await self.keys.refresh()
        await self.people.refresh()
        await self.usage.load()
        for service in (self.keys.run, self.people.run, self.vault.run, self.usage.run, self._tidy):
            self._tasks.keep_running(service)

    async def close(self) -> None:
        await self._tasks.close()
        await self.usage.close()
        await self.keys.close()
        self.people.close()
        self.vault.close()
        self.idempotency.close()
        self.responses.close()

    async def catch_up(self) -> None:
        """Reads what other masters have just issued. Callers share one reading, and wait only briefly."""
        store, asked_at = self.keys.store, time.monotonic()
        if not store.is_shared or store.error or store.silent_seconds > CATCH_UP_SECONDS:
            return
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(CATCH_UP_SECONDS), self._catching_up:
                if self._caught_up_to < asked_at:
                    now = time.monotonic()
                    await self.keys.refresh()
                    await self.people.refresh()
                    self._caught_up_to = now

    def admit(self, caller: Caller, *, spends_tokens: bool, only_counts: bool = False) -> Admission:
        """Counts a request against its key's limits. Raises OverLimit."""
        if not caller.is_limited:
            return UNLIMITED
        if spends_tokens and caller.permissions.tokens_per_day:
            now = time.time()
            require_tokens_left(caller, self.usage.buffer.tokens_today(caller.name, now), now)
        return self._rate_limiter.admit(caller, self._clock(), only_counts=only_counts)

    async def drop_old_rows(self, clock_time: float, seconds_run: float) -> None:
        """Deletes and compacts all in the store that has an age limit. Raises StoreError."""
        store = self.usage.store
        now = await store.run(partial(retention.advance, now=clock_time, seconds_run=seconds_run))
        await self.keys.tidy(now)
        await self.people.tidy(now)
        for table in (affinities, call_ranks, idempotency, secrets):
            await store.run(partial(table.drop_old, now=now))
        for drop_some in (usage.tidy, responses.drop_old):
            while await store.run(partial(drop_some, now=now)):
                pass

    def follow_reload(self) -> None:
        self.keyring.follow(self._auth)
        self._tasks.spawn(self._name_new_keys())

    async def _name_new_keys(self) -> None:
        with suppress(StoreError):  # The poll tries again.
            await self.keys.refresh()

    async def _tidy(self) -> None:
        seconds = FIRST_TIDY_SECONDS
        while True:
            await asyncio.sleep(seconds)
            self._rate_limiter.forget_idle(self._clock())
            with suppress(StoreError):  # the other tasks report an outage
                await self.drop_old_rows(time.time(), seconds)
            seconds = TIDY_SECONDS
