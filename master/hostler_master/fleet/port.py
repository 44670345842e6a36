"""The gRPC listener that nodes dial."""

import asyncio
import errno
import socket
from contextlib import suppress
from weakref import WeakSet

from hostler_common.certificates import renewable_context
from hostler_common.config import Address
from hostler_common.errors import LinkDown, StartupError
from hostler_common.grpc_calls import Call, Connection, Status
from hostler_common.pipes import SERVICE
from hostler_common.reloading import LiveConfig
from hostler_common.route_pb2 import Hello, NodeMessage
from hostler_common.tasks import Tasks
from hostler_master.fleet.admittance import WRONG_TOKEN, accepts_token, address_refusal
from hostler_master.fleet.sessions import NodeSessions

NAME_SECONDS = 1  # how long a node with the wrong token has to say who it is
BACKLOG = 4096  # after a restart, every node dials at once


class NodePort:
    """Owns the listeners, their connections, and a task for each call, from `start` to `stop`."""

    def __init__(self, live: LiveConfig, sessions: NodeSessions) -> None:
        self._live = live
        self._config = live.config
        self._sessions = sessions
        self._servers: list[asyncio.Server] = []
        self._connections: WeakSet[Connection] = WeakSet()
        self._calls = Tasks()

    async def start(self) -> None:
        address, live = self._config.route_bind, self._live
        tls = renewable_context(lambda: live.certificates.route) if live.certificates.route else None
        try:
            listeners = await asyncio.to_thread(_listen, address)
        except OSError as error:
            advice = f"cannot listen on {address} ({error.strerror}); free the port or change it"
            raise StartupError(f"{self._config.file}: cluster.bind: {advice}") from error
        loop = asyncio.get_running_loop()
        for listener in listeners:
            self._servers.append(
                await loop.create_server(self._accept, sock=listener, ssl=tls, backlog=BACKLOG)
            )

    async def stop(self) -> None:
        for server in self._servers:
            server.close()
        for connection in list(self._connections):
            connection.abort(LinkDown("the master is stopping"))
        await self._calls.close()

    def _accept(self) -> Connection:
        return Connection(self._on_call)

    def _on_call(self, connection: Connection, call: Call) -> None:
        self._connections.add(connection)
        self._calls.spawn(self._answer(call, connection.peer_host))

    async def _answer(self, call: Call, host: str) -> None:
        outcome = Status.OK, ""
        try:
            outcome = await self._serve(call, host)
        finally:
            call.finish(*outcome)

    async def _serve(self, call: Call, host: str) -> tuple[Status, str]:
        scheme, _, token = call.headers.get("authorization", "").partition(" ")
        if refusal := address_refusal(self._config, host):
            self._sessions.note_refusal(host, Hello(), refusal)
            return Status.PERMISSION_DENIED, refusal
        if scheme != "Bearer" or not accepts_token(self._config, token):
            self._sessions.note_refusal(host, await _claimed_hello(call), WRONG_TOKEN)
            return Status.UNAUTHENTICATED, WRONG_TOKEN
        if (path := call.headers.get(":path")) == f"/{SERVICE}/Control":
            await self._sessions.serve_control(call, host, token)
        elif path == f"/{SERVICE}/Route":
            await self._sessions.serve_route(call, call.headers.get("session", ""))
        else:
            return Status.UNIMPLEMENTED, "there is no such method"
        return Status.OK, ""


def _listen(address: Address) -> list[socket.socket]:
    """On each address of the name. As is usual for gRPC, either wildcard stands for both families."""
    host = None if address.host in ("0.0.0.0", "::") else address.host
    found = socket.getaddrinfo(host, address.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    listeners = []
    for place, (family, _, _, _, where) in enumerate(unique := list(dict.fromkeys(found)), 1):
        try:
            listeners.append(socket.create_server(where, family=family, backlog=BACKLOG))
        except OSError as error:
            lacks_family = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
            if not lacks_family or (place == len(unique) and not listeners):
                raise
    return listeners


async def _claimed_hello(call: Call) -> Hello:
    with suppress(LinkDown, TimeoutError):
        async with asyncio.timeout(NAME_SECONDS):
            return (await call.read(NodeMessage)).hello
    return Hello()
