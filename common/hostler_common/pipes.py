"""The seam under the node route: an ordered, two-way stream of messages, over gRPC or in memory."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from hostler_common.errors import LinkDown, ProtocolError
from hostler_common.tasks import Changes

ROUTE_VERSION = 2
SERVICE = "hostler.NodeRoute"
HEARTBEAT_SECONDS = 2.5

M = TypeVar("M", bound=Message)


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise ProtocolError(f"the peer sent a malformed {kind.__name__}") from error


class Pipe(ABC):
    """One end of the stream. Its owner either awaits each message with `read`, or has `serve` call it back.

    A subclass carries the bytes, and reports what happens with `arrived`, `drained` and `end`.
    """

    def __init__(self) -> None:
        self._inbox: deque[bytes] = deque()
        self._failure: Exception | None = None
        self._changes = Changes()
        self._on_message: Callable[[bytes], None] | None = None
        self._on_room: Callable[[], None] = self._changes.notify

    @property
    @abstractmethod
    def has_room(self) -> bool:
        """False while the peer is behind."""

    @abstractmethod
    def send(self, data: bytes) -> None:
        """Never waits, so ask `has_room` first. A message to a stream that has ended is dropped."""

    async def read(self, kind: type[M]) -> M:
        """Raises LinkDown once the stream has ended, and all that came before is read."""
        await self._changes.wait_until(lambda: self._inbox or self._failure)
        if self._failure and not self._inbox:
            raise self._failure
        return parse(kind, self._take())

    async def write(self, message: Message) -> None:
        """Raises LinkDown."""
        await self._changes.wait_until(lambda: self.has_room or self._failure)
        if self._failure:
            raise self._failure
        self.send(message.SerializeToString())

    async def serve(self, on_message: Callable[[bytes], None], on_room: Callable[[], None]) -> None:
        """Calls back until the stream ends, and raises LinkDown, or else what `on_message` has raised."""
        while self._inbox:
            on_message(self._take())
        self._on_message, self._on_room = on_message, on_room
        try:
            await self._changes.wait_until(lambda: self._failure)
        finally:
            self._on_message, self._on_room = None, self._changes.notify
        assert self._failure is not None
        raise self._failure

    def arrived(self, data: bytes) -> None:
        if self._failure:
            return
        if self._on_message is None:
            self._inbox.append(data)
            self._changes.notify()
            return
        try:
            self._on_message(data)
        except Exception as error:  # it is for `serve` to raise, and not for whatever carries the bytes
            self.end(error)

    def drained(self) -> None:
        self._on_room()

    def end(self, failure: Exception) -> None:
        self._failure = self._failure or failure
        self._changes.notify()

    def _take(self) -> bytes:
        return self._inbox.popleft()


class MemoryPipe(Pipe):
    """Joins a master to the node in its own process."""

    _peer: "MemoryPipe"

    @classmethod
    def pair(cls) -> tuple["MemoryPipe", "MemoryPipe"]:
        one, other = cls(), cls()
        one._peer, other._peer = other, one
        return one, other

    @property
    def has_room(self) -> bool:
        return True

    def send(self, data: bytes) -> None:
        asyncio.get_running_loop().call_soon(self._peer.arrived, data)

    def close(self) -> None:
        asyncio.get_running_loop().call_soon(self._peer.end, LinkDown("the peer closed the stream"))
