"""One look at one device, and the seam that each kind of device fits. No I/O."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Reading:
    """Sizes are in bytes. What the device does not tell is None."""

    name: str = ""
    total: int | None = None
    used: int | None = None
    utilization: int | None = None  # percent
    by_process: Mapping[int, int] = field(default_factory=dict)  # by ID; empty where they are not told
    error: str = ""  # why it cannot be used
    cards: int = 1
    is_unified: bool = False  # It is a GPU whose memory is the host's RAM.


NOT_FOUND = Reading("not found")  # it is still used, as it may be another vendor's


class Sensor(Protocol):
    """Measures one kind of device. It blocks."""

    variables: Sequence[str]  # those that hide its devices from a process, the strongest first
    seconds: float  # between readings

    def cards(self) -> list[str]:
        """Returns the name that each device has in those variables."""

    def read(self, cards: Sequence[str], pids: Collection[int]) -> list[Reading]:
        """Returns a reading for each card. `pids` are the processes whose use is wanted."""


def pooled(readings: Sequence[Reading]) -> Reading:
    """Sums several cards into the one unit that a node without `backend.gpus` hands out."""
    working = [reading for reading in readings if not reading.error]
    if len(working) <= 1:
        return (*working, *readings, Reading())[0]
    names = [reading.name for reading in working]
    busy = [reading.utilization for reading in working if reading.utilization is not None]
    pids = {pid for reading in working for pid in reading.by_process}
    is_measured = all(reading.total is not None for reading in working)
    return Reading(
        name=f"{len(names)} x {names[0]}" if len(set(names)) == 1 else " + ".join(names),
        total=sum(reading.total or 0 for reading in working) if is_measured else None,
        used=sum(reading.used or 0 for reading in working) if is_measured else None,
        utilization=sum(busy) // len(busy) if busy else None,
        by_process={pid: sum(reading.by_process.get(pid, 0) for reading in working) for pid in pids},
        cards=len(working),
        is_unified=any(reading.is_unified for reading in working),
    )
