"""Gives the output of each child a bounded share of the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from hostler_common.lines import LineReader

SHARE = 0.2
BURST_SECONDS = 0.005  # the longest that one child keeps the loop, but for a single long line
_SLICE_BYTES = 1024


class LoopShare:
    """A token bucket that holds seconds of the event loop's time."""

    def __init__(self) -> None:
        self._paid_off_at = 0.0

    def spend(self, seconds: float) -> None:
        self._paid_off_at = max(self._paid_off_at, time.monotonic()) + seconds / SHARE

    def delay(self) -> float:
        """Returns how long its owner must wait before it does more."""
        return max(self._paid_off_at - time.monotonic() - BURST_SECONDS / SHARE, 0)


class PacedReader:
    """Passes one pipe's output to its splitter. Past its share it stops reading, which blocks the child."""

    def __init__(self, splitter: LineReader, share: LoopShare, on_end: Callable[[], None]) -> None:
        self._splitter = splitter
        self._share = share
        self._on_end = on_end
        self._backlog: deque[bytes] = deque()  # what the loop had read before the pause took effect
        self._position = 0  # in the first of those
        self._timer: asyncio.TimerHandle | None = None
        self._pipe: asyncio.ReadTransport | None = None
        self._is_paused = False
        self._has_ended = False

    @property
    def is_behind(self) -> bool:
        return self._timer is not None

    def feed(self, data: bytes, pipe: asyncio.ReadTransport) -> None:
        self._pipe = pipe
        self._backlog.append(data)
        if self._timer is None:
            self._work()

    def end(self) -> None:
        self._has_ended = True
        if self._timer is None:
            self._work()

    def close(self) -> None:
        self._backlog.clear()
        if self._timer is not None:
            self._timer.cancel()

    def _work(self) -> None:
        self._timer = None
        while self._backlog:
            if delay := self._share.delay():
                self._pause(True)
                self._timer = asyncio.get_running_loop().call_later(delay + BURST_SECONDS, self._work)
                return
            began = time.thread_time()
            self._splitter.feed(self._next_slice())
            self._share.spend(time.thread_time() - began)
        self._pause(False)
        if self._has_ended:
            self._splitter.flush()
            self._on_end()

    def _next_slice(self) -> bytes:
        data, start = self._backlog[0], self._position
        end = self._position = data.find(b"\n", start + _SLICE_BYTES) + 1 or len(data)
        if end == len(data):
            self._backlog.popleft()
            self._position = 0
        return data[start:end]

    def _pause(self, paused: bool) -> None:
        if paused != self._is_paused and self._pipe is not None and not self._pipe.is_closing():
            self._is_paused = paused
            (self._pipe.pause_reading if paused else self._pipe.resume_reading)()
