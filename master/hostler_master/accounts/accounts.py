"""The parts that know keys, limits and usage, and the tasks that keep them current."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from hostler_common.config.settings import Config
from hostler_common.errors import StoreError
from hostler_common.tasks import Tasks
from hostler_master.accounts.caller import Caller
from hostler_master.accounts.key_manager import KeyManager
from hostler_master.accounts.keyring import Keyring
from hostler_master.accounts.rate_limiter import UNLIMITED, Admission, RateLimiter, require_tokens_left
from hostler_master.accounts.usage_recorder import UsageRecorder
from hostler_master.store.store import Store

FIRST_TIDY_SECONDS = 5
TIDY_SECONDS = 3600


class Accounts:
    """Owns its tasks from `start` to `close`. No request for a model waits on the store here."""

    def __init__(self, config: Config, store: Store, clock: Callable[[], float]) -> None:
        self.keyring = Keyring(config.auth)
        self.keys = KeyManager(store, self.keyring)
        self.usage = UsageRecorder(store, config.cluster.store_dir)
        self._rate_limiter = RateLimiter()
        self._clock = clock
        self._tasks = Tasks()

    @property
    def store_error(self) -> str:
        return self.keys.store.error or self.usage.store.error

    async def start(self) -> None:
        """Loads keys and usage, and starts polling the store. Raises StoreError."""
        await self.keys.refresh()
        await self.usage.load()
        for service in (self.keys.run, self.usage.run, self._tidy):
            self._tasks.keep_running(service)

    async def close(self) -> None:
        await self._tasks.close()
        await self.usage.close()
        await self.keys.close()

    def admit(self, caller: Caller, *, spends_tokens: bool) -> Admission:
        """Counts a request against its key's limits. Raises OverLimit."""
        if not caller.is_limited:
            return UNLIMITED
        if spends_tokens and caller.permissions.tokens_per_day:
            now = time.time()
            require_tokens_left(caller, self.usage.buffer.tokens_today(caller.name, now), now)
        return self._rate_limiter.admit(caller, self._clock())

    async def _tidy(self) -> None:
        await asyncio.sleep(FIRST_TIDY_SECONDS)
        while True:
            self._rate_limiter.forget_idle(self._clock())
            with suppress(StoreError):  # the other tasks report an outage
                await self.keys.tidy()
                await self.usage.tidy()
            await asyncio.sleep(TIDY_SECONDS)
