"""Envelope encryption for what the store holds that may be secret. Blocking.

Rows are encrypted under a data key. The database has that key only wrapped: under each master's
`store.key`, and under each cluster token. So a further master needs nothing but the token, and
replacing the token loses nothing.
"""

from collections.abc import Iterator
from contextlib import suppress
from uuid import uuid4

import sqlalchemy as sql
from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from hostler_common.config.settings import Config
from hostler_common.config.store_key import cipher_for, ensure_store_key, read_store_key
from hostler_master.store.revisions import next_revision_for_nodes

_KEY_FILE, _TOKEN = "store.key", "cluster.token"
_table = sql.table("hostler_data_keys", sql.column("key_id"), sql.column("wrapped_by"), sql.column("wrapped"))


class DataKeys:
    """Owns the data keys that this master has unwrapped. Its methods raise OSError too."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._keys: dict[str, bytes] = {}  # by ID; several only if a master once could unwrap none
        self._tokens: list[str] | None = None  # that the keys were last wrapped for

    @property
    def has_new_tokens(self) -> bool:
        return self._tokens != self._config.cluster.token

    def cipher(self, connection: sql.Connection, *, to_write: bool) -> MultiFernet | None:
        """Returns the cipher, or None if there is no key to read with.

        It also stores any wrapped key that the database lacks.

        A caller that is to write has locked the database, so that only one makes the first key.
        """
        tokens, own_key = self._config.cluster.token, read_store_key(self._config)
        rows = list(connection.execute(sql.select(_table)))
        secrets = [*tokens, *filter(None, [own_key])]
        opened = {row.wrapped: found for row in rows if (found := self._unwrap(row, secrets))}
        if to_write and not self._keys:
            key = Fernet.generate_key()
            self._keys[uuid4().hex] = key
        wanted = [(_TOKEN, token) for token in tokens]
        wanted += [(_KEY_FILE, own_key or ensure_store_key(self._config))] if self._keys else []
        present = {(row.key_id, opened.get(row.wrapped)) for row in rows}
        for values in self._new_wrappings(wanted, present):
            connection.execute(_table.insert().values(values))
        # A token that has been replaced, perhaps after a leak, must open nothing.
        for row in rows if self.has_new_tokens else ():
            if row.wrapped_by == _TOKEN and row.key_id in self._keys and row.wrapped not in opened:
                connection.execute(_table.delete().where(_table.c.wrapped == row.wrapped))
        self._tokens = tokens
        return MultiFernet([Fernet(key) for _, key in sorted(self._keys.items())]) if self._keys else None

    def ensure_cipher(self, connection: sql.Connection) -> MultiFernet:
        """Returns the cipher, and makes the first key if there is none."""
        if (cipher := self.cipher(connection, to_write=False)) is None:
            # Declarations make the first key under this lock too.
            next_revision_for_nodes(connection, "declarations")
            cipher = self.cipher(connection, to_write=True)
        assert cipher is not None
        return cipher

    def _unwrap(self, row: sql.Row[tuple[str, str, str]], secrets: list[str]) -> str | None:
        """Returns the secret that opened it."""
        for secret in secrets:
            with suppress(InvalidToken):
                self._keys[row.key_id] = cipher_for(secret).decrypt(row.wrapped)
                return secret
        return None

    def _new_wrappings(
        self, wanted: list[tuple[str, str]], present: set[tuple[str, str | None]]
    ) -> Iterator[dict[str, str]]:
        for key_id, key in self._keys.copy().items():
            for kind, secret in wanted:
                if (key_id, secret) not in present:
                    wrapped = cipher_for(secret).encrypt(key).decode()
                    yield {"key_id": key_id, "wrapped_by": kind, "wrapped": wrapped}
