"""One request from a master: reads its body from the node route, and sends its reply there."""

import io
from collections.abc import Callable

from hostler_common.apis.token_meter import Tokens
from hostler_common.errors import RequestError, TooLarge
from hostler_common.rpc.body_budget import BodyBudget, HeldBody
from hostler_common.rpc.failures import failure_of
from hostler_common.rpc.link import Link
from hostler_common.rpc.multiplexer import WINDOW, Stream
from hostler_common.rpc.route_pb2 import Reply, Spent, Trailer
from hostler_common.tasks import Wakeup
from hostler_node.wire.exchange import Exchange


class MasterExchange(Exchange):
    """Owns a stream, and its body's part of the memory budget, until `close`."""

    def __init__(self, link: Link, stream: Stream, budget: BodyBudget) -> None:
        assert stream.request is not None
        super().__init__(stream.request)
        self.stream = stream
        self.changed = Wakeup()
        self.on_head: Callable[[], None] | None = None
        self._mux = link.mux
        self._budget = budget
        self._held = HeldBody(stream.request.caller)

    async def read_body(self, limit: int) -> None:
        body = io.BytesIO()
        while True:
            data = self._mux.read(self.stream)
            self._budget.take(self._held, len(data))
            body.write(data)
            if self._held.size > limit:
                raise TooLarge(f"the request is over this node's limit of {limit} bytes")
            if self.stream.ended:
                self.body = body.getvalue()
                return
            await self.changed.wait()

    def close(self) -> None:
        self.stream.on_change = None
        self._budget.give_back(self._held)
        self.body = b""

    async def send(self, data: bytes, reply: Reply | None = None, *, end: bool = False) -> None:
        if reply is not None:
            if self.on_head is not None:
                self.on_head()
            self.status, trailer = reply.status, self.trailer
            if trailer.queue_seconds or trailer.load_seconds:
                reply.queue_seconds, reply.load_seconds = trailer.queue_seconds, trailer.load_seconds
        self._mux.send(
            self.stream, data, reply=reply, end=end, trailer=self._trailer_to_send() if end else None
        )
        while len(self.stream.outbox) > WINDOW:
            await self.changed.wait()

    def report_spent(self, tokens: Tokens | None) -> None:
        prompt, completion, is_estimate = tokens or Tokens()
        spent = Spent(
            is_known=tokens is not None,
            prompt_tokens=prompt,
            completion_tokens=completion,
            is_estimate=is_estimate,
        )
        self._mux.send_spent(self.stream, spent)

    def fail(self, error: RequestError) -> None:
        self.status = error.status
        self._mux.fail(self.stream, failure_of(error), self._trailer_to_send())

    def _trailer_to_send(self) -> Trailer | None:
        """Returns the trailer, or None if it is empty, as it is for a chat on a loaded model."""
        return self.trailer if self.trailer.ByteSize() else None
