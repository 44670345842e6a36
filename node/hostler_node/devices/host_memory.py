"""The host's RAM, as the device of a node that has no GPU. It blocks."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from hostler_node.devices.reading import Reading

KEPT_FREE = 0.1

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class HostMemory:
    variables: Sequence[str] = ()
    seconds = 2.5

    def cards(self) -> list[str]:
        return ["0"]

    def read(self, cards: Sequence[str], pids: Collection[int]) -> list[Reading]:
        return [read_ram(pids)]


def spare_ram(pids: Collection[int] = ()) -> int:
    """Returns the bytes that no process needs. The files that `pids` have mapped count as needed."""
    reading = read_ram(pids)
    return int((reading.total or 0) * (1 - KEPT_FREE)) - (reading.used or 0)


def read_ram(pids: Collection[int]) -> Reading:
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            total = min(total, int(Path(file).read_text()))
    by_process = {}
    for pid in pids:
        with suppress(psutil.Error):
            held = psutil.Process(pid).memory_info()
            by_process[pid] = held.rss
            available -= getattr(held, "shared", 0)  # Linux counts mapped weights as available
    return Reading("host RAM", total, min(max(total - available, 0), total), None, by_process)
