"""The gRPC listener that nodes dial. It always speaks TLS."""

import asyncio
from typing import Any
from urllib.parse import unquote

import grpc

from hostler_common.config.certificates import KeyPair
from hostler_common.config.reloading import LiveConfig
from hostler_common.errors import StartupError
from hostler_common.rpc.grpc_pipe import CHANNEL_OPTIONS, NODE_ID_KEY, SERVICE, GrpcPipe
from hostler_common.rpc.route_pb2 import Hello
from hostler_common.rpc.token_authority import NO_TOKEN, authority_of
from hostler_master.fleet.admission import WRONG_TOKEN, accepts_token, address_refusal
from hostler_master.fleet.sessions import MAX_NODES, NodeSessions

Context = grpc.aio.ServicerContext[bytes, bytes]

_OPTIONS = [
    *CHANNEL_OPTIONS,
    ("grpc.so_reuseport", 0),  # or a second master on this port would start, and share the nodes
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.max_connection_idle_ms", 5000),
    ("grpc.server_handshake_timeout_ms", 10_000),
    # After a restart, every node dials at once.
    ("grpc.server.max_pending_requests", 2 * MAX_NODES),
    ("grpc.server.max_pending_requests_hard_limit", 4 * MAX_NODES),
]


class NodePort:
    """Owns the gRPC server, from `start` to `stop`. It reads no message before it has checked the token."""

    def __init__(self, live: LiveConfig, sessions: NodeSessions) -> None:
        self._live = live
        self._config = live.config
        self._sessions = sessions
        self._server = grpc.aio.server(options=_OPTIONS)
        self._served: tuple[KeyPair | None, list[str]] | None = None

    async def start(self) -> None:
        handlers: dict[str, Any] = {
            "Control": grpc.stream_stream_rpc_method_handler(self._control),
            "Route": grpc.stream_stream_rpc_method_handler(self._route),
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        address, first = self._config.route_bind, await asyncio.to_thread(self._new_certificates)
        assert first is not None
        try:
            self._server.add_secure_port(
                str(address), grpc.dynamic_ssl_server_credentials(first, self._new_certificates)
            )
        except RuntimeError as error:
            advice = f"cannot listen on {address}; free the port or change it"
            raise StartupError(f"{self._config.file}: cluster.bind: {advice}") from error
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(grace=1)

    def _new_certificates(self) -> Any:
        """Returns the certificates if a reload has changed them, and otherwise None.

        gRPC calls this from a thread of its own, at each connection. It then picks the certificate that
        holds the name which the node asks for, or else the first.
        """
        given, tokens = wanted = self._live.certificates.route, self._config.cluster.token
        if wanted == self._served:
            return None
        self._served = wanted
        issued = (authority_of(token).issue() for token in (NO_TOKEN, *tokens))
        return grpc.ssl_server_certificate_configuration([*filter(None, [given]), *issued])

    async def _control(self, _: object, context: Context) -> None:
        host, token = await self._admit(context)
        await self._sessions.serve_control(GrpcPipe(context), host, token)

    async def _route(self, _: object, context: Context) -> None:
        await self._admit(context)
        await self._sessions.serve_route(GrpcPipe(context), _metadata(context, "session"))

    async def _admit(self, context: Context) -> tuple[str, str]:
        """Returns the caller's address and token, or ends the call."""
        # gRPC gives ipv4:10.0.0.7:51234, or ipv6:%5B::1%5D:51234.
        host = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
        scheme, _, token = _metadata(context, "authorization").partition(" ")
        if refusal := address_refusal(self._config, host):
            self._sessions.note_refusal(host, Hello(), refusal)
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, refusal)
        if scheme != "Bearer" or not accepts_token(self._config, token):
            self._sessions.note_refusal(host, Hello(node_id=_metadata(context, NODE_ID_KEY)), WRONG_TOKEN)
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_TOKEN)
        # Left to go with a first write that is then cancelled, gRPC would send these twice, and fail.
        await context.send_initial_metadata(())
        return host, token


def _metadata(context: Context, key: str) -> str:
    pairs: Any = context.invocation_metadata() or ()
    value = next((value for name, value in pairs if name == key), "")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
