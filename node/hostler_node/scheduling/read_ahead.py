"""Reads a waiting model's weights into the page cache, while the model before it finishes."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from hostler_common.sizes import MB
from hostler_common.tasks import in_daemon_thread
from hostler_node.devices.host_memory import spare_ram
from hostler_node.engines.base import Backend
from hostler_node.engines.registry import ENGINES
from hostler_node.models.model import EngineModel

BLOCK_BYTES = 4 * MB
CHECK_SECONDS = 0.1


class ReadAhead:
    """Reads for one model at a time, as two would make a disk seek. It guesses which weights are in RAM."""

    def __init__(self, backends: Callable[[], Iterable[Backend]], on_change: Callable[[], None]) -> None:
        self._backends = backends
        self._on_change = on_change
        self._turn = asyncio.Lock()
        self._wanted: set[str] = set()
        self._last_read: dict[str, int] = {}  # It has each model's size, the most recent last.

    def is_in_ram(self, name: str) -> bool:
        return name in self._last_read

    async def read(self, model: EngineModel, still_waits: Callable[[], bool]) -> None:
        """Stops once the model no longer waits for room. Its engine then reads the rest, if it starts."""
        if model.name in self._wanted:
            return
        self._wanted.add(model.name)
        stop = threading.Event()
        try:
            async with self._turn:
                if not still_waits() or not 0 < model.size <= await self._spare_ram():
                    return
                reading = asyncio.ensure_future(in_daemon_thread(partial(_read_weights, model, stop)))
                try:
                    while still_waits() and not reading.done():
                        await asyncio.wait([reading], timeout=CHECK_SECONDS)
                finally:
                    reading.cancel()
        finally:
            stop.set()
            self._wanted.remove(model.name)

    async def note_loaded(self, model: EngineModel) -> None:
        """The kernel drops the pages that were read longest ago, so that is done here too."""
        room = await asyncio.to_thread(spare_ram)
        self._last_read.pop(model.name, None)
        self._last_read[model.name] = model.size
        while self._last_read and sum(self._last_read.values()) > room:
            del self._last_read[next(iter(self._last_read))]
        self._on_change()

    async def _spare_ram(self) -> int:
        backends = list(self._backends())
        return await asyncio.to_thread(lambda: spare_ram([pid for each in backends for pid in each.pids()]))


def _read_weights(model: EngineModel, stop: threading.Event) -> None:
    """Linux takes only a few megabytes of `posix_fadvise` at a time, so the files are read."""
    buffer = bytearray(BLOCK_BYTES)
    with suppress(OSError, ValueError):  # The load will report it.
        for named in model.backend.files():
            for path in ENGINES[model.backend.engine].weight_files(named) if named.is_dir() else [named]:
                with path.open("rb", buffering=0) as file:
                    while not stop.is_set() and file.readinto(buffer):
                        pass
