"""The gRPC listener that nodes dial."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import grpc

from hostler_common.errors import LinkDown, StartupError
from hostler_common.pipes import KEEPALIVE_OPTIONS, SERVICE, GrpcPipe
from hostler_common.reloading import LiveConfig
from hostler_common.route_pb2 import Hello, NodeMessage
from hostler_master.fleet.admittance import WRONG_TOKEN, accepts_token, address_refusal
from hostler_master.fleet.sessions import NodeSessions

log = logging.getLogger("hostler.master")

Context = grpc.aio.ServicerContext[bytes, bytes]

NAME_SECONDS = 1  # how long a node with the wrong token has to say who it is

_OPTIONS = [
    *KEEPALIVE_OPTIONS,
    ("grpc.so_reuseport", 0),  # or a second master on this port would start, and share the nodes
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.max_connection_idle_ms", 5000),  # a node keeps a dead stream's socket until its collector runs
]


class NodePort:
    def __init__(self, live: LiveConfig, sessions: NodeSessions) -> None:
        self._live = live
        self._config = live.config
        self._sessions = sessions
        self._server = grpc.aio.server(options=_OPTIONS)

    async def start(self) -> None:
        handlers = {"Control": self._guarded(self._control), "Route": self._guarded(self._route)}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        address, tls = str(self._config.route_bind), self._config.cluster.tls
        try:
            if tls is None:
                self._server.add_insecure_port(address)
            else:
                self._server.add_secure_port(address, self._credentials())
        except RuntimeError as error:
            advice = "free the port or change it" + (", and check the files of cluster.tls" if tls else "")
            raise StartupError(
                f"{self._config.file}: cluster.bind: cannot listen on {address}; {advice}"
            ) from error
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(grace=1)

    def _credentials(self) -> grpc.ServerCredentials:
        """gRPC asks for the certificate at each new connection, so a reload reaches the next one."""

        def current() -> grpc.ServerCertificateConfiguration:
            files = self._live.certificates
            assert files.route_key is not None and files.route_chain is not None
            return grpc.ssl_server_certificate_configuration([(files.route_key, files.route_chain)])

        return grpc.dynamic_ssl_server_credentials(current(), current)

    async def _control(self, context: Context, host: str) -> None:
        await self._sessions.serve_control(GrpcPipe(context), host, _token(context))

    async def _route(self, context: Context, host: str) -> None:
        await self._sessions.serve_route(GrpcPipe(context), _metadata(context, "session"))

    def _guarded(self, serve: Callable[[Context, str], Awaitable[None]]) -> Any:
        async def handle(_requests: object, context: Context) -> None:
            # As in ipv4:10.0.0.7:51234, or ipv6:%5B::1%5D:51234.
            host = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
            if refusal := address_refusal(self._config, host):
                self._sessions.note_refusal(host, Hello(), refusal)
                await context.abort(grpc.StatusCode.PERMISSION_DENIED, refusal)
            if not accepts_token(self._config, _token(context)):
                self._sessions.note_refusal(host, await _claimed_hello(context), WRONG_TOKEN)
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_TOKEN)
            # Left to go with a first write that is then cancelled, gRPC would send these twice, and fail.
            await context.send_initial_metadata(())
            await serve(context, host)

        return grpc.stream_stream_rpc_method_handler(handle)


async def _claimed_hello(context: Context) -> Hello:
    with suppress(LinkDown, TimeoutError):
        async with asyncio.timeout(NAME_SECONDS):
            return (await GrpcPipe(context).read(NodeMessage)).hello
    return Hello()


def _metadata(context: Context, key: str) -> str:
    pairs: Any = context.invocation_metadata() or ()
    return next((str(value) for name, value in pairs if name == key), "")


def _token(context: Context) -> str:
    scheme, _, token = _metadata(context, "authorization").partition(" ")
    return token if scheme == "Bearer" else ""
