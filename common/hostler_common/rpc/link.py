"""Runs a multiplexer over a pipe."""

import asyncio
from collections.abc import Callable

from hostler_common.rpc.multiplexer import Multiplexer, Stream
from hostler_common.rpc.pipes import KEEPALIVE_SECONDS, Pipe
from hostler_common.rpc.route_pb2 import Batch
from hostler_common.tasks import Wakeup, race

# A gRPC message costs more than all the rest of a request. With this many requests running,
# a short pause after each message lets the next one carry several frames.
CROWD = 8
GATHER_SECONDS = 0.001
GATHER_TOKENS_SECONDS = 0.005  # A reply's first token and its end cut this one short.


class Link:
    def __init__(self, pipe: Pipe, on_request: Callable[["Link", Stream], None], *, is_node: bool) -> None:
        self._pipe = pipe
        self._on_request = on_request
        self._output_queued = Wakeup()
        self._pause_ended = Wakeup()
        self.mux = Multiplexer(is_node=is_node, on_output=self._on_output)
        self.closed = False
        self.batches_received = 0

    async def run(self) -> None:
        """Moves frames until the pipe ends, then raises LinkDown."""
        try:
            await race(self._read(), self._write(), self._keep_alive())
        finally:
            self.close()

    def close(self) -> None:
        self.closed = True
        self.mux.abort()

    async def _read(self) -> None:
        while True:
            batch = await self._pipe.read(Batch)
            self.batches_received += bool(batch.frames)
            for stream in self.mux.receive(batch):
                self._on_request(self, stream)

    async def _write(self) -> None:
        # Waking takes a turn of the loop, so every frame queued in that turn leaves in one message.
        while True:
            if not self.mux.has_output:
                await self._output_queued.wait()
            was_urgent = self.mux.is_urgent
            batch = self.mux.take_batch() or Batch()
            is_crowded = len(self.mux.streams) >= CROWD and not self.mux.has_output
            await self._pipe.write(batch)
            if is_crowded:
                await (asyncio.sleep(GATHER_SECONDS) if was_urgent else self._gather_tokens())

    async def _gather_tokens(self) -> None:
        if not self.mux.is_urgent:
            timer = asyncio.get_running_loop().call_later(GATHER_TOKENS_SECONDS, self._pause_ended.fire)
            try:
                await self._pause_ended.wait()
            finally:
                timer.cancel()

    def _on_output(self) -> None:
        self._output_queued.fire()
        if self.mux.is_urgent:
            self._pause_ended.fire()

    async def _keep_alive(self) -> None:
        """Wakes the writer, which sends an empty batch if it has nothing else."""
        while True:
            await asyncio.sleep(KEEPALIVE_SECONDS)
            self._output_queued.fire()
