"""Tells the requests that are not over at once, with one timer for them all."""

import asyncio
from collections.abc import Callable

TICK_SECONDS = 0.025


class SlowRequests:
    """Finds the requests that last.

    Most requests end within a few milliseconds, and a timer for each would cost a twentieth of that.
    """

    def __init__(self) -> None:
        self._young: dict[object, Callable[[], object]] = {}  # added since the last tick
        self._old: dict[object, Callable[[], object]] = {}
        self._is_ticking = False

    def add(self, request: object, on_slow: Callable[[], object]) -> None:
        """Calls `on_slow` after one to two ticks, unless the request is discarded first."""
        self._young[request] = on_slow
        if not self._is_ticking:
            self._set_timer()

    def discard(self, request: object) -> None:
        if self._young.pop(request, None) is None:
            self._old.pop(request, None)

    def _set_timer(self) -> None:
        self._is_ticking = True
        asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        slow, self._old, self._young = self._old, self._young, {}
        self._is_ticking = False
        if self._old:
            self._set_timer()
        for on_slow in slow.values():
            on_slow()
