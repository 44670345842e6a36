"""The seam under the node route: an ordered, two-way stream of messages, over gRPC or in memory."""

import asyncio
from typing import Any, Protocol, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from hostler_common.errors import LinkDown, ProtocolError, WrongToken

ROUTE_VERSION = 1
SERVICE = "hostler.NodeRoute"
HEARTBEAT_SECONDS = 2.5

# Pings find a dead connection even while no request is using it.
KEEPALIVE_OPTIONS = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]

_STREAM_ERRORS = (grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError)

M = TypeVar("M", bound=Message)


class Pipe(Protocol):
    """Both methods raise LinkDown once the stream has ended. One reader and one writer at a time."""

    async def read(self, kind: type[M]) -> M: ...

    async def write(self, message: Message) -> None: ...


def _parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise ProtocolError(f"the peer sent a malformed {kind.__name__}") from error


class GrpcPipe:
    """Wraps either end of a call that carries plain bytes."""

    def __init__(self, call: Any) -> None:
        self._call = call

    async def read(self, kind: type[M]) -> M:
        try:
            data = await self._call.read()
        except _STREAM_ERRORS as error:
            raise _link_down(error) from error
        if not isinstance(data, bytes):
            raise LinkDown("the peer closed the stream")
        return _parse(kind, data)

    async def write(self, message: Message) -> None:
        try:
            await self._call.write(message.SerializeToString())
        except _STREAM_ERRORS as error:
            raise _link_down(error) from error


def _link_down(error: Exception) -> LinkDown:
    if isinstance(error, grpc.aio.AioRpcError):
        kind = WrongToken if error.code() is grpc.StatusCode.UNAUTHENTICATED else LinkDown
        return kind(error.details() or error.code().name)
    return LinkDown("the stream has ended")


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
        data = await self._inbox.get()
        if data is None:
            raise LinkDown("the peer closed the stream")
        return _parse(kind, data)

    async def write(self, message: Message) -> None:
        self._outbox.put_nowait(message.SerializeToString())

    def close(self) -> None:
        self._outbox.put_nowait(None)
