"""The HTTP listener: uvicorn, with limits on what comes before and after the app."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable, Iterator

import uvicorn
from starlette.types import ASGIApp

from hostler_common.config.certificates import renewable_context
from hostler_common.config.settings import Config
from hostler_common.errors import StartupError
from hostler_common.tasks import race, wait_for_event
from hostler_master.http.connection import Connection

IDLE_SECONDS = 75  # above the 60 s of most reverse proxies, so that they close first


class _Server(uvicorn.Server):
    def __init__(self, options: uvicorn.Config) -> None:
        super().__init__(options)
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        self.should_exit = True
        self._stopping.set()

    async def main_loop(self) -> None:
        """Ticks once a second, to renew the Date header, where uvicorn's own loop wakes ten times."""
        while not await self.on_tick(0):
            await wait_for_event(self._stopping, 1)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command owns the signals, as it must also stop the node in this process


class HttpPort:
    def __init__(
        self, config: Config, app: ASGIApp, certificate: Callable[[], ssl.SSLContext | None]
    ) -> None:
        """`certificate` gives the current context, if the config has `server.tls`."""
        host, port = address = config.server.bind
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server(
                (host, port), family=family, backlog=4096, dualstack_ipv6=host == "::"
            )
        except OSError as error:
            advice = f"cannot listen on {address} ({error.strerror}); free the port or change it"
            raise StartupError(f"{config.file}: server.bind: {advice}") from error
        protocol = type("Protocol", (Connection,), {"limits": config.limits})
        tls = renewable_context(certificate) if config.server.tls else None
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
            ssl_context_factory=(lambda *_: tls) if tls else None,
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
        self._server.stop()

    def close(self) -> None:
        self._socket.close()

    def abort(self) -> None:
        self._server.force_exit = True
        self._server.stop()
        for task in self._server.server_state.tasks:
            task.cancel()

    async def _abort_stalled_clients(self) -> None:
        """Drops connections whose clients have stopped reading, even after their request has ended."""
        while True:
            pause = min(self._limits.stall_timeout / 4, 1)
            await asyncio.sleep(pause)
            for connection in list(self._server.server_state.connections):
                if isinstance(connection, Connection):
                    connection.abort_if_stalled(pause, self._limits.stall_timeout)
                    connection.skip_tls_farewell()
