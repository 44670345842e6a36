"""Opens gRPC calls to one address of a master. The token is sent only once TLS has verified the master."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, NamedTuple

import grpc

from hostler_common.config.reloading import LiveConfig
from hostler_common.config.values import Address
from hostler_common.errors import LinkDown, WrongToken
from hostler_common.rpc.grpc_pipe import CHANNEL_OPTIONS, NODE_ID_KEY, SERVICE, GrpcPipe
from hostler_common.rpc.pipes import Pipe
from hostler_common.rpc.route_pb2 import MasterMessage
from hostler_common.rpc.token_authority import NO_TOKEN, authority_of
from hostler_node.uplink.uplink import JOIN_SECONDS

_OPTIONS = [
    *CHANNEL_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),  # so that each call has a connection of its own
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]


class _Trust(NamedTuple):
    """What a master's certificate must show."""

    name: Address
    authority: bytes | None  # None for the public ones


class _NotConnected(LinkDown):
    """The connection failed. gRPC gives the cause only as text that changes between its versions."""


class GrpcDialer:
    """Dials one address of a master, with a connection for each call, so requests never delay reports."""

    def __init__(self, named: Address, address: Address, live: LiveConfig) -> None:
        """`named` is the master as the config has it. With `cluster.tls`, its certificate must hold that."""
        self.name = f"the master at {address}"
        self._named = named
        self._address = address
        self._live = live

    def control(self, token: str) -> AbstractAsyncContextManager[Pipe]:
        return self._open("Control", token)

    def route(self, token: str, session: str) -> AbstractAsyncContextManager[Pipe]:
        return self._open("Route", token, ("session", session))

    @asynccontextmanager
    async def _open(self, method: str, token: str, *metadata: tuple[str, str]) -> AsyncIterator[Pipe]:
        trust = await self._trust(token)
        try:
            async with self._call(method, trust, ("authorization", f"Bearer {token}"), *metadata) as pipe:
                yield pipe
        except _NotConnected:
            raise await self._diagnose(trust) from None

    async def _trust(self, token: str) -> _Trust:
        if self._live.config.cluster.tls is not None:
            return _Trust(self._named, self._live.certificates.route_authority)
        derived = await asyncio.to_thread(authority_of, token)
        return _Trust(Address(derived.server_name, self._named.port), derived.authority.pem)

    @asynccontextmanager
    async def _call(self, method: str, trust: _Trust, *metadata: tuple[str, str]) -> AsyncIterator[Pipe]:
        credentials = grpc.ssl_channel_credentials(trust.authority, *self._live.certificates.route or ())
        options = [*_OPTIONS, ("grpc.default_authority", str(trust.name))]
        node_id = NODE_ID_KEY, self._live.config.cluster.node_id.encode()
        # A new channel for each attempt, so that gRPC's own long back-off never applies.
        async with grpc.aio.secure_channel(f"dns:///{self._address}", credentials, options) as channel:
            call: Any = channel.stream_stream(f"/{SERVICE}/{method}")(metadata=(node_id, *metadata))
            try:
                await _await_connection(channel, call)
                yield GrpcPipe(call)
            finally:
                call.cancel()

    async def _diagnose(self, trust: _Trust) -> LinkDown:
        """Finds why gRPC could not connect, by trying the same handshake. Nothing is sent after it."""
        context = await asyncio.to_thread(_context_for, trust)
        try:
            async with asyncio.timeout(JOIN_SECONDS):
                transport, _ = await asyncio.get_running_loop().create_connection(
                    asyncio.Protocol, *self._address, ssl=context, server_hostname=trust.name.host
                )
        except TimeoutError:
            return LinkDown(f"no answer within {JOIN_SECONDS} s")
        except ssl.SSLCertVerificationError as error:
            if self._live.config.cluster.tls is None:
                return await self._report_wrong_token()
            return LinkDown(
                f"its certificate is not trusted ({error.verify_message}); check cluster.tls.ca_file"
            )
        except (ssl.SSLError, ConnectionResetError):
            return LinkDown(
                "it did not answer in TLS; check the port, and upgrade a master from before 0.2.0"
            )
        except (OSError, UnicodeError) as error:
            number = error.errno if isinstance(error, OSError) else None
            return LinkDown(os.strerror(number).lower() if number and number > 0 else str(error))
        transport.abort()
        return LinkDown("it did not answer in gRPC; check the port")

    async def _report_wrong_token(self) -> LinkDown:
        """Lets the master list this node as refused. The peer is unverified, so it gets only the node ID."""
        try:
            async with (
                asyncio.timeout(JOIN_SECONDS),
                self._call("Control", await self._trust(NO_TOKEN)) as pipe,
            ):
                await pipe.read(MasterMessage)
        except WrongToken:
            return WrongToken("cluster.token differs from the master's")
        except (_NotConnected, TimeoutError):
            pass
        except LinkDown as error:
            return error
        return LinkDown(
            "its certificate does not come from cluster.token; check the port, "
            "or for a proxy, give its authority in cluster.tls.ca_file"
        )


async def _await_connection(channel: grpc.aio.Channel, call: Any) -> None:
    try:
        async with asyncio.timeout(JOIN_SECONDS):
            await call.wait_for_connection()
    except TimeoutError:
        raise LinkDown(f"no answer within {JOIN_SECONDS} s") from None
    except grpc.aio.AioRpcError:
        # A call that was connected, and then refused, tells its reader why.
        if channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            raise _NotConnected from None


def _context_for(trust: _Trust) -> ssl.SSLContext:
    return ssl.create_default_context(cadata=trust.authority and trust.authority.decode("ascii", "ignore"))
