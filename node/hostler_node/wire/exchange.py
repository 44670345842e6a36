"""One request from a master, as the code that answers it sees it."""

import io

from hostler_common.apis.base import JSON
from hostler_common.errors import RequestError, TooLarge
from hostler_common.rpc.body_budget import BodyBudget
from hostler_common.rpc.link import Link
from hostler_common.rpc.multiplexer import WINDOW, Stream
from hostler_common.rpc.route_pb2 import Failure, Reply, Trailer
from hostler_common.tasks import Wakeup


class Exchange:
    """Reads one request and sends its reply. The code that answers fills in `trailer` before the end."""

    def __init__(self, link: Link, stream: Stream, budget: BodyBudget) -> None:
        assert stream.request is not None
        self.request = stream.request
        self.stream = stream
        self.changed = Wakeup()
        self.status = 0
        self.trailer = Trailer()
        self._mux = link.mux
        self.body = b""  # kept here alone, so that a rewritten body frees the first
        self._budget = budget
        self._held = 0

    async def read_body(self, limit: int) -> None:
        body = io.BytesIO()
        while True:
            data = self._mux.read(self.stream)
            self._budget.take(len(data), self._held)
            self._held += body.write(data)
            if self._held > limit:
                raise TooLarge(f"the request is over this node's limit of {limit} bytes")
            if self.stream.ended:
                self.body = body.getvalue()
                return
            await self.changed.wait()

    def close(self) -> None:
        self.stream.on_change = None
        self._budget.give_back(self._held)
        self.body, self._held = b"", 0

    async def send(self, data: bytes, reply: Reply | None = None, *, end: bool = False) -> None:
        """Waits while the client is behind, which in turn stops our reading from the backend."""
        if reply is not None:
            self.status, trailer = reply.status, self.trailer
            if trailer.queue_seconds or trailer.load_seconds:
                reply.queue_seconds, reply.load_seconds = trailer.queue_seconds, trailer.load_seconds
        self._mux.send(
            self.stream, data, reply=reply, end=end, trailer=self._trailer_to_send() if end else None
        )
        while len(self.stream.outbox) > WINDOW:
            await self.changed.wait()

    async def send_json(self, data: bytes, *, rpc_error: str = "") -> None:
        await self.send(data, Reply(status=200, content_type=JSON, rpc_error=rpc_error), end=True)

    def fail(self, error: RequestError) -> None:
        self.status = error.status
        failure = Failure(
            kind=type(error).__name__,
            message=str(error)[:2000],
            quote=error.quote,
            phase=error.phase,
            blame=error.blame,
        )
        self._mux.fail(self.stream, failure, self._trailer_to_send())

    def _trailer_to_send(self) -> Trailer | None:
        """Returns the trailer, or None if it is empty, as it is for a chat on a loaded model."""
        return self.trailer if self.trailer.ByteSize() else None
