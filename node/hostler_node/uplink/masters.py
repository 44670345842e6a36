"""Finds every master that the config names, and keeps an uplink to each over gRPC."""

import asyncio
import logging
import secrets
import socket
from contextlib import suppress

from hostler_common import __version__
from hostler_common.config.reloading import LiveConfig
from hostler_common.config.values import Address
from hostler_common.errors import LinkDown
from hostler_common.rpc.pipes import ROUTE_VERSION
from hostler_common.rpc.route_pb2 import Hello, MasterMessage
from hostler_common.tasks import Tasks
from hostler_node.node import Node
from hostler_node.uplink.dialer import GrpcDialer
from hostler_node.uplink.health import mark_joined
from hostler_node.uplink.uplink import JOIN_SECONDS, JoinedMasters, Uplink, greet

log = logging.getLogger("hostler.node")

RESOLVE_SECONDS = 2


async def ask_to_join(address: Address, live: LiveConfig) -> MasterMessage:
    """Returns the master's answer to a node with this config, and leaves. Raises LinkDown."""
    cluster = live.config.cluster
    hello = Hello(
        route_version=ROUTE_VERSION,
        node_id=cluster.node_id,
        instance=secrets.token_hex(8),
        version=__version__,
        only_checks=True,
    )
    try:
        async with (
            asyncio.timeout(JOIN_SECONDS),
            GrpcDialer(address, address, live).control(cluster.token[0]) as control,
        ):
            return await greet(control, hello)
    except TimeoutError:
        raise LinkDown(f"no answer within {JOIN_SECONDS} s") from None


class Masters:
    """Owns one uplink for each address that the masters' names resolve to."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._joined = JoinedMasters()
        self._uplinks: dict[Address, tuple[Uplink, asyncio.Task[None]]] = {}
        self._unresolved: set[Address] = set()
        self._resolving = Tasks()
        self._running = Tasks()

    def start(self) -> None:
        self._resolving.keep_running(self._follow_names)

    async def released(self) -> None:
        """Returns once no master has a request on this stopping node."""
        await self._resolving.close()
        self._drop_unjoined(keep={})
        await self._running.join()

    async def close(self) -> None:
        await self._resolving.close()
        await self._running.close()
        await asyncio.to_thread(mark_joined, self._node.config, False)

    async def _follow_names(self) -> None:
        config = self._node.config
        while True:
            names = config.masters  # a reload may change them while they are resolved
            found = await asyncio.gather(*map(self._resolve, names))
            wanted = {address: named for named, group in zip(names, found, strict=True) for address in group}
            self._drop_unjoined(keep=wanted)
            for address in wanted.keys() - self._uplinks.keys():
                dialer = GrpcDialer(wanted[address], address, self._node.live)
                uplink = Uplink(self._node, dialer, self._joined)
                self._uplinks[address] = uplink, self._running.keep_running(uplink.run)
            await asyncio.sleep(RESOLVE_SECONDS if self._joined else 0.5)
            await asyncio.to_thread(mark_joined, config, bool(self._joined))

    def _drop_unjoined(self, keep: dict[Address, Address]) -> None:
        """Ends the uplinks that are finished, or that are neither joined nor named any longer."""
        for address, (uplink, task) in list(self._uplinks.items()):
            if task.done() or (address not in keep and not uplink.is_joined):
                task.cancel()
                del self._uplinks[address]

    async def _resolve(self, named: Address) -> list[Address]:
        with suppress(OSError, UnicodeError):
            records = await asyncio.get_running_loop().getaddrinfo(
                named.host, named.port, type=socket.SOCK_STREAM
            )
            self._unresolved.discard(named)
            return [Address(str(record[4][0]), named.port) for record in records]
        if named not in self._unresolved:
            self._unresolved.add(named)
            log.warning("cannot resolve the master's name %s, and will keep trying", named.host)
        return []
