"""Holds each owner's secrets and tokens, and encrypts what a browser or a client carries between masters."""

import time
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple, TypeVar

import msgspec
import sqlalchemy as sql
from cryptography.fernet import InvalidToken, MultiFernet

from hostler_common.errors import KeyRevoked, StoreError
from hostler_common.tasks import KeyedSemaphore
from hostler_master.store import secrets
from hostler_master.store.client import StoreClient
from hostler_master.store.store import Store

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)

SHARED_POLL_SECONDS = 1
MAX_CACHED_OWNERS = 2000


class _Reading(NamedTuple):
    revision: int
    values: Mapping[str, str]


class Vault:
    """Owns a cache of what tool calls need, so that they wait on no store. Methods raise StoreError."""

    def __init__(self, store: Store, store_error: Callable[[], str], removed: Container[str]) -> None:
        self.store = StoreClient(store, "secrets that were in use keep working, and changes to them wait")
        self._store_error = store_error
        self._removed = removed
        self._data_keys = store.data_keys
        self._cipher: MultiFernet | None = None
        self._turns = KeyedSemaphore(1)  # so that no owner can take all the threads
        self._readings: dict[str, _Reading] = {}  # The one that was used last is last.
        self._changed_at: dict[str, int] = {}  # It has the revision of each owner's last known change.
        self._revision = 0

    async def run(self) -> None:
        await self.store.poll(self._note_changes, SHARED_POLL_SECONDS)

    async def values_of(self, owner: str) -> Mapping[str, str]:
        """Returns an owner's secrets and tokens. In an outage, they are the last that were read."""
        reading = self._readings.get(owner)
        if reading is None or reading.revision < self._changed_at.get(owner, 0):
            try:
                return await self.read_again(owner)
            except StoreError:
                if reading is None:
                    raise
        return self._keep(owner, reading)

    async def read_again(self, owner: str) -> Mapping[str, str]:
        reading = await self._run(owner, lambda db, cipher: secrets.read_for_calls(db, cipher, owner))
        return self._keep(owner, _Reading(*reading))

    async def read(self, owner: str, name: str) -> str | None:
        """Reads from the store itself."""
        return await self._run(owner, lambda db, cipher: secrets.read(db, cipher, owner, name, time.time()))

    async def write(self, owner: str, name: str, value: str | None) -> None:
        self._changed_at[owner] = await self._run(
            owner, lambda db, cipher: secrets.write(db, cipher, owner, name, value, time.time())
        )

    async def swap(
        self, owner: str, name: str, expected: str | None, value: str | None, seconds: float | None = None
    ) -> bool:
        """Stores `value` if `expected` is stored, and returns whether it was."""

        def swap(connection: sql.Connection, cipher: MultiFernet) -> int | None:
            secrets.begin_change(connection)
            if secrets.read(connection, cipher, owner, name, now := time.time()) != expected:
                return None
            return secrets.write(connection, cipher, owner, name, value, now, seconds)

        if (revision := await self._run(owner, swap)) and name.startswith(secrets.USED_BY_CALLS):
            self._changed_at[owner] = revision
        return revision is not None

    async def encrypt(self, value: msgspec.Struct) -> str:
        """Returns text that any master can decrypt, and nobody else can read or forge."""
        plain = msgspec.json.encode([type(value).__name__, value])
        return (await self._known_cipher()).encrypt(plain).decode().rstrip("=")

    async def decrypt(self, text: str, kind: type[S], max_age: int | None = None) -> S | None:
        """Returns None for text that is forged, too old, or of another kind."""
        cipher = await self._known_cipher()
        try:
            plain = cipher.decrypt(text + "=" * (-len(text) % 4), max_age)
            name, value = msgspec.json.decode(plain, type=tuple[str, msgspec.Raw])
            return msgspec.json.decode(value, type=kind) if name == kind.__name__ else None
        except (InvalidToken, ValueError):
            return None

    def close(self) -> None:
        self.store.close()

    def _keep(self, owner: str, reading: _Reading) -> Mapping[str, str]:
        self._readings.pop(owner, None)
        self._readings[owner] = reading
        if len(self._readings) > MAX_CACHED_OWNERS:
            del self._readings[next(iter(self._readings))]
        return reading.values

    async def _known_cipher(self) -> MultiFernet:
        if self._cipher is None:
            self._cipher = await self.store.run(self._data_keys.ensure_cipher)
        return self._cipher

    async def _run(self, owner: str, work: Callable[[sql.Connection, MultiFernet], T]) -> T:
        async with self._turns.of(owner):
            if error := self._store_error():
                raise StoreError(error)
            if owner in self._removed:
                raise KeyRevoked("this person or key has been removed")
            return await self.store.run(lambda db: work(db, self._data_keys.ensure_cipher(db)))

    async def _note_changes(self) -> None:
        for owner in [each for each in self._readings if each in self._removed]:
            del self._readings[owner]
        if not self._readings:
            return
        seen = self._revision
        self._revision, changed = await self.store.run(lambda db: secrets.changed_since(db, seen))
        if self._revision < seen:  # The store was emptied or restored.
            self._readings.clear()
            self._changed_at.clear()
        for owner, revision in changed.items():
            self._changed_at[owner] = max(revision, self._changed_at.get(owner, 0))
