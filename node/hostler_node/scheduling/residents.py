"""What occupies a node's GPUs, and what must leave to make room. No I/O."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from math import ceil
from typing import Generic, TypeVar

M = TypeVar("M")

WHOLE_GPU = 1_000_000  # shares are counted in integers, so that ten tenths make exactly one


class State(StrEnum):
    LOADING = "loading"
    READY = "ready"
    UNRESPONSIVE = "unresponsive"
    STOPPING = "stopping"


@dataclass(frozen=True)
class Needs:
    name: str
    gpus: float = 1
    ttl: float | None = None
    pinned: bool = False
    max_running: int | None = None  # requests that take a slot; None where the slots are unknown

    @property
    def devices(self) -> int:
        return ceil(self.gpus)

    @property
    def share(self) -> int:
        """How much it takes of each of its devices."""
        return int(min(self.gpus, 1) * WHOLE_GPU)


@dataclass(eq=False)
class Resident(Generic[M]):
    """One run of a model's backend, from launch until its processes are gone."""

    model: M
    needs: Needs
    devices: tuple[int, ...]
    since: float
    state: State = State.LOADING
    holds: int = 0
    running: int = 0  # the holds that take a slot
    running_by_key: dict[str, int] = field(default_factory=dict)  # with no zeros
    reported_max_running: int | None = None  # from the backend itself, where its settings do not say
    load_seconds: float = 0
    has_evicted: bool = False  # another model had to leave for it
    last_granted: float = 0
    last_used: float = 0
    leaving: bool = False  # stops once idle, and takes nothing new

    @property
    def takes_requests(self) -> bool:
        return self.state is State.READY and not self.leaving

    @property
    def free_slots(self) -> int | None:
        most = self.needs.max_running or self.reported_max_running
        return None if most is None else most - self.running

    def count_running(self, key: str, change: int) -> None:
        self.running += change
        if count := self.running_by_key.pop(key, 0) + change:
            self.running_by_key[key] = count

    @property
    def is_departing(self) -> bool:
        return self.leaving or self.state is State.STOPPING


@dataclass
class Plan(Generic[M]):
    devices: tuple[int, ...]
    victims: list[Resident[M]]


def plan_room(
    needs: Needs, devices: Sequence[int], residents: Collection[Resident[M]], awaited: Collection[M]
) -> Plan[M] | None:
    """The cheapest room on `devices`, or None if there is none even after evictions."""

    def cost(resident: Resident[M]) -> tuple[int, float]:
        if resident.holds or (resident.state is State.LOADING and resident.model in awaited):
            # A model that is being drained gets no grants, so it stays the oldest and stays the victim.
            return (2 if resident.is_departing else 3), resident.last_granted
        return (0 if resident.is_departing else 1), resident.last_used

    options = []
    for device in devices:
        here = [resident for resident in residents if device in resident.devices]
        free = WHOLE_GPU - sum(resident.needs.share for resident in here)
        victims = []
        for resident in sorted(here, key=cost):
            if free < needs.share and (resident.is_departing or not resident.needs.pinned):
                victims.append(resident)
                free += resident.needs.share
        if free >= needs.share:
            # Among equals the fullest device wins, which keeps whole ones free.
            options.append((max(map(cost, victims), default=(-1, 0.0)), free, device, victims))
    if len(options) < needs.devices:
        return None
    chosen = sorted(options, key=lambda option: option[:3])[: needs.devices]
    all_victims = dict.fromkeys(victim for *_, victims in chosen for victim in victims)
    return Plan(tuple(sorted(device for _, _, device, _ in chosen)), list(all_victims))
