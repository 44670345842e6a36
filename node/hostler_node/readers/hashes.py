"""Knows the sha256 of each of the models' files, and works out the missing ones in the background."""

import asyncio
import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from hostler_common.config.private_files import state_dir, write_private_json
from hostler_common.config.settings import Config
from hostler_common.sizes import MB, format_size
from hostler_common.tasks import in_daemon_thread

log = logging.getLogger("hostler.node")

SMALL_FILE_BYTES = 4 * MB  # A scan hashes such a file itself, as a fingerprint reads half as much anyway.
CHUNK_BYTES = 4 * MB
RETRY_SECONDS = 60  # after a file could not be read


class _Stamp(NamedTuple):
    size: int
    modified: int
    changed: int  # Unlike `modified`, no program can set this back.


class _Record(NamedTuple):
    stamp: _Stamp
    sha256: str
    is_from_hub: bool = False


class FileHash(NamedTuple):
    sha256: str | None  # It is None until the file has been read.
    edits: int  # It rises when the file's bytes have changed and its fingerprint has not.


class FileHashes:
    """Owns the saved hashes. Scans call `of` and then `save` from their threads, and one task calls `run`."""

    def __init__(self, config: Config) -> None:
        self._file = state_dir(config) / "hashes.json"
        self._settle_seconds = config.timings.file_settle
        try:
            self._records = msgspec.json.decode(self._file.read_bytes(), type=dict[str, _Record])
        except (OSError, ValueError):
            self._records = {}
        self._saved = dict(self._records)
        self._seen: dict[str, _Stamp] = {}  # by the scan that is under way
        self._wanted: dict[str, _Stamp] = {}  # by the last whole scan
        self._history: dict[str, tuple[str, _Stamp, FileHash]] = {}  # with the last hash that was known
        self._retry_at: dict[str, float] = {}

    def of(self, path: Path, fingerprint: str, from_hub: str = "") -> FileHash:
        """`from_hub` is the sha256 that the file was checked against when it arrived. Raises OSError."""
        name = os.path.realpath(path)
        stamp = self._seen[name] = _stamp_of(name)
        record = self._records.get(name)
        # A new link to a download changes its last time only, and must not cost a reading of the whole.
        is_as_checked = record.is_from_hub and record.stamp[:2] == stamp[:2] if record else None
        if from_hub and (_is_as_it_arrived(name, stamp) if is_as_checked is None else is_as_checked):
            record = self._records[name] = _Record(stamp, from_hub, is_from_hub=True)
        elif (record is None or record.stamp != stamp) and stamp.size <= SMALL_FILE_BYTES:
            record = self._records[name] = _Record(stamp, hashlib.sha256(path.read_bytes()).hexdigest())
        sha256 = record.sha256 if record and record.stamp == stamp else None
        return FileHash(sha256, self._count_edits(name, fingerprint, stamp, sha256))

    def save(self, *, may_forget: bool) -> None:
        """Ends a scan. `may_forget` drops the hashes of the files that it did not ask about."""
        seen, self._seen = self._seen, {}
        self._wanted = {name: stamp for name, stamp in seen.items() if not self._is_known(name, stamp)}
        self._history = {name: each for name, each in self._history.items() if name in seen}
        for name in self._records.copy().keys() - seen.keys() if may_forget else ():
            del self._records[name]
        if (records := self._records.copy()) != self._saved:
            self._saved = records
            try:
                write_private_json(self._file, msgspec.to_builtins(records))
            except OSError as error:
                log.warning("cannot remember the files' hashes in %s: %s", self._file, error.strerror)

    async def run(self, scanned: asyncio.Event, on_hashed: Callable[[], None]) -> None:
        """Hashes one file at a time, the smallest first, so that the disk can still serve loads."""
        stop = threading.Event()
        try:
            while True:
                await scanned.wait()
                scanned.clear()
                while due := self._next_due():
                    if await in_daemon_thread(lambda: self._hash(*due, stop)):
                        on_hashed()
        finally:
            stop.set()

    def _is_known(self, name: str, stamp: _Stamp) -> bool:
        return (record := self._records.get(name)) is not None and record.stamp == stamp

    def _count_edits(self, name: str, fingerprint: str, stamp: _Stamp, sha256: str | None) -> int:
        old_fingerprint, old_stamp, old = self._history.get(name, ("", stamp, FileHash(None, 0)))
        if old_fingerprint != fingerprint:
            old = FileHash(None, 0)
        elif sha256 not in (None, old.sha256) if old.sha256 else stamp != old_stamp:
            old = old._replace(edits=old.edits + 1)
        self._history[name] = fingerprint, stamp, FileHash(sha256 or old.sha256, old.edits)
        return old.edits

    def _next_due(self) -> tuple[str, _Stamp] | None:
        """A file that has just changed is left for a later scan, as it may still be being copied."""
        due = [
            (name, stamp)
            for name, stamp in self._wanted.items()
            if not 0 <= time.time() - stamp.changed / 1e9 < self._settle_seconds
            and self._retry_at.get(name, 0) <= time.monotonic()
            and not self._is_known(name, stamp)
        ]
        return min(due, key=lambda each: each[1].size, default=None)

    def _hash(self, name: str, stamp: _Stamp, stop: threading.Event) -> bool:
        """Returns whether the file was read to its end, unchanged. It blocks."""
        began, hasher, chunk = time.monotonic(), hashlib.sha256(), memoryview(bytearray(CHUNK_BYTES))
        try:
            with Path(name).open("rb", buffering=0) as file:
                while size := file.readinto(chunk):
                    if stop.is_set() or self._wanted.get(name) != stamp:
                        return False
                    hasher.update(chunk[:size])
            is_unchanged = _stamp_of(name) == stamp
        except OSError as error:
            log.warning("cannot hash %s (%s), so it cannot join other replicas", name, error.strerror)
            self._retry_at[name] = time.monotonic() + RETRY_SECONDS
            return False
        if not is_unchanged:
            self._wanted = {other: each for other, each in self._wanted.items() if other != name}
            return False
        self._records[name] = _Record(stamp, hasher.hexdigest())
        self._retry_at.pop(name, None)
        log.info("hashed %s (%s) in %.1f s", name, format_size(stamp.size), time.monotonic() - began)
        return True


def _is_as_it_arrived(name: str, stamp: _Stamp) -> bool:
    """A download is moved into its folder after its last write, so any later write is someone's edit."""
    return stamp.modified <= Path(name).parent.stat().st_mtime_ns


def _stamp_of(name: str) -> _Stamp:
    status = Path(name).stat()
    return _Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
