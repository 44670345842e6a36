"""Chooses a node by rendezvous hashing, so that all masters agree without the store. No I/O."""

import hashlib
from collections.abc import Iterable


def hash_of(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="replace"), digest_size=16).digest()


def choose_node(hashed_key: bytes, node_ids: Iterable[str]) -> str:
    """Returns "" if there is no node to choose."""
    return max(
        node_ids, key=lambda node_id: hashlib.blake2b(hashed_key + node_id.encode()).digest(), default=""
    )
