"""One attempt to bring a pin's files into the cache. It blocks."""

import hashlib
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO

from filelock import Timeout

from hostler_common.backoff import Backoff
from hostler_common.errors import OverLimit, Unavailable
from hostler_common.sizes import MB
from hostler_common.spec.hub import HubFile, Pin
from hostler_node.downloads.cache import Cache, size_of
from hostler_node.downloads.space import make_room

if TYPE_CHECKING:
    from hostler_common.spec.hub_client import Hub

MAX_TRIES = 6  # in a row that bring a file no further
MAX_CORRUPT_COPIES = 3
TRIES_FOR_ROOM = 5
BACKOFF = Backoff(0.25, 8)
MAX_WAIT_SECONDS = 300  # for a rate limit, with the file's lock held. The hub's windows are that long.
OTHER_WRITER_SECONDS = 600  # how long another process may hold a file without adding to it
LOCK_POLL_SECONDS = 0.2


class Transfer:
    """One thread calls `run`. Others may read `done_bytes` and set `stop`."""

    def __init__(self, cache: Cache, pin: Pin, timeout: float) -> None:
        self.stop = threading.Event()
        self.done_bytes = 0
        self.fetched_bytes = 0  # from the network, for the rate
        self._cache = cache
        self._pin = pin
        self._timeout = timeout
        self._whole_bytes = 0

    def run(self, arriving: list[Pin]) -> None:
        """`arriving` has the pins of this process's running transfers. Raises a RequestError."""
        from hostler_common.spec.hub_client import Hub  # httpx2, which a node without downloads does not need

        cache, pin = self._cache, self._pin
        try:
            cache.register(pin)
            cache.write_claim()
            self._await_room(arriving)
            try:
                with Hub(self._timeout) as hub:
                    for file in pin.files:
                        self._bring(hub, file)
                        self.done_bytes = self._whole_bytes = self._whole_bytes + file.size
            finally:
                arriving.remove(pin)
        except OSError as error:
            cause = f"cannot write to {cache.root} ({error.strerror})"
            raise Unavailable(f"{cause}; fix that, or move models.cache_dir") from None

    def _await_room(self, arriving: list[Pin]) -> None:
        """Makes room. It retries briefly, as a removed model stays claimed until its backend stops."""
        for tries in range(TRIES_FOR_ROOM - 1):
            with suppress(Unavailable):
                return make_room(self._cache, self._pin, arriving)
            self._pause(BACKOFF.delay(tries + 1))
        return make_room(self._cache, self._pin, arriving)

    def _bring(self, hub: "Hub", file: HubFile) -> None:
        cache, pin = self._cache, self._pin
        if cache.has(pin, file):
            return
        with self._locked(file):
            target = cache.folder(pin) / file.path
            target.parent.mkdir(parents=True, exist_ok=True)
            if cache.has(pin, file) or self._link_a_copy(file):
                return
            with cache.partial(file).open("a+b") as partial:
                self._complete(hub, file, partial)
                partial.flush()
                os.fsync(partial.fileno())
            os.replace(cache.partial(file), target)

    @contextmanager
    def _locked(self, file: HubFile) -> Iterator[None]:
        """Holds the file's lock. While another process fetches the file, its progress is shown as ours."""
        lock, grew_at = self._cache.lock(file.hash), time.monotonic()
        while True:
            with suppress(Timeout):
                lock.acquire(blocking=False)
                break
            before = self.done_bytes
            self.done_bytes = self._whole_bytes + (size_of(self._cache.partial(file)) or 0)
            if self.done_bytes != before:
                grew_at = time.monotonic()
                self.fetched_bytes += max(self.done_bytes - before, 0)
            elif time.monotonic() - grew_at > OTHER_WRITER_SECONDS:
                raise Unavailable(f"another process that shares {self._cache.root} is stuck on {file.path}")
            self._pause(LOCK_POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()

    def _link_a_copy(self, file: HubFile) -> bool:
        """Hard-links the file from another quant or revision that has it, and returns whether that worked."""
        cache = self._cache
        for other in cache.pins():
            for theirs in other.files:
                if (theirs.hash, theirs.size) == (file.hash, file.size) and cache.has(other, theirs):
                    with suppress(OSError):  # not every file system has hard links
                        os.link(cache.folder(other) / theirs.path, cache.folder(self._pin) / file.path)
                        return True
        return False

    def _complete(self, hub: "Hub", file: HubFile, partial: BinaryIO) -> None:
        for _ in range(MAX_CORRUPT_COPIES):
            if self._fetch_the_rest(hub, file, partial) == file.hash:
                return
            partial.truncate(0)
        cause = f"arrived with the wrong hash ({_new_hasher(file).name}) {MAX_CORRUPT_COPIES} times"
        raise Unavailable(f"{file.path} {cause}; check any proxy or mirror")

    def _fetch_the_rest(self, hub: "Hub", file: HubFile, partial: BinaryIO) -> str:
        """Returns the hash of what `partial` then holds."""
        hasher, size = _new_hasher(file), 0
        partial.seek(0)
        while chunk := partial.read(MB):
            hasher.update(chunk)
            size += len(chunk)
            self._note(size)
        furthest, tries = size, 0
        while size < file.size:
            try:
                with hub.fetch(self._pin, file, size) as (start, chunks):
                    if start != size:
                        hasher, size = _new_hasher(file), partial.truncate(0)
                    for chunk in chunks:
                        size += partial.write(chunk)
                        hasher.update(chunk)
                        self.fetched_bytes += len(chunk)
                        self._note(size)
                        if size > file.size:
                            break  # and the hash will not match
                if size < file.size:
                    raise Unavailable(f"the hub sent less of {file.path} than it lists")
            except (Unavailable, OverLimit) as error:
                partial.flush()
                tries = 0 if size > furthest else tries + 1
                furthest = max(furthest, size)
                asked_wait = error.retry_after if isinstance(error, OverLimit) else 0
                if tries >= MAX_TRIES or asked_wait > MAX_WAIT_SECONDS:
                    raise
                self._pause(asked_wait or BACKOFF.delay(tries + 1))
        return hasher.hexdigest()

    def _note(self, size: int) -> None:
        self.done_bytes = self._whole_bytes + size
        if self.stop.is_set():
            raise Unavailable("the download was stopped")

    def _pause(self, seconds: float) -> None:
        if self.stop.wait(seconds):
            raise Unavailable("the download was stopped")


def _new_hasher(file: HubFile) -> "hashlib._Hash":
    if file.has_sha256:
        return hashlib.sha256()
    return hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
