"""Holds the sign-on provider, and asks it again about each person every `auth.oidc.recheck`."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from hostler_common.config.settings import Auth
from hostler_common.errors import NotFound, ProviderUnavailable, SignInNeeded, StoreError, Unavailable
from hostler_common.logs import audit
from hostler_common.tasks import Tasks, import_in_thread
from hostler_master.accounts.accounts import Accounts
from hostler_master.accounts.people import REFRESH_TOKEN
from hostler_master.accounts.person_changes import Identity
from hostler_master.oauth.tls import tls_context
from hostler_master.store import people
from hostler_master.store.people import Person

if TYPE_CHECKING:
    from hostler_master.oauth.provider import Provider

log = logging.getLogger("hostler.master")

POLL_SECONDS = 5
MAX_AT_ONCE = 16
CHECK_SECONDS = 50
CLAIM_SECONDS = 60  # It is longer than a check, as a refresh token may work only once.
STOP_SECONDS = 5


class SignOn:
    """Owns the checks that are running. Each person is checked by whichever master claims them first."""

    def __init__(self, auth: Auth, accounts: Accounts) -> None:
        self._auth = auth
        self._accounts = accounts
        self._provider: Provider | None = None
        self._checks = Tasks()
        self._error = ""

    async def provider(self) -> "Provider":
        """Raises NotFound while sign-on is off."""
        if (settings := self._auth.oidc) is None:
            raise NotFound("sign-on is off; set auth.oidc in the master's YAML")
        if self._provider is None or self._provider.settings is not settings:
            await import_in_thread("hostler_master.oauth.provider")
            from hostler_master.oauth.provider import Provider

            self._provider = Provider(settings, await tls_context())
        return self._provider

    async def run(self) -> None:
        while True:
            await asyncio.sleep(
                min(POLL_SECONDS, self._auth.oidc.recheck / 4) if self._auth.oidc else POLL_SECONDS
            )
            while await asyncio.shield(self._checks.spawn(self._check_some())):
                pass

    async def close(self) -> None:
        """Lets running checks end, as a new refresh token that is not saved would sign its person out."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._checks.join(), STOP_SECONDS)
        await self._checks.close()

    async def _check_some(self) -> bool:
        """Returns whether more may be due."""
        if self._auth.oidc is None or self._accounts.store_error:
            return False
        provider, now = await self.provider(), time.time()
        claim = partial(
            people.claim_checks,
            now=now,
            latest=now + provider.settings.recheck + 2 * CLAIM_SECONDS,
            claimed_until=now + CLAIM_SECONDS,
            limit=MAX_AT_ONCE,
        )
        try:
            due = await self._accounts.people.store.run(claim)
        except StoreError:  # Other tasks report an outage.
            return False
        await asyncio.gather(*(self._check(provider, person) for person in due))
        return len(due) == MAX_AT_ONCE

    async def _check(self, provider: "Provider", person: Person) -> None:
        manager, interval = self._accounts.people, provider.settings.recheck
        with suppress(StoreError, Unavailable):  # The claim runs out, and the check is made again.
            try:
                async with asyncio.timeout(CHECK_SECONDS):
                    identity = await self._ask(provider, person)
            except (ProviderUnavailable, TimeoutError) as error:
                self._note_error(str(error) or "the provider did not answer in time")
                again = time.time() + min(interval, CLAIM_SECONDS)
                await manager.store.run(partial(people.schedule_check, person_id=person.id, when=again))
                return
            self._note_error("")
            await manager.note_check(person, identity, time.time() + interval)
            if identity is None:
                audit("provider", "person_refused", person=person.name)
            elif identity.groups != person.groups:
                audit("provider", "person_groups_changed", person=person.name)

    async def _ask(self, provider: "Provider", person: Person) -> Identity | None:
        """Returns None if the provider does not vouch for the person."""
        token = await self._accounts.vault.read(person.owner, REFRESH_TOKEN)
        if token is None or person.issuer != provider.settings.issuer:
            return None
        try:
            tokens = await provider.refresh(token)
            if tokens.refresh_token and tokens.refresh_token != token:
                await self._save(person, token, tokens.refresh_token)
            identity = await provider.identify(tokens)
        except SignInNeeded:
            return None
        return identity if identity.person_id == person.id else None

    async def _save(self, person: Person, old: str, new: str) -> None:
        """Keeps trying, as the old token no longer works. A sign-in since then has stored a better one."""
        while True:
            with suppress(StoreError):
                await self._accounts.vault.swap(person.owner, REFRESH_TOKEN, old, new)
                return
            await asyncio.sleep(1)

    def _note_error(self, error: str) -> None:
        if error and error != self._error:
            log.error("%s; people keep the access that they have until it can be asked again", error)
        self._error = error
