"""One client's connection: uvicorn's HTTP/1 protocol, with limits and with what real clients need of it."""

import asyncio
import contextlib
import socket
import struct
from functools import partial
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from hostler_common.config.settings import Limits
from hostler_master.http.request import BODY_HAS_ARRIVED

MAX_HEAD_BYTES = 64 * 1024


class Connection(HttpToolsProtocol):
    """One client's connection.

    Left alone, uvicorn would wait for a request's headers forever, and keep any amount of them.

    It would also drop the body of a request that offers an upgrade, and send chunks to an HTTP/1.0 client.
    """

    limits: Limits
    _head_bytes: int | None = None  # None outside a head
    _timer: asyncio.TimerHandle | None = None
    _unsent = 0  # at the last look
    _stalled_seconds = 0.0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._timer = self.loop.call_later(self.limits.read_timeout, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        # After a reset, uvicorn leaves this timer running, and it would keep the last request in memory.
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._parse(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response("The request's headers are over 64 KiB.")
        # With no request running, these bytes were part of a head or of a refused body.
        if self._timer is None and (self.cycle is None or self.cycle.response_complete):
            self._timer = self.loop.call_later(self.limits.read_timeout, self.transport.abort)

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if len(self.url) + sum([len(name) + len(value) for name, value in self.headers]) > MAX_HEAD_BYTES:
            raise ValueError("the headers are too large")  # the parser turns this into a 400
        self._head_bytes = None
        self._stop_timer()
        if self.parser.get_method() == b"CONNECT":
            raise ValueError("this is no proxy")
        if self.parser.should_upgrade():
            return  # `_parse` goes over it again, without the offer
        super().on_headers_complete()
        if self.scope["http_version"] == "1.0":
            self.cycle.send = partial(_send_unchunked, self.cycle)  # type: ignore[method-assign]

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self.scope[BODY_HAS_ARRIVED] = True  # type: ignore[literal-required]
            super().on_message_complete()

    def resume_writing(self) -> None:
        self._stalled_seconds = 0
        super().resume_writing()

    def abort_if_stalled(self, seconds_passed: float, limit: float) -> None:
        """Resets a connection whose client has stopped reading.

        Closing would wait for the client to read. A reset also frees the kernel's buffer.
        """
        unsent, earlier = self.transport.get_write_buffer_size(), self._unsent
        self._stalled_seconds = self._stalled_seconds + seconds_passed if 0 < earlier <= unsent else 0
        self._unsent = unsent
        if self._stalled_seconds >= limit:
            with contextlib.suppress(OSError, AttributeError):
                linger = struct.pack("ii", 1, 0)
                self.transport.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, linger
                )
            self.transport.abort()

    def skip_tls_farewell(self) -> None:
        """Ends the wait for a client's TLS close_notify.

        A closing TLS connection waits 30 s for an answer that an idle client never sends.

        That would hold up a stop. Ending our reading ends the wait, and what we wrote is still delivered.
        """
        if self.scheme == "https" and self.transport.is_closing() and not self._unsent:
            with (
                contextlib.suppress(OSError, AttributeError),
                self.transport.get_extra_info("socket").dup() as copy,
            ):
                copy.shutdown(socket.SHUT_RD)

    def _parse(self, data: bytes) -> None:
        """Parses bytes, and ignores any offer to upgrade, such as the h2c of Java and curl.

        The parser stops at the head of such a request, so a new one is given that head without the offer.
        """
        unparsed: list[bytes | memoryview] = [data]  # the last is parsed first
        while unparsed:
            piece = unparsed.pop()
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                unparsed += [memoryview(piece)[upgrade.args[0] :], self._head_without_upgrade()]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own has
            except httptools.HttpParserError:
                self.logger.warning("Invalid HTTP request received.")
                self.send_400_response("Invalid HTTP request received.")
                return

    def _head_without_upgrade(self) -> bytes:
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        fields = [b"%s: %s\r\n" % (name, value) for name, value in self.headers if name != b"upgrade"]
        return b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, b"".join(fields))

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


async def _send_unchunked(cycle: RequestResponseCycle, message: Any) -> None:
    """Sends a reply to an HTTP/1.0 client, which nginx is by default, without chunks.

    A stream ends when its connection closes.
    """
    if message["type"] == "http.response.body":
        cycle.expected_content_length = len(message["body"])
    elif all(name != b"content-length" for name, _ in message["headers"]):
        cycle.chunked_encoding = False
    await RequestResponseCycle.send(cycle, message)
