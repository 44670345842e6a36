"""The HTTP listener: uvicorn, with limits on what comes before and after the app."""

import asyncio
import contextlib
import logging
import socket
import ssl
import struct
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from hostler_common.config import Limits
from hostler_common.errors import StartupError
from hostler_common.reloading import LiveConfig
from hostler_common.tasks import race
from hostler_master.http.request import BODY_HAS_ARRIVED

MAX_HEAD_BYTES = 64 * 1024
IDLE_SECONDS = 75  # above the 60 s of most reverse proxies, so that they close first


class _BoundedProtocol(HttpToolsProtocol):
    """uvicorn would wait for a request's headers forever, and keep any amount of them."""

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
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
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
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self.scope[BODY_HAS_ARRIVED] = True  # type: ignore[literal-required]
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._stalled_seconds = 0
        super().resume_writing()

    def abort_if_stalled(self, seconds_passed: float, limit: float) -> None:
        """Closing would wait for the client to read. A reset also frees the kernel's buffer."""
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
        """A closing TLS connection waits 30 s for an answer that an idle client never sends.

        That would hold up a stop. Ending our reading ends the wait, and what we wrote is still delivered.
        """
        if self.scheme == "https" and self.transport.is_closing() and not self._unsent:
            with (
                contextlib.suppress(OSError, AttributeError),
                self.transport.get_extra_info("socket").dup() as copy,
            ):
                copy.shutdown(socket.SHUT_RD)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command owns the signals, as it must also stop the node in this process


def _renewable_context(live: LiveConfig) -> ssl.SSLContext:
    """Each handshake switches to the certificate of the last reload, whether or not it names a server."""

    def use_current(connection: Any, *_: object) -> None:
        connection.context = live.certificates.http

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.sni_callback = use_current
    return context


class HttpPort:
    def __init__(self, live: LiveConfig, app: ASGIApp) -> None:
        config = live.config
        host, port = address = config.server.bind
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server(
                (host, port), family=family, backlog=4096, dualstack_ipv6=host == "::"
            )
        except OSError as error:
            advice = f"cannot listen on {address} ({error.strerror}); free the port or change it"
            raise StartupError(f"{config.file}: server.bind: {advice}") from error
        protocol = type("Protocol", (_BoundedProtocol,), {"limits": config.limits})
        options = uvicorn.Config(
            app,
            http=protocol,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,  # CIDRs apply to the socket's peer, whatever a header claims
            server_header=False,
            backlog=4096,
            timeout_keep_alive=IDLE_SECONDS,
            ssl_context_factory=(lambda *_: _renewable_context(live)) if config.server.tls else None,
        )
        self._server = _Server(options)
        self._limits = config.limits
        # The gate logs its own failures, and leaves a reply unfinished on purpose, to drop the connection.
        logging.getLogger("uvicorn.error").addFilter(
            lambda record: "ASGI callable returned" not in str(record.msg)
        )

    async def serve(self) -> None:
        """Returns after `stop`, once running requests have ended."""
        await race(self._server.serve([self._socket]), self._abort_stalled_clients())

    def stop(self) -> None:
        self._server.should_exit = True

    def abort(self) -> None:
        self._server.should_exit = self._server.force_exit = True
        for task in self._server.server_state.tasks:
            task.cancel()

    async def _abort_stalled_clients(self) -> None:
        """By connection and not by request, as the end of a reply can stall after its request is over."""
        while True:
            pause = min(self._limits.stall_timeout / 4, 1)
            await asyncio.sleep(pause)
            for connection in list(self._server.server_state.connections):
                if isinstance(connection, _BoundedProtocol):
                    connection.abort_if_stalled(pause, self._limits.stall_timeout)
                    connection.skip_tls_farewell()
