"""Runs a multiplexer over a pipe."""

import asyncio
from collections.abc import Callable

from hostler_common.multiplexer import Multiplexer, Stream
from hostler_common.pipes import Pipe, parse
from hostler_common.route_pb2 import Batch

# Each message wakes the peer. With this many requests running,
# a short pause after each message lets the next one carry several frames.
CROWD = 8
GATHER_SECONDS = 0.001


class Link:
    """Moves frames from callbacks: a task in each direction would add two turns of the loop to each hop."""

    def __init__(
        self,
        pipe: Pipe,
        on_request: Callable[["Link", Stream], None] | None = None,
    ) -> None:
        self._pipe = pipe
        self._on_request = on_request
        self._loop = asyncio.get_running_loop()
        self._flush_is_due = False
        self.mux = Multiplexer(answers=on_request is not None, on_output=self._flush_soon)
        self.closed = False
        self.batches_received = 0

    async def run(self) -> None:
        """Move frames until the pipe ends, then raise LinkDown."""
        try:
            await self._pipe.serve(self._receive, self._flush_soon)
        finally:
            self.close()

    def close(self) -> None:
        self.closed = True
        self.mux.abort()

    def _receive(self, data: bytes) -> None:
        self.batches_received += 1
        for stream in self.mux.receive(parse(Batch, data)):
            assert self._on_request is not None
            self._on_request(self, stream)

    def _flush_soon(self) -> None:
        """Not at once, so that every frame queued in this turn of the loop leaves in one message."""
        if not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        batch = self.mux.take_batch() if self._pipe.has_room else None
        if batch is not None:
            self._pipe.send(batch.SerializeToString())
        if batch is not None and self.mux.has_output:
            self._loop.call_soon(self._flush)
        elif batch is not None and len(self.mux.streams) >= CROWD:
            self._loop.call_later(GATHER_SECONDS, self._flush)
        else:
            self._flush_is_due = False
