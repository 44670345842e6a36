"""Tells weight files apart without reading them whole."""

import hashlib
import json
import logging
import stat
from pathlib import Path

from hostler_common.config.private_files import write_private_json

log = logging.getLogger("hostler.node")

# Public IDs rest on fingerprints, so another method needs another version and a migration.
METHOD = "v1"
HEADER_BYTES = 1024 * 1024
BLOCKS = 64
BLOCK_BYTES = 16 * 1024


def fingerprint(path: Path) -> str:
    """Hashes the size, the header and evenly spread blocks: 2 MiB, however large the file."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        digest.update(file.read(HEADER_BYTES))
        span = size - HEADER_BYTES - BLOCK_BYTES
        if span <= BLOCKS * BLOCK_BYTES:
            digest.update(file.read())
        else:
            for block in range(BLOCKS):
                file.seek(HEADER_BYTES + span * block // (BLOCKS - 1))
                digest.update(file.read(BLOCK_BYTES))
    return f"{METHOD}:{digest.hexdigest()}"


class Fingerprints:
    """Remembers fingerprints across restarts, until a file's size or times change."""

    def __init__(self, cache_file: Path) -> None:
        self._cache_file = cache_file
        try:
            self._saved: dict[str, str] = dict(json.loads(cache_file.read_bytes()))
        except (OSError, ValueError, TypeError):
            self._saved = {}
        self._used: dict[str, str] = {}

    def of(self, path: Path) -> tuple[str, int]:
        """Returns a file's fingerprint and its size. Raises OSError."""
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise OSError(0, "Not a regular file", str(path))
        key = f"{METHOD} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {path}"
        self._used[key] = self._used.get(key) or self._saved.get(key) or fingerprint(path)
        return self._used[key], status.st_size

    def save(self) -> None:
        """Saves the fingerprints that were used since the last save, and forgets the others."""
        used, self._used = self._used, {}
        if used != self._saved:
            self._saved = used
            try:
                write_private_json(self._cache_file, used)
            except OSError as error:
                log.warning("cannot cache fingerprints in %s: %s", self._cache_file, error.strerror)
