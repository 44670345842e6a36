"""One request from a master, as the code that answers it sees it."""

from hostler_common.errors import Refusal, TooLarge
from hostler_common.link import Link
from hostler_common.multiplexer import WINDOW, Stream
from hostler_common.route_pb2 import Failure, Reply
from hostler_common.tasks import Wakeup

JSON = "application/json"


class Exchange:
    def __init__(self, link: Link, stream: Stream) -> None:
        assert stream.request is not None
        self.request = stream.request
        self.stream = stream
        self.changed = Wakeup()
        self.status = 0
        self._mux = link.mux

    async def read_body(self, limit: int) -> bytes:
        chunks = []
        size = 0
        while True:
            chunks.append(self._mux.read(self.stream))
            size += len(chunks[-1])
            if size > limit:
                raise TooLarge(f"the request is over this node's limit of {limit} bytes")
            if self.stream.ended:
                return b"".join(chunks)
            await self.changed.wait()

    async def send(self, data: bytes, reply: Reply | None = None, *, end: bool = False) -> None:
        """Waits while the client is behind, which in turn stops our reading from the backend."""
        if reply is not None:
            self.status = reply.status
        self._mux.send(self.stream, data, reply=reply, end=end)
        while len(self.stream.outbox) > WINDOW:
            await self.changed.wait()

    async def send_json(self, data: bytes, *, rpc_error: bool = False, ranking_seconds: float = 0) -> None:
        reply = Reply(status=200, content_type=JSON, rpc_error=rpc_error, ranking_seconds=ranking_seconds)
        await self.send(data, reply, end=True)

    def fail(self, error: Refusal) -> None:
        self.status = error.status
        self._mux.fail(
            self.stream, Failure(code=error.code, message=str(error)[:2000], started=error.started)
        )
