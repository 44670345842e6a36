"""Finds room for a download, by removing earlier downloads that no node uses. It blocks."""

import logging
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from hostler_common.errors import Unavailable
from hostler_common.sizes import GB, format_size
from hostler_common.spec.hub import Pin
from hostler_node.downloads.cache import Cache, key_of, size_of

log = logging.getLogger("hostler.node")

MAX_MARGIN_BYTES = GB  # left free for the store and the logs, which may be on the same disk
MARGIN_SHARE = 0.01
LOCK_SECONDS = 60


def make_room(cache: Cache, pin: Pin, arriving: list[Pin]) -> None:
    """Adds `pin` to `arriving`, this process's downloads, if all of them then fit.

    Nothing is removed unless that would be enough. Raises Unavailable or OSError.
    """
    try:
        with cache.lock("space").acquire(LOCK_SECONDS):
            _make_room(cache, [pin, *arriving])
            arriving.append(pin)
    except Timeout:
        raise Unavailable(f"another process has held the lock on {cache.root} for {LOCK_SECONDS} s") from None


def _make_room(cache: Cache, wanted: list[Pin]) -> None:
    registered, claimed = cache.pins(), cache.claimed_keys() | set(map(key_of, wanted))
    needed = _missing_bytes(cache, wanted, registered)
    if not needed or needed <= (free := _free_bytes(cache)):
        return
    # Folders share a file by hard links, so one that is used anywhere frees nothing.
    used = [pin for pin in registered if key_of(pin) in claimed]
    used_hashes = {file.hash for pin in (*used, *wanted) for file in pin.files}
    unused = [pin for pin in registered if key_of(pin) not in claimed]
    spare = sum(_bytes_on_disk(cache, unused, used_hashes).values())
    if needed > free + spare:
        sizes = f"{format_size(needed)} more, and has {format_size(max(free, 0) + spare)} to spare"
        raise Unavailable(
            f"the disk of {cache.root} needs {sizes}; free some space there, or move models.cache_dir"
        )
    for pin in unused:
        if needed > _free_bytes(cache) and _bytes_on_disk(cache, [pin], used_hashes):
            _remove(cache, pin, used_hashes)


def _free_bytes(cache: Cache) -> int:
    disk = shutil.disk_usage(cache.root)
    return disk.free - min(MAX_MARGIN_BYTES, int(disk.total * MARGIN_SHARE))


def _missing_bytes(cache: Cache, wanted: list[Pin], registered: list[Pin]) -> int:
    present = _bytes_on_disk(cache, [*registered, *wanted], ())
    sizes = {file.hash: file.size for pin in wanted for file in pin.files}
    return sum(max(size - present.get(hash, 0), 0) for hash, size in sizes.items())


def _bytes_on_disk(cache: Cache, pins: list[Pin], except_hashes: Collection[str]) -> dict[str, int]:
    """Returns the size on disk of each whole or partial file, by hash."""
    sizes: dict[str, int] = {}
    for pin in pins:
        for file in pin.files:
            size = file.size if cache.has(pin, file) else size_of(cache.partial(file))
            if size and file.hash not in except_hashes:
                sizes[file.hash] = max(size, sizes.get(file.hash, 0))
    return sizes


def _remove(cache: Cache, pin: Pin, used_hashes: Collection[str]) -> None:
    """Deletes only the files that the pin names, so whatever someone has put beside them stays."""
    log.info("removing %s from %s, as no node uses it and its space is needed", pin.repository, cache.root)
    folder = cache.folder(pin)
    for file in pin.files:
        (folder / file.path).unlink(missing_ok=True)
        if file.hash not in used_hashes:
            cache.partial(file).unlink(missing_ok=True)
        _remove_empty_folders((folder / file.path).parent, cache.root)
    cache.pin_file(key_of(pin)).unlink(missing_ok=True)


def _remove_empty_folders(folder: Path, root: Path) -> None:
    with suppress(OSError):
        while folder != root:
            folder.rmdir()
            folder = folder.parent
