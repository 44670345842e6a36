"""Bounds how many personal servers run at once, and decides which of them stop. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass

# A listing is followed by a call, and a call by the next. Under load, each would otherwise need a new start.
GRACE_SECONDS = 2


@dataclass(eq=False)
class Slot:
    """One start of one personal server. It counts until its process has ended."""

    on_admitted: Callable[[], None]
    on_stop: Callable[[], object]
    used_at: float
    users: int = 0
    is_starting: bool = True  # A start is never cut short, or under load none might ever finish.
    is_replaced: bool = False
    is_stopping: bool = False

    def stop(self) -> None:
        if not self.is_stopping:
            self.is_stopping = True
            self.on_stop()


class Slots:
    """Servers start in the order asked for. To make room, the one that has been idle longest stops."""

    def __init__(self, limit: Callable[[], int], clock: Callable[[], float]) -> None:
        self._limit = limit
        self._clock = clock
        self._running: dict[Slot, None] = {}
        self._waiting: dict[Slot, None] = {}

    def add(self, slot: Slot) -> None:
        self._waiting[slot] = None
        self._review()

    def remove(self, slot: Slot) -> None:
        self._waiting.pop(slot, None)
        self._running.pop(slot, None)
        self._review()

    def note_idle(self, slot: Slot) -> None:
        """Is called when a slot has lost a user, has finished starting, or has been replaced."""
        if not slot.users and (slot.is_replaced or slot in self._waiting):
            self._waiting.pop(slot, None)
            slot.stop()
        if self._waiting:
            self._review()

    def is_waiting(self, slot: Slot) -> bool:
        return slot in self._waiting

    def stop_idle(self, seconds: float) -> None:
        """Is called every so often, which also makes room once a server's grace is over."""
        for slot in self._idle_for(seconds):
            slot.stop()
        self._review()

    def _review(self) -> None:
        limit = self._limit()
        while self._waiting and len(self._running) < limit:
            del self._waiting[slot := next(iter(self._waiting))]
            self._running[slot] = None
            slot.on_admitted()
        if (surplus := len(self._waiting) + len(self._running) - limit) > 0:
            surplus -= sum(slot.is_stopping for slot in self._running)
            idle = sorted(self._idle_for(GRACE_SECONDS), key=lambda each: each.used_at)
            for slot in idle[: max(surplus, 0)]:
                slot.stop()

    def _idle_for(self, seconds: float) -> list[Slot]:
        used_by = self._clock() - seconds
        return [
            slot
            for slot in self._running
            if slot.used_at <= used_by and not (slot.users or slot.is_starting or slot.is_stopping)
        ]
