"""Keeps the HTTPS certificate from the master's private CA valid."""

import asyncio
import logging
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from hostler_common.config.private_ca import new_context, open_authority
from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError

log = logging.getLogger("hostler.master")

RENEW_AFTER = timedelta(days=30)
CHECK_SECONDS = 60  # by the calendar and not by one long sleep, as a host may be suspended or its clock set


class OwnCertificate:
    """Owns `context`, which each new connection uses. Creating one blocks, and raises ConfigError."""

    def __init__(self, config: Config, clock: Callable[[], datetime] = lambda: datetime.now(UTC)) -> None:
        self._config = config
        self._clock = clock
        self._authority = open_authority(config)
        self._issued_at = clock()
        self.context = new_context(config, self._authority, self._issued_at)

    async def keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            await self.renew_if_due()

    async def renew_if_due(self) -> None:
        now = self._clock()
        if self._issued_at <= now < self._issued_at + RENEW_AFTER:
            return
        try:
            self.context = await asyncio.to_thread(new_context, self._config, self._authority, now)
        except ConfigError as error:
            log.error("cannot renew the certificate, and will try again: %s", error)
        else:
            self._issued_at = now
