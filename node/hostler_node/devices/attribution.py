"""Divides a device's used memory between this node's backends and everyone else. No I/O.

Where the driver names our processes, that is a sum. In a container it does not. There, growth during a
load is taken to be that backend's, a fall after a stop likewise, and any other change is someone else's.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from hostler_node.devices.reading import Reading

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class DeviceUser:
    """One backend on one device."""

    pids: Collection[int]
    reserved: int
    is_loading: bool = False
    is_stopping: bool = False


class Attribution(Generic[K]):
    """Divides one device's used memory. It keeps the last division, from which the next may start."""

    def __init__(self) -> None:
        self.others = 0
        self.held: dict[K, int] = {}
        self.guessed: set[K] = set()  # those that changed together with another, and were not told apart
        self._named: set[K] = set()

    def update(self, reading: Reading, users: Mapping[K, DeviceUser], *, infers: bool = True) -> None:
        if reading.used is None:
            return
        held = {key: self.held.get(key, 0) for key in users}
        changing = {}
        for key, user in users.items():
            if named := [reading.by_process[pid] for pid in user.pids if pid in reading.by_process]:
                held[key] = sum(named)
                self.guessed.discard(key)
                self._named.add(key)
            elif not infers:
                held[key] = 0
            elif key in self._named:  # its processes have left the device, asked to or not
                changing[key] = replace(user, is_stopping=True)
            elif user.is_loading or user.is_stopping:
                changing[key] = user
        steady = sum(size for key, size in held.items() if key not in changing)
        unexplained = max(reading.used - self.others - steady, 0)
        reserved = sum(max(user.reserved, 1) for user in changing.values())
        for key, user in changing.items():
            part = unexplained * max(user.reserved, 1) // reserved
            held[key] = min(part, held[key]) if user.is_stopping else part
        self.guessed = self.guessed & users.keys() | (changing.keys() if len(changing) > 1 else set())
        self._named &= users.keys()
        self.held = held
        self.others = max(reading.used - sum(held.values()), 0)
