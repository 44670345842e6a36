"""Decides which devices a model goes on, and what must leave to make room. No I/O.

Shares and bytes meet in one unit: a share is that part of what others and sleeping models have left
of a device.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from hostler_common.errors import BlockedByPinnedModels, Unavailable
from hostler_common.sizes import format_size
from hostler_node.scheduling.residents import WHOLE_GPU, Needs, Resident, State

M = TypeVar("M")

# By device, the bytes that others have left, or None where that is unknown. A lost device is left out.
Capacity = Mapping[int, int | None]
Bytes = dict[int, int]  # by device

MAX_SLEEPERS_SHARE = 1 / 8  # They may hold this much of a device that is handed out in shares.


@dataclass
class Plan(Generic[M]):
    reserved: Bytes
    victims: list[Resident[M]]
    spills: bool = False


def plan_room(
    needs: Needs,
    capacity: Capacity,
    residents: Collection[Resident[M]],
    awaited: Collection[M],
    claimed: Collection[int] = (),
) -> Plan[M] | None:
    """Returns the cheapest room outside the `claimed` devices, or None if there is none even after evictions.

    1. It takes the fewest devices that could hold it, even if more would need no eviction.
    2. Models are evicted cheapest first, until it fits.
    3. Any of those stays whose room turned out not to be needed.
    """
    if not needs.gpus and not needs.memory:
        return Plan({}, [])

    def free_beside(staying: Collection[Resident[M]]) -> Bytes:
        return free_bytes(capacity, staying, as_measured=bool(needs.memory))

    def place(staying: Collection[Resident[M]]) -> Bytes | None:
        left = beside_sleepers(capacity, staying)
        free = {
            device: size
            for device, size in free_beside(staying).items()
            if device not in claimed
            and (needs.memory or (left[device] or 0) >= (capacity[device] or 0) * (1 - MAX_SLEEPERS_SHARE))
        }
        return _place(needs, count, left, free)

    fixed, movable = _by_cost_of_eviction(residents, awaited)
    most = free_beside(fixed)
    left_at_most = beside_sleepers(capacity, fixed)
    count = next((n for n in _counts(needs, capacity) if _place(needs, n, left_at_most, most)), 0)
    if not count:
        everything = {device: size for device, size in most.items() if size > WHOLE_GPU}
        everything = dict(sorted(everything.items(), key=lambda item: -item[1])[: needs.devices or None])
        if not (needs.can_spill and is_too_large(needs, capacity) and everything):
            return None
        in_the_way = [resident for resident in movable if everything.keys() & resident.devices]
        return None if everything.keys() & claimed else Plan(everything, in_the_way, spills=True)
    return _with_fewest_victims(place, fixed, movable)


def plan_wake(
    sleeper: Resident[M],
    capacity: Capacity,
    residents: Collection[Resident[M]],
    awaited: Collection[M],
    claimed: Collection[int] = (),
) -> Plan[M] | None:
    """Plans as `plan_room` does, for a sleeping model. That needs its own devices, and all that it had."""

    def place(staying: Collection[Resident[M]]) -> Bytes | None:
        left = beside_sleepers(capacity, staying)
        free = free_bytes(capacity, staying, as_measured=sleeper.is_reserved_in_bytes)
        for device, reserved in sleeper.reserved.items():
            if device in claimed or device not in capacity:
                return None
            if free[device] < (
                reserved if sleeper.is_reserved_in_bytes else _part(sleeper.needs, left[device])
            ):
                return None
            used = sum(other.measured.get(device, 0) for other in staying if other.held_asleep is None)
            if (size := left[device]) is not None and size - used < sleeper.measured_awake.get(device, 0):
                return None
        return sleeper.reserved

    others = [resident for resident in residents if resident is not sleeper]
    return _with_fewest_victims(place, *_by_cost_of_eviction(others, awaited))


def _by_cost_of_eviction(
    residents: Collection[Resident[M]], awaited: Collection[M]
) -> tuple[list[Resident[M]], list[Resident[M]]]:
    """Returns those that cannot be evicted, and then the others, cheapest first."""

    def cost(resident: Resident[M]) -> tuple[int, float]:
        if resident.leases or (
            resident.state in (State.LOADING, State.SLEEPING) and resident.model in awaited
        ):
            # A model that is being drained gets no grants, so it stays the oldest and stays the victim.
            return (2 if resident.is_departing else 3), resident.last_granted
        return (0 if resident.is_departing else 1), resident.last_used

    movable = sorted((r for r in residents if r.devices and (r.is_departing or not r.needs.pinned)), key=cost)
    return [resident for resident in residents if resident not in movable], movable


def _with_fewest_victims(
    place: Callable[[Collection[Resident[M]]], Bytes | None],
    fixed: list[Resident[M]],
    movable: list[Resident[M]],
) -> Plan[M] | None:
    if place(fixed) is None:
        return None
    evicted = next(n for n in range(len(movable) + 1) if place(fixed + movable[n:]))
    staying = fixed + movable[evicted:]
    victims: list[Resident[M]] = []
    for resident in reversed(movable[:evicted]):
        (staying if place([*staying, resident]) else victims).append(resident)
    return Plan(place(staying) or {}, victims[::-1])


def is_too_large(needs: Needs, capacity: Capacity) -> bool:
    """Returns whether a model needs more memory than the devices have with nothing else of ours on them."""
    empty = free_bytes(capacity, ())
    return bool(needs.memory) and not any(_place(needs, n, capacity, empty) for n in _counts(needs, capacity))


def larger_need(failed: Resident[M], capacity: Capacity, residents: Collection[Resident[M]]) -> int:
    """Returns the size to try after a model ran out of memory: half as much again, and more than its
    neighbours had left.

    It is never so much that the model would be refused.
    """
    needs = failed.needs
    neighbours = [
        other for other in residents if other is not failed and set(other.devices) & set(failed.devices)
    ]
    free = free_bytes(capacity, neighbours, as_measured=True)
    had = sum(free.get(device, 0) for device in failed.devices) if neighbours else 0
    size = max(needs.memory * 3 // 2, had + 1)
    most = most_that_fits(replace(needs, per_further_device=0), capacity)
    return size if needs.can_spill else max(min(size, most), needs.memory)


def padded_peak(resident: Resident[M], capacity: Capacity) -> int:
    """Adds 5% to a peak, as a short run may not reach the true one, but only as much as still fits."""
    spare = sum(capacity.get(device) or 0 for device in resident.devices) - resident.peak
    return resident.peak + max(min(resident.peak // 20, spare // 2), 0)


def why_it_cannot_fit(needs: Needs, capacity: Capacity, residents: Collection[Resident[M]]) -> Unavailable:
    if len(capacity) < max(needs.devices, 1):
        return Unavailable(
            f"{needs.name} cannot fit on this node's GPUs, of which {len(capacity)} can be used now"
        )
    if is_too_large(needs, capacity) and not (needs.can_spill and any(capacity.values())):
        figures = f"needs {format_size(needs.memory)} ({needs.memory_source})"
        room = f"this node's devices can give it {format_size(most_that_fits(needs, capacity))}"
        return Unavailable(f"{needs.name} {figures}, and {room}; lower its context, or correct its memory")
    pinned = ", ".join(sorted(r.needs.name for r in residents if r.needs.pinned and r.devices))
    return BlockedByPinnedModels(BlockedByPinnedModels.describe(needs.name, pinned))


def most_that_fits(needs: Needs, capacity: Capacity) -> int:
    """Returns the largest `memory` that would fit on devices of known size."""
    sizes = sorted((size or 0 for size in capacity.values()), reverse=True)
    totals = [
        (sum(sizes[:count]) if needs.can_spill else sizes[count - 1] * count)
        - needs.per_further_device * (count - 1)
        for count in _counts(needs, capacity)
    ]
    return max([0, *totals])


def free_bytes(capacity: Capacity, residents: Collection[Resident[M]], *, as_measured: bool = False) -> Bytes:
    """Returns the free bytes of each device.

    With `as_measured`, a model that has outgrown its reservation counts for what it uses. Fractional-GPU
    requests ignore measured usage, so fractions that sum to 1 always fit.
    """
    free = {device: _size(size) for device, size in capacity.items()}
    left = beside_sleepers(capacity, residents)
    for resident in residents:
        for device in free.keys() & resident.devices:
            measured = resident.measured.get(device, 0) if as_measured else 0
            free[device] -= max(reserved_on(resident, device, left[device]), measured)
    return free


def beside_sleepers(capacity: Capacity, residents: Collection[Resident[M]]) -> Capacity:
    """Returns what sleeping models have left of each device."""
    held = [resident.held_asleep for resident in residents if resident.held_asleep]
    return {
        device: size and max(size - sum(each.get(device, 0) for each in held), 0)
        for device, size in capacity.items()
    }


def reserved_on(resident: Resident[M], device: int, capacity: int | None) -> int:
    """`capacity` is what sleeping models have left of the device."""
    if resident.held_asleep is not None:
        return resident.held_asleep.get(device, 0)
    if resident.is_reserved_in_bytes:
        return resident.reserved[device]
    return _part(resident.needs, capacity)


def _size(capacity: int | None) -> int:
    """Returns a device's size, raised if needed so that no share of it rounds to zero."""
    return max(capacity or 0, WHOLE_GPU)


