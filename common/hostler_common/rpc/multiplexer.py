"""Many requests on one ordered stream of batches, each with its own flow control.

This file does no I/O and knows nothing of asyncio. Its rules:

- Either side may open a stream, the master with an odd ID, and the other answers it. Each direction is
  a head, data, then an end.
- A sender may have WINDOW bytes unread per stream. Reading returns credit, so a reader that
  stalls holds up its own stream and no other.
- Frames for a stream that is no longer known are dropped: they crossed its cancellation.
"""

from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

from hostler_common.errors import ProtocolError
from hostler_common.rpc.route_pb2 import Batch, Failure, Frame, Reply, Request, Spent, Trailer

WINDOW = 256 * 1024
# A message is read only once it is whole, so a large one would hold up every stream.
BATCH_BYTES = 1024 * 1024
FEW_TOKENS_BYTES = 8192
BATCH_FRAMES = 1024

M = TypeVar("M", Request, Reply, Failure, Trailer, Spent)


def _detached(part: M) -> M:
    """Copies a message, because any part of a parsed batch keeps the whole batch in memory."""
    copy = type(part)()
    copy.CopyFrom(part)
    return copy


class Stream:
    def __init__(self, stream_id: int) -> None:
        self.id = stream_id
        self.on_change: Callable[[], object] | None = None

        self.request: Request | None = None  # It is set only on the side that answers.
        self.reply: Reply | None = None
        self.inbox = bytearray()
        self.ended = False
        self.failure: Failure | None = None
        self.trailer: Trailer | None = None
        self.spent: Spent | None = None
        self.cancelled = False
        self.uncredited = 0  # bytes read for which the peer has had no credit yet

        self.outbox: bytearray | memoryview = bytearray()
        self.credit = WINDOW
        self.extras: dict[str, Any] = {}  # fields for the next frame
        self.ending: dict[str, Any] | None = None  # fields for the frame that empties the outbox
        self.announced = False  # some frame has left
        self.written = False  # the last frame has left


