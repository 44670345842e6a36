"""gRPC's streaming calls, on the event loop. h2 speaks HTTP/2, and this adds gRPC's framing and status.

grpcio passes each message through two threads of its own, which makes five times the wake-ups for a lone
request. On the wire nothing differs, and either end may be grpcio.
"""

import asyncio
import socket
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import IntEnum
from typing import Any
from urllib.parse import quote, unquote

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error, StreamClosedError
from h2.settings import SettingCodes, Settings

from hostler_common.errors import LinkDown, ProtocolError, WrongToken
from hostler_common.pipes import Pipe
from hostler_common.sizes import MB

MAX_MESSAGE_BYTES = 4 * MB  # as in grpcio
WINDOW_BYTES = 4 * MB
FRAME_BYTES = 256 * 1024
MAX_CALLS = 8  # on one connection; a node makes one
MAX_UNSENT_BYTES = 8 * MB  # calls wait for room, so only a peer that pings and never reads reaches it

# Time is counted in ticks and not by the clock, so a process that was paused drops no connection.
TICK_SECONDS = 5
PING_TICKS = 2  # of silence; a ping finds a dead connection even while no request is using it
DEAD_TICKS = 6
UNUSED_TICKS = 2  # with no call

_PREFIX = struct.Struct(">?I")  # before each message: whether it is compressed, and its length
_CONTENT_TYPE = ("content-type", "application/grpc")
_DEFAULT_WINDOW = 65_535
_NOT_GRPC = "it did not answer in gRPC; check the port, and that both sides have cluster.tls or neither"


class Status(IntEnum):
    OK = 0
    PERMISSION_DENIED = 7
    UNIMPLEMENTED = 12
    UNAUTHENTICATED = 16


class Call(Pipe):
    """One call, at either end. The peer gets more credit only while no message of its waits unread."""

    def __init__(self, connection: "Connection", stream_id: int, headers: Mapping[str, str]) -> None:
        super().__init__()
        self.headers = headers  # of the request
        self.is_finished = False
        self._connection = connection
        self._h2 = connection.h2
        self._id = stream_id
        self._partial = bytearray()
        self._uncredited = 0
        self._unsent = bytearray()  # beyond the peer's window
        self._trailers: list[tuple[str, str]] = []

    @property
    def has_room(self) -> bool:
        return not (self._unsent or self._connection.is_congested)

    def send(self, data: bytes) -> None:
        if not self._failure:
            self._unsent += _PREFIX.pack(False, len(data))
            self._unsent += data
            self._push()

    def finish(self, status: Status, message: str = "") -> None:
        """For the server. The status follows all that was sent."""
        self.is_finished = True
        self.end(LinkDown("the stream has ended"))
        self._trailers = [("grpc-status", str(status.value)), ("grpc-message", quote(message, safe=" '"))]
        self._push()

    def resume(self) -> None:
        self._push()
        if self.has_room:
            self.drained()

    def feed(self, data: bytes, flow_controlled_size: int) -> None:
        self._uncredited += flow_controlled_size
        if self._failure:
            return
        partial = self._partial
        partial += data
        while len(partial) >= _PREFIX.size:
            is_compressed, size = _PREFIX.unpack_from(partial)
            if is_compressed or size > MAX_MESSAGE_BYTES:
                self.end(ProtocolError("the peer sent a message that is compressed, or over 4 MiB"))
                return
            if len(partial) < (end := _PREFIX.size + size):
                break
            message = bytes(partial[_PREFIX.size : end])
            del partial[:end]
            self.arrived(message)
        self._give_credit()

    def _take(self) -> bytes:
        message = super()._take()
        self._give_credit()
        return message

    def _give_credit(self) -> None:
        if self._uncredited >= WINDOW_BYTES // 4 and not (self._inbox or self._failure):
            with suppress(H2Error):  # the stream was closed by a frame that we have yet to come to
                self._h2.increment_flow_control_window(self._uncredited, self._id)
            self._uncredited = 0
            self._connection.flush()

    def _push(self) -> None:
        h2, unsent = self._h2, self._unsent
        try:
            while unsent and (window := h2.local_flow_control_window(self._id)) > 0:
                size = min(window, h2.max_outbound_frame_size, FRAME_BYTES)
                h2.send_data(self._id, bytes(unsent[:size]))
                del unsent[:size]
            if self._trailers and not unsent:
                del self._connection.calls[self._id]
                h2.send_headers(self._id, self._trailers, end_stream=True)
                h2.reset_stream(self._id)  # the client need send no more
        except (H2Error, KeyError):  # the stream or its connection has closed, and that ends the call
            unsent.clear()
        self._connection.flush()