def _part(needs: Needs, capacity: int | None) -> int:
    return _size(capacity) * needs.share // WHOLE_GPU


def _counts(needs: Needs, capacity: Capacity) -> list[int]:
    """Returns the numbers of devices that a model can run on, fewest first."""
    counts = range(1, len(capacity) + 1)
    if needs.gpus or not needs.memory:
        return [needs.devices] if needs.devices in counts else []
    if needs.attention_heads is None:
        return list(counts)
    return [count for count in counts if (needs.attention_heads or 64) % count == 0]


def _place(needs: Needs, count: int, capacity: Capacity, free: Bytes) -> Bytes | None:
    total = needs.memory + needs.per_further_device * (count - 1)
    if needs.memory and needs.can_spill and count > 1 and None not in capacity.values():
        return _split_unevenly(total, count, needs.per_further_device, free)
    # A model that is placed by memory takes the whole of a device that cannot be measured.
    wanted = {
        device: -(-total // count)
        if needs.memory and capacity[device] is not None
        else _part(needs, capacity[device])
        for device in free
    }
    # Among equals the fullest device wins, which keeps whole ones free.
    roomy = [device for device, size in wanted.items() if size <= free[device]]
    roomy.sort(key=lambda device: (capacity[device] is None, free[device] - wanted[device], device))
    return {device: wanted[device] for device in roomy[:count]} if len(roomy) >= count else None


def _split_unevenly(total: int, count: int, least: int, free: Bytes) -> Bytes | None:
    """Splits a model, in proportion to room, over the emptiest devices and the fullest that suffices."""
    by_room = sorted(
        (device for device in free if free[device] > max(least, WHOLE_GPU)), key=lambda d: -free[d]
    )
    chosen, others = by_room[: count - 1], by_room[count - 1 :]
    rest = total - sum(free[device] for device in chosen)
    if (last := min((d for d in others if free[d] >= rest), key=free.__getitem__, default=None)) is None:
        return None
    room = sum(free[device] for device in (*chosen, last))
    return {device: -(-total * free[device] // room) for device in (*chosen, last)}