class Multiplexer:
    """Owns the streams of one link. It calls `on_output` whenever `take_batch` has something to give."""

    def __init__(self, *, is_node: bool, on_output: Callable[[], object]) -> None:
        self._is_node = is_node
        self._on_output = on_output
        self._ids = count(1 + is_node, 2)
        self._ready: dict[int, Stream] = {}  # ordered, so that streams take turns
        self.streams: dict[int, Stream] = {}
        self.is_urgent = False  # The next batch has more than a few tokens from the middle of replies.

    def open(self, request: Request, body: bytes | memoryview) -> Stream:
        stream = Stream(next(self._ids))
        self.streams[stream.id] = stream
        stream.extras["request"] = request
        stream.outbox = memoryview(body)  # not a copy, as the caller keeps the body for a retry
        stream.ending = {"end": True}
        self._queue(stream)
        return stream

    def send(
        self,
        stream: Stream,
        data: bytes,
        *,
        reply: Reply | None = None,
        end: bool = False,
        trailer: Trailer | None = None,
    ) -> None:
        """`trailer` is sent only with the end."""
        if stream.cancelled:
            return
        assert isinstance(stream.outbox, bytearray)
        stream.outbox += data
        if reply is not None:
            stream.extras["reply"] = reply
        if end:
            stream.ending = {"end": True, "trailer": trailer}
        self._queue(stream)

    def send_spent(self, stream: Stream, spent: Spent) -> None:
        if not (stream.cancelled or stream.written):
            stream.extras["spent"] = spent
            self._queue(stream)

    def fail(self, stream: Stream, failure: Failure, trailer: Trailer | None = None) -> None:
        """Ends a stream with an error, after the data already sent on it."""
        if not stream.cancelled and stream.ending is None and not stream.written:
            stream.ending = {"end": True, "failure": failure, "trailer": trailer}
            self._queue(stream)

    def read(self, stream: Stream) -> bytes:
        # Not `clear`, which shrinks the buffer in place and leaves a hole too small for the next one.
        data, stream.inbox = bytes(stream.inbox), bytearray()
        stream.uncredited += len(data)
        if stream.uncredited >= WINDOW // 2 and not stream.ended and not stream.cancelled:
            stream.extras["credit"] = stream.extras.get("credit", 0) + stream.uncredited
            stream.uncredited = 0
            self._queue(stream)
        return data

    def close(self, stream: Stream) -> None:
        """Forgets a stream that we opened, and cancels whatever the peer still does for it."""
        if self.streams.pop(stream.id, None) is None:
            return
        self._drop_output(stream)
        if stream.announced and not stream.ended:
            stream.extras["cancel"] = True
            self._queue(stream)

    def abort(self) -> None:
        """Cancels every stream, as the connection is gone."""
        for stream in list(self.streams.values()):
            self._cancel(stream)

    @property
    def has_output(self) -> bool:
        return bool(self._ready)

    def take_batch(self) -> Batch | None:
        if not self._ready:
            return None
        batch, size, self.is_urgent = Batch(), 0, False
        for stream in list(self._ready.values())[:BATCH_FRAMES]:
            del self._ready[stream.id]
            size += self._add_frame(batch, stream)
            if size >= BATCH_BYTES:
                break
        return batch

    def receive(self, batch: Batch) -> list[Stream]:
        """Applies the peer's frames, and returns the streams that they opened."""
        opened = []
        for frame in batch.frames:
            stream = self.streams.get(frame.stream)
            if frame.HasField("request"):
                if stream is not None or frame.stream % 2 != self._is_node:
                    raise ProtocolError("the peer opened a stream that it may not open")
                stream = self.streams[frame.stream] = Stream(frame.stream)
                stream.request = _detached(frame.request)
                opened.append(stream)
            if stream is not None:
                self._apply(stream, frame)
        return opened

    def _add_frame(self, batch: Batch, stream: Stream) -> int:
        fields, stream.extras = stream.extras, {}
        size = min(len(stream.outbox), stream.credit)
        if size:
            fields["data"] = bytes(stream.outbox[:size])
            if isinstance(stream.outbox, bytearray):
                del stream.outbox[:size]
            else:
                stream.outbox = stream.outbox[size:]
            stream.credit -= size
        if stream.ending is not None and not stream.outbox:
            fields.update(stream.ending)
            stream.ending = None
            stream.written = True
            if stream.request is not None:
                del self.streams[stream.id]
        frame = batch.frames.add(stream=stream.id, **fields)
        stream.announced = True
        if stream.request is not None and stream.on_change is not None:
            stream.on_change()
        return frame.ByteSize() if "request" in fields or "failure" in fields else size

    def _apply(self, stream: Stream, frame: Frame) -> None:
        if frame.cancel:
            self._cancel(stream)
            return
        if frame.credit:
            stream.credit += frame.credit
            if stream.outbox:
                self._queue(stream)
        if stream.reply is None and frame.HasField("reply"):
            stream.reply = _detached(frame.reply)
        if frame.HasField("spent"):
            stream.spent = _detached(frame.spent)
        data = frame.data
        if data or frame.end:
            if stream.ended:
                raise ProtocolError("the peer sent data after the end of a stream")
            if len(stream.inbox) + stream.uncredited + len(data) > WINDOW:
                raise ProtocolError("the peer sent more than its credit")
            if frame.end and frame.HasField("failure"):
                stream.failure = _detached(frame.failure)
            if frame.end and frame.HasField("trailer"):
                stream.trailer = _detached(frame.trailer)
            if stream.reply is None and stream.request is None and (data or stream.failure is None):
                raise ProtocolError("the peer sent a body with no head")
            stream.inbox += data
            stream.ended = frame.end
        if stream.on_change is not None:
            stream.on_change()

    def _cancel(self, stream: Stream) -> None:
        del self.streams[stream.id]
        self._drop_output(stream)
        if stream.on_change is not None:
            stream.on_change()

    def _drop_output(self, stream: Stream) -> None:
        self._ready.pop(stream.id, None)
        stream.cancelled = True
        stream.outbox = bytearray()
        stream.extras = {}
        stream.ending = None

    def _queue(self, stream: Stream) -> None:
        self._ready[stream.id] = stream
        has_news = len(stream.extras) > ("spent" in stream.extras)  # A translator counts with every token.
        if has_news or stream.ending or len(stream.outbox) > FEW_TOKENS_BYTES:
            self.is_urgent = True
        self._on_output()
