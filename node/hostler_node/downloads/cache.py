"""The folder of downloaded weights. Blocking.

    ORG--REPO/KEY/PATH        a model's files. Each gets its name only once its hash is right
    .hostler/pins/KEY.json    which files those are. Its time is when a node last used them
    .hostler/partial/HASH     a file that is arriving
    .hostler/locks/HASH       held by the process that writes it
    .hostler/claims/NODE      the keys that a node uses

KEY is a digest of the files' names and hashes, so a commit that changes none of them costs nothing.
"""

import logging
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec
from filelock import BaseFileLock, FileLock

from hostler_common.config.private_files import write_private
from hostler_common.config.settings import Config
from hostler_common.spec.hub import HubFile, Pin
from hostler_node.system.digest import digest

log = logging.getLogger("hostler.node")

RENEW_CLAIM_SECONDS = 60
CLAIM_SECONDS = 3600  # so that a node which is restarting keeps its files

_KEY = re.compile(r"(?<=[/\\])[0-9a-f]{32}\b")


@lru_cache(4096)
def key_of(pin: Pin) -> str:
    return digest([pin.repository, [(file.path, file.hash) for file in pin.files]])


def keys_in(texts: Iterable[str]) -> set[str]:
    """Returns the cache keys in any paths that lead into a cache."""
    return set(_KEY.findall("\0".join(texts)))


def size_of(file: Path) -> int | None:
    try:
        return file.stat().st_size
    except OSError:
        return None


class Cache:
    """Knows where things lie, and writes this node's claim. Any number of processes may share the folder."""

    def __init__(self, config: Config) -> None:
        self.root = config.cache_dir
        self._own = self.root / ".hostler"
        self._claim_file = self._own / "claims" / digest(config.cluster.node_id)
        self._claimed: set[str] = set()
        self._claimed_at = 0.0
        self._has_warned = False

    def folder(self, pin: Pin) -> Path:
        return self.root / pin.repository.replace("/", "--") / key_of(pin)

    def partial(self, file: HubFile) -> Path:
        return self._own / "partial" / file.hash

    def pin_file(self, key: str) -> Path:
        return self._own / "pins" / f"{key}.json"

    def lock(self, name: str) -> BaseFileLock:
        return FileLock(self._own / "locks" / name)

    def has(self, pin: Pin, file: HubFile) -> bool:
        return size_of(self.folder(pin) / file.path) == file.size

    def is_whole(self, pin: Pin) -> bool:
        return all(self.has(pin, file) for file in pin.files)

    def register(self, pin: Pin) -> None:
        """Records a pin before its files are written, so that each has an owner. Raises OSError."""
        for name in ("partial", "locks"):
            (self._own / name).mkdir(parents=True, exist_ok=True)
        _write_for_all(self.pin_file(key_of(pin)), msgspec.json.encode(pin))

    def pins(self) -> list[Pin]:
        """Returns every registered pin, the least recently used first."""
        found = []
        for file in (self._own / "pins").glob("*.json"):
            with suppress(OSError, ValueError):
                found.append((file.stat().st_mtime, msgspec.json.decode(file.read_bytes(), type=Pin)))
        return [pin for _, pin in sorted(found, key=lambda each: each[0])]

    def claim(self, keys: set[str]) -> None:
        """Tells other nodes which files are in use.

        Call it often. It writes only after a change, or when the claim is due for renewal.
        """
        is_due = bool(keys) and time.monotonic() - self._claimed_at > RENEW_CLAIM_SECONDS
        if keys == self._claimed and not is_due:
            return
        self._claimed, self._claimed_at = keys, time.monotonic()
        self.write_claim()
        for key in keys:
            with suppress(OSError):
                os.utime(self.pin_file(key))

    def write_claim(self) -> None:
        try:
            if self._own.is_dir():  # nothing is made in a cache that has never been used
                _write_for_all(self._claim_file, "\n".join(sorted(self._claimed)).encode())
        except OSError as error:
            if not self._has_warned:
                log.warning(
                    "cannot tell other nodes which files in %s are in use: %s", self.root, error.strerror
                )
            self._has_warned = True

    def claimed_keys(self) -> set[str]:
        """Returns the keys that any node uses.

        Raises OSError, as a claim that cannot be read may name anything.
        """
        keys = set(self._claimed)
        for file in (self._own / "claims").glob("[0-9a-f]*"):
            with suppress(FileNotFoundError):
                if time.time() - file.stat().st_mtime > CLAIM_SECONDS:
                    file.unlink()
                elif file != self._claim_file:
                    keys.update(file.read_text("ascii", "replace").split())
        return keys


def _write_for_all(file: Path, data: bytes) -> None:
    """Nodes that share the folder may run as different users."""
    file.parent.mkdir(parents=True, exist_ok=True)
    write_private(file, data)
    file.chmod(0o644)
