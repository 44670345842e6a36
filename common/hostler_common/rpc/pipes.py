"""The seam under the node route: an ordered, two-way stream of messages, over gRPC or in memory."""

import asyncio
from typing import Protocol, TypeVar

from google.protobuf.message import DecodeError, Message

from hostler_common.errors import LinkDown, ProtocolError
from hostler_common.sizes import MB

ROUTE_VERSION = 9
# Proxies end a stream that has carried nothing for 60 s, and do not count HTTP/2's pings.
KEEPALIVE_SECONDS = 20
MAX_MESSAGE_BYTES = 64 * MB

M = TypeVar("M", bound=Message)


class Pipe(Protocol):
    """A two-way stream of messages, for one reader and one writer. It raises LinkDown at its end."""

    async def read(self, kind: type[M]) -> M: ...

    async def write(self, message: Message) -> None: ...


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise ProtocolError(f"the peer sent a malformed {kind.__name__}") from error


class MemoryPipe:
    """Joins a master to the node in its own process."""

    def __init__(self, inbox: asyncio.Queue[bytes | None], outbox: asyncio.Queue[bytes | None]) -> None:
        self._inbox = inbox
        self._outbox = outbox

    @classmethod
    def pair(cls) -> tuple["MemoryPipe", "MemoryPipe"]:
        there: asyncio.Queue[bytes | None] = asyncio.Queue()
        back: asyncio.Queue[bytes | None] = asyncio.Queue()
        return cls(back, there), cls(there, back)

    async def read(self, kind: type[M]) -> M:
        if (data := await self._inbox.get()) is None:
            raise LinkDown("the peer closed the stream")
        return parse(kind, data)

    async def write(self, message: Message) -> None:
        self._outbox.put_nowait(message.SerializeToString())

    def close(self) -> None:
        self._outbox.put_nowait(None)
