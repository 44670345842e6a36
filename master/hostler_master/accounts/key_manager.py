"""Keeps the keyring in step with the store, and makes every change to a named key."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from hostler_common.config.credentials import new_key
from hostler_common.errors import StoreError
from hostler_master.accounts import key_changes
from hostler_master.accounts.keyring import Keyring, digest_of
from hostler_master.store import key_names, keys
from hostler_master.store.client import StoreClient, saving
from hostler_master.store.keys import Permissions, StoredKey
from hostler_master.store.store import Store
from hostler_master.store.usage import DAY

SHARED_POLL_SECONDS = 1
ENDED_DAYS = 90  # for this long, a key that has ended is listed, and is told why it fails


class KeyManager:
    """A change is in the store before it is in the keyring. While the store is down, the keyring stays."""

    def __init__(self, store: Store, keyring: Keyring) -> None:
        self.store = StoreClient(store, "known keys keep working, and changes to keys wait")
        self._keyring = keyring
        self._revision = 0

    async def run(self) -> None:
        await self.store.poll(self.refresh, SHARED_POLL_SECONDS)

    async def refresh(self) -> None:
        """Reads the keys that have changed in the store. Raises StoreError."""
        seen = self._revision
        revision, changed = await self.store.run(partial(keys.read_since, seen=seen))
        if revision < seen:  # it was emptied or restored, which must neither lose a key nor revive one
            await self.store.run(partial(keys.restore, keys=list(self._keyring.named.values()), seen=seen))
        elif revision > self._revision:  # or else a later reading has overtaken this one
            self._revision = revision
            self._keyring.has_issued_keys = True
            self._keyring.update(changed, time.time())
        if self._keyring.has_provisional_names:
            named = await self.store.run(partial(key_names.claim, keys=self._keyring.yaml_keys))
            self._keyring.take_names(*named)

    async def add(
        self, name: str, permissions: Permissions, lifetime: float | None, person: str = ""
    ) -> tuple[StoredKey, str]:
        """Returns the secret too, which nothing keeps."""
        secret, now = new_key("key"), time.time()
        expires_at = now + lifetime if lifetime else None
        new = StoredKey(digest_of(secret.encode()), name, permissions, now, expires_at, person=person)
        return await self._change(name, lambda earlier: key_changes.add(earlier, new)), secret

    async def edit(self, name: str, change: Callable[[StoredKey], StoredKey]) -> StoredKey:
        return await self._change(name, partial(key_changes.edit, name=name, now=time.time(), change=change))

    async def rotate(self, name: str, overlap: float, lifetime: float | None) -> tuple[StoredKey, str]:
        secret = new_key("key")
        digest = digest_of(secret.encode())
        edit = partial(
            key_changes.rotate, name=name, digest=digest, now=time.time(), overlap=overlap, lifetime=lifetime
        )
        return await self._change(name, edit), secret

    async def revoke(self, name: str) -> StoredKey:
        return await self._change(name, partial(key_changes.revoke, name=name, now=time.time()))

    async def tidy(self, now: float) -> None:
        """Deletes the keys that ended more than ENDED_DAYS before `now`. Raises StoreError."""
        before = now - ENDED_DAYS * DAY
        await self.store.run(partial(keys.drop_ended, before=before))
        self._keyring.drop_ended(before)

    async def close(self) -> None:
        if not (self.store.is_shared or self.store.error):
            with suppress(StoreError):
                await self.refresh()  # a store that was lost since the last poll gets its keys back
        self.store.close()

    async def _change(self, name: str, edit: Callable[[list[StoredKey]], list[StoredKey]]) -> StoredKey:
        with saving():
            await self.refresh()
            changed = await self.store.run(partial(keys.change, name=name, edit=edit))
        try:
            await self.refresh()
        except StoreError:
            self._keyring.update(changed, time.time())  # it is saved, so it must hold here too
        return changed[-1]
