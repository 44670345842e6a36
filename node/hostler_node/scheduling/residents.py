"""What occupies a node's GPUs. No I/O."""

from dataclasses import dataclass, field
from enum import StrEnum
from itertools import takewhile
from math import ceil, inf
from typing import Generic, TypeVar

from hostler_node.scheduling.shared_context import SharedContext

M = TypeVar("M")

WHOLE_GPU = 1_000_000  # shares are counted in integers, so that ten tenths make exactly one


class State(StrEnum):
    LOADING = "loading"
    READY = "ready"
    UNRESPONSIVE = "unresponsive"
    SLEEPING = "sleeping"
    STOPPING = "stopping"


@dataclass(frozen=True)
class Needs:
    name: str
    gpus: float = 1  # beside `memory`, the number of devices, or 0 for the fewest that can hold it
    ttl: float | None = None
    pinned: bool = False
    slots: int | None = None  # None where they are unknown
    memory: int = 0  # in bytes, if it is placed by memory
    memory_source: str = ""
    per_further_device: int = 0  # what each device after the first adds to `memory`
    can_spill: bool = False  # to RAM; it can then be split unevenly too
    attention_heads: int | None = None  # if the number of its devices must divide them; 0 where unknown
    most_of_each: float = 1  # the share that it takes of each of several devices

    @property
    def devices(self) -> int:
        return ceil(self.gpus)

    @property
    def share(self) -> int:
        """How much it takes of each of its devices, where bytes are not counted."""
        return WHOLE_GPU if self.memory else int(min(self.gpus, self.most_of_each) * WHOLE_GPU)


@dataclass(eq=False)
class Resident(Generic[M]):
    """One run of a model's backend, from launch until its processes are gone."""

    model: M
    needs: Needs
    reserved: dict[int, int]  # by device; in bytes if `is_reserved_in_bytes`, and else its share counts
    since: float
    state: State = State.LOADING
    grants: dict[object, tuple[str, float]] = field(default_factory=dict)  # each lease's key and start
    running: int = 0  # the leases that take a slot
    running_by_key: dict[str, int] = field(default_factory=dict)  # with no zeros
    # When each key that has held it last got a lease. "" is the node or an admin.
    users: dict[str, float] = field(default_factory=dict)
    keep_alive: float | None = None  # an admin's, in place of the model's TTL
    reported_slots: int | None = None  # from the backend itself, where its settings do not say
    context: SharedContext | None = None
    load_seconds: float = 0
    has_evicted: bool = False  # another model had to leave for it
    last_granted: float = 0
    last_used: float = 0
    leaving: bool = False  # stops once idle, and takes nothing new
    is_reserved_in_bytes: bool = False
    spills: bool = False
    measured: dict[int, int] = field(default_factory=dict)  # what it uses now, by device
    peak: int = 0  # over all its devices
    learned_peak: int = 0
    has_ended: bool = False  # its processes have, but their memory may not be back
    # From falling asleep until it wakes or is gone, it has only these bytes of `reserved`, by device.
    held_asleep: dict[int, int] | None = None
    measured_awake: dict[int, int] = field(default_factory=dict)  # It takes these again as it wakes.

    @property
    def devices(self) -> list[int]:
        return sorted(self.reserved)

    @property
    def leases(self) -> int:
        return len(self.grants)

    def keys_running_since(self, moment: float) -> set[str]:
        """Returns the keys with a lease that is at least that old. The grants are in order of their start."""
        return {key for key, _ in takewhile(lambda grant: grant[1] <= moment, self.grants.values())}

    @property
    def takes_requests(self) -> bool:
        return self.state is State.READY and not self.leaving

    @property
    def can_wake(self) -> bool:
        return self.state is State.SLEEPING and not self.leaving

    @property
    def free_slots(self) -> int | None:
        most = self.needs.slots or self.reported_slots
        return None if most is None else most - self.running

    def seconds_left(self, now: float) -> float:
        """Returns the time until it is unloaded for being idle. It is infinite without a TTL."""
        ttl = (self.needs.ttl or inf) if self.keep_alive is None or self.needs.pinned else self.keep_alive
        return ttl if self.leases else self.last_used + ttl - now

    def count_running(self, key: str, change: int) -> None:
        self.running += change
        if count := self.running_by_key.pop(key, 0) + change:
            self.running_by_key[key] = count

    @property
    def is_departing(self) -> bool:
        return self.leaving or self.state is State.STOPPING
