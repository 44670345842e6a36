"""One request on one node: its lease, its stream and its reply."""

import time
from collections.abc import Sequence

from hostler_common.apis.token_meter import Tokens
from hostler_common.errors import (
    BackendFailed,
    NodeLost,
    Phase,
    reply_too_large,
)
from hostler_common.rpc.failures import error_of
from hostler_common.rpc.route_pb2 import Lesson, Model, Reply, Request
from hostler_common.tasks import Wakeup
from hostler_master.fleet.pool import Lease
from hostler_master.fleet.replicas import NodeConnection, Replica
from hostler_master.routing.record import Attempt

MAX_TOKENS = 10**10  # A larger count from a faulty node could overflow the sums in the store.


class NodeRequest:
    """Owns a lease until it is closed. Closing before the reply's end cancels the node's work."""

    def __init__(self, lease: Lease, request: Request, body: bytes | memoryview) -> None:
        self.attempt = Attempt(lease.replica.node.node_id)
        self._began = time.monotonic()
        self._lease = lease
        self.replica = lease.replica
        link = self.replica.node.link
        assert link is not None
        report = self.replica.report
        request.local_id = report.local_id
        request.identity = report.identity
        request.contents = report.contents
        request.knows_of_update = self.replica.is_updating
        self._mux = link.mux
        self._changed = Wakeup()
        self._stream = link.mux.open(request, body)
        self._stream.on_change = self._changed.fire
        if link.closed:
            link.mux.abort()

    def __enter__(self) -> "NodeRequest":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._mux.close(self._stream)
        self._lease.release()
        self.attempt.seconds = time.monotonic() - self._began
        self.attempt.was_sent = self._stream.written
        if (spent := self._stream.spent) is not None and spent.is_known:
            prompt, completion = (
                min(spent.prompt_tokens, MAX_TOKENS),
                min(spent.completion_tokens, MAX_TOKENS),
            )
            self.attempt.spent = Tokens(prompt, completion, spent.is_estimate)
        if self._stream.trailer is not None:
            self.attempt.add_trailer(self._stream.trailer)

    @property
    def is_complete(self) -> bool:
        return self._stream.ended and not self._stream.inbox and self._stream.failure is None

    @property
    def lessons(self) -> Sequence[Lesson]:
        """The lessons in the reply's trailer. There are none until the reply has ended."""
        return () if self._stream.trailer is None else self._stream.trailer.lessons

    async def head(self) -> Reply:
        while self._stream.reply is None:
            self._raise_if_broken()
            await self._changed.wait()
        if not _is_well_formed(self._stream.reply):
            raise BackendFailed(
                f"node {self.replica.node.node_id} sent a malformed reply", phase=Phase.RUNNING
            )
        self.attempt.add_waits(self._stream.reply)
        return self._stream.reply

    async def read(self) -> bytes:
        """Returns the next part of the body, or nothing at its end."""
        stream = self._stream
        while not stream.inbox:
            if stream.ended and stream.failure is None:
                return b""
            self._raise_if_broken()
            await self._changed.wait()
        return self._mux.read(stream)

    async def read_all(self, limit: int) -> bytes:
        chunks = []
        size = 0
        while not self.is_complete:
            chunks.append(await self.read())
            size += len(chunks[-1])
            if size > limit:
                raise reply_too_large("the reply", limit)
        return b"".join(chunks)

    def _raise_if_broken(self) -> None:
        stream = self._stream
        if stream.failure is not None:
            raise error_of(stream.failure)
        if stream.cancelled:
            phase = Phase.RUNNING if stream.written else Phase.NOT_SENT
            raise NodeLost(f"the connection to node {self.replica.node.node_id} was lost", phase=phase)


async def ask(replica: Replica, request: Request, limit: int, body: bytes = b"") -> bytes:
    """Sends a request to this one replica, with no retry, and returns the reply's body."""
    with NodeRequest(Lease(replica), request, body) as node_request:
        await node_request.head()
        return await node_request.read_all(limit)


async def ask_node(node: NodeConnection, request: Request, limit: int, body: bytes = b"") -> bytes:
    """Sends a request that is about none of the node's replicas, and returns the reply's body."""
    return await ask(Replica(node, Model(local_id=request.local_id)), request, limit, body)


def _is_well_formed(reply: Reply) -> bool:
    text = reply.content_type
    if reply.headers:
        text += "".join([*reply.headers, *reply.headers.values()])
    return 200 <= reply.status <= 599 and text.isascii() and text.isprintable()