class Connection(asyncio.Protocol):
    """Owns one HTTP/2 connection and its calls, which all end when it does. `on_call` makes it a server."""

    def __init__(self, on_call: Callable[["Connection", Call], None] | None = None) -> None:
        # Unchecked, so that an odd header gets a status, such as that of a wrong token, and not a hang-up.
        options = H2Configuration(on_call is None, header_encoding="latin-1", validate_inbound_headers=False)
        self.h2 = H2Connection(options)
        self.calls: dict[int, Call] = {}
        self.is_congested = False
        self.peer_host = ""
        self._on_call = on_call
        self._uncredited = 0
        self._has_handshake = False
        self._silent_ticks = self._unused_ticks = 0

    def open_call(self, scheme: str, authority: str, path: str, metadata: Mapping[str, str]) -> Call:
        """Raises LinkDown."""
        target = {":method": "POST", ":scheme": scheme, ":authority": authority, ":path": path}
        headers = {**target, "te": "trailers", **dict([_CONTENT_TYPE]), **metadata}
        if self._transport.is_closing():
            raise LinkDown(self._cause_of_loss())
        stream_id = self.h2.get_next_available_stream_id()
        self.h2.send_headers(stream_id, list(headers.items()))
        self.calls[stream_id] = call = Call(self, stream_id, headers)
        self.flush()
        return call

    def flush(self) -> None:
        if (data := self.h2.data_to_send()) and not self._transport.is_closing():
            self._transport.write(data)
            if self.is_congested and self._transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
                self.abort(ProtocolError("the peer has stopped reading"))

    def abort(self, failure: LinkDown) -> None:
        self._timer.cancel()
        self._transport.abort()
        while self.calls:
            self.calls.popitem()[1].end(failure)

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
        self.peer_host = (transport.get_extra_info("peername") or ("",))[0]
        with suppress(OSError):  # the peer has left already
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Set, and not negotiated: they only widen what we accept, so they can hold from the first byte.
        settings = {
            SettingCodes.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
            SettingCodes.MAX_FRAME_SIZE: FRAME_BYTES,
            SettingCodes.MAX_CONCURRENT_STREAMS: MAX_CALLS,
            SettingCodes.MAX_HEADER_LIST_SIZE: H2Connection.DEFAULT_MAX_HEADER_LIST_SIZE,
            SettingCodes.ENABLE_PUSH: 0,
        }
        self.h2.local_settings = Settings(self._on_call is None, settings)
        self.h2.max_inbound_frame_size = FRAME_BYTES
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(WINDOW_BYTES - _DEFAULT_WINDOW)
        self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.abort(LinkDown(self._cause_of_loss()))

    def data_received(self, data: bytes) -> None:
        self._silent_ticks = 0
        try:
            for event in self.h2.receive_data(data):
                if isinstance(event, events.DataReceived):
                    self._on_data(event)
                else:
                    self._on_event(event)
        except H2Error:  # its text is left out, as it may quote the header that holds the token
            self.abort(ProtocolError("the peer broke HTTP/2" if self._has_handshake else _NOT_GRPC))
        self.flush()

    def pause_writing(self) -> None:
        self.is_congested = True

    def resume_writing(self) -> None:
        self.is_congested = False
        self._resume_calls()

    def _on_data(self, event: events.DataReceived) -> None:
        if call := self.calls.get(event.stream_id):
            call.feed(event.data, event.flow_controlled_length)
        # Each call's own window bounds what waits unread, so the connection's is given back at once.
        self._uncredited += event.flow_controlled_length
        if self._uncredited >= WINDOW_BYTES // 4:
            self.h2.increment_flow_control_window(self._uncredited)
            self._uncredited = 0

    def _on_event(self, event: events.Event) -> None:
        match event:
            case events.RequestReceived(stream_id=stream_id, headers=headers) if self._on_call:
                self.calls[stream_id] = Call(self, stream_id, _as_dict(headers))
                with suppress(StreamClosedError):  # the client has cancelled it already
                    self.h2.send_headers(stream_id, [(":status", "200"), _CONTENT_TYPE])
                self._on_call(self, self.calls[stream_id])
            case events.ResponseReceived() | events.TrailersReceived() if event.stream_id in self.calls:
                if failure := _failure_in(_as_dict(event.headers)):
                    self.calls[event.stream_id].end(failure)
            case events.StreamEnded(stream_id=stream_id) if stream_id in self.calls:
                self.calls[stream_id].end(LinkDown("the peer closed the stream"))
            case events.StreamReset(stream_id=stream_id) if stream_id in self.calls:
                self.calls.pop(stream_id).end(LinkDown("the peer closed the stream"))
            case events.RemoteSettingsChanged() | events.WindowUpdated():
                self._has_handshake = True
                self._resume_calls()
            case events.ConnectionTerminated():
                self.abort(LinkDown("the peer closed the connection"))

    def _resume_calls(self) -> None:
        for call in list(self.calls.values()):
            call.resume()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
        self._silent_ticks += 1
        is_used = not all(call.is_finished for call in self.calls.values())
        self._unused_ticks = 0 if is_used else self._unused_ticks + 1
        if self._silent_ticks > DEAD_TICKS or self._unused_ticks >= UNUSED_TICKS:
            self.abort(LinkDown("the peer does not answer"))
        elif self._silent_ticks == PING_TICKS + 1:
            self.h2.ping(bytes(8))
            self.flush()

    def _cause_of_loss(self) -> str:
        return "the connection was lost" if self._has_handshake else _NOT_GRPC


def _as_dict(headers: Any) -> dict[str, str]:
    return dict(headers)


def _failure_in(headers: Mapping[str, str]) -> LinkDown | None:
    """None for the head of a reply that goes on."""
    status, message = headers.get("grpc-status"), unquote(headers.get("grpc-message", ""))
    if status is None:
        http_status = headers.get(":status", "200")
        return None if http_status == "200" else LinkDown(f"it answered with HTTP status {http_status[:3]}")
    if status == str(Status.OK.value):
        return LinkDown("the peer closed the stream")
    kind = WrongToken if status == str(Status.UNAUTHENTICATED.value) else LinkDown
    return kind(message[:1000] or f"it answered with gRPC status {status[:3]}")
