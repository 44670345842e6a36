"""Opens gRPC calls to one address of a master."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from hostler_common.config import Address
from hostler_common.errors import LinkDown
from hostler_common.grpc_calls import Connection
from hostler_common.pipes import SERVICE, Pipe
from hostler_common.reloading import LiveConfig
from hostler_node.uplink.uplink import JOIN_SECONDS


class GrpcDialer:
    """Each call has a connection of its own, so that requests cannot hold up reports."""

    def __init__(self, named: Address, address: Address, live: LiveConfig) -> None:
        """`named` is the master as the config has it, which is the name that its certificate must hold."""
        self.name = f"the master at {address}"
        self._named = named
        self._address = address
        self._live = live

    def control(self, token: str) -> AbstractAsyncContextManager[Pipe]:
        return self._open("Control", token)

    def route(self, token: str, session: str) -> AbstractAsyncContextManager[Pipe]:
        return self._open("Route", token, session=session)

    @asynccontextmanager
    async def _open(self, method: str, token: str, **metadata: str) -> AsyncIterator[Pipe]:
        tls = self._live.certificates.route
        connection = await self._connect(tls)
        try:
            headers = {"authorization": f"Bearer {token}", **metadata}
            yield connection.open_call(
                "https" if tls else "http", str(self._named), f"/{SERVICE}/{method}", headers
            )
        finally:
            connection.abort(LinkDown("the stream has ended"))

    async def _connect(self, tls: ssl.SSLContext | None) -> Connection:
        try:
            async with asyncio.timeout(JOIN_SECONDS):
                _, connection = await asyncio.get_running_loop().create_connection(
                    Connection, *self._address, ssl=tls, server_hostname=self._named.host if tls else None
                )
        except TimeoutError:
            raise LinkDown(f"no answer within {JOIN_SECONDS} s") from None
        except (OSError, UnicodeError) as error:
            raise LinkDown(_cause(error)) from error
        return connection


def _cause(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}); check cluster.tls.ca_file"
    if isinstance(error, ssl.SSLError | ConnectionResetError):
        return "the TLS handshake failed; check that the master has cluster.tls"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return str(error)
