"""The key that encrypts stored secrets. It has a file of its own, outside the database. It blocks."""

import base64
import os
import secrets
from functools import lru_cache

from cryptography.fernet import Fernet
from filelock import FileLock

from hostler_common.config.credentials import derive_key
from hostler_common.config.private_files import write_private
from hostler_common.config.settings import Config


def read_store_key(config: Config) -> str | None:
    """Returns the store's key, or None if this host has never stored a secret. Raises OSError."""
    file = next((file for file in config.store_key_files if file.exists()), None)
    return file.read_text("utf-8-sig", "replace").strip() if file else None


def ensure_store_key(config: Config) -> str:
    """Returns the store's key, and makes one if there is none. Raises OSError."""
    if not (key := read_store_key(config)):
        config.cluster.store_dir.mkdir(parents=True, exist_ok=True)
        # A master and the node in its process may both be first.
        with FileLock(config.cluster.store_dir / ".key.lock"):
            if not (key := read_store_key(config)):
                beside_config, in_store = config.store_key_files
                file = beside_config if os.access(beside_config.parent, os.W_OK) else in_store
                write_private(file, f"{(key := secrets.token_hex(32))}\n".encode())
    return key


@lru_cache(16)
def cipher_for(secret: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(derive_key(secret, "store")[:32]))
