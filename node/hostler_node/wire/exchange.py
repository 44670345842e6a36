"""One request, as the code that answers it sees it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from hostler_common.apis.base import JSON
from hostler_common.apis.token_meter import Tokens
from hostler_common.rpc.route_pb2 import Reply, Request, Trailer


class Exchange(ABC):
    """A master's request, or one part of a batch. The code that answers fills in `trailer` before the end."""

    def __init__(self, request: Request, body: bytes = b"") -> None:
        self.request = request
        self.body = body  # kept here alone, so that a rewritten body frees the first
        self.status = 0
        self.trailer = Trailer()

    @abstractmethod
    async def send(self, data: bytes, reply: Reply | None = None, *, end: bool = False) -> None:
        """Waits while the client is behind, which in turn stops our reading from the backend."""

    @abstractmethod
    def report_spent(self, tokens: Tokens | None) -> None:
        """Says what the request has cost, in case its client leaves. With None, the reply is to show it."""

    async def send_json(self, data: bytes, *, rpc_error: str = "") -> None:
        await self.send(data, Reply(status=200, content_type=JSON, rpc_error=rpc_error), end=True)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for the engine, during which the request has cost nothing."""
        self.report_spent(Tokens())
        yield
        self.report_spent(None)
