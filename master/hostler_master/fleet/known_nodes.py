"""Remembers which nodes have joined, so that one which is down while the master restarts is still shown."""

import asyncio
from collections.abc import Iterable
from functools import partial

from hostler_master.fleet.peer_masters import LONG_GONE_SECONDS
from hostler_master.fleet.registry import Registry
from hostler_master.store import node_table
from hostler_master.store.client import StoreClient
from hostler_master.store.node_table import KnownNode
from hostler_master.store.store import Store

REVIEW_SECONDS = 5  # for the end of an outage, and for nodes that have become long gone
GATHER_SECONDS = 0.1  # nodes join in crowds after a restart
MAX_VERSION = 64


class KnownNodes:
    """Owns this master's copy of the table. Only listings read it: no ID or placement depends on it."""

    def __init__(self, registry: Registry, store: Store) -> None:
        self._registry = registry
        self._client = StoreClient(store, "the nodes that join are saved later")
        self._offers_version = 0  # The registry raises its own whenever a node joins.
        self._saved: dict[str, KnownNode] = {}
        self._expected: dict[str, KnownNode] = {}  # known at the start, and not heard of since

    async def load(self, holders: Iterable[str]) -> None:
        """Reads the table. `holders` are the ledger's nodes, which an older store has in its place."""
        self._saved = {node.node_id: node for node in await self._client.run(node_table.read)}
        self._expected = {node_id: KnownNode(node_id) for node_id in holders} | self._saved

    def missing(self) -> dict[str, KnownNode]:
        """Returns the nodes that have joined no master since this one started, until they are long gone."""
        registry = self._registry
        self._expected = {
            node_id: node
            for node_id, node in self._expected.items()
            if node_id not in registry.nodes and registry.uptime <= LONG_GONE_SECONDS
        }
        elsewhere = registry.peers.elsewhere
        return {node_id: node for node_id, node in self._expected.items() if node_id not in elsewhere}

    async def run(self) -> None:
        await self._client.poll(self._save, REVIEW_SECONDS, wait=self._wait_for_a_join)

    def close(self) -> None:
        self._client.close()

    async def _wait_for_a_join(self, seconds: float) -> None:
        registry = self._registry
        await asyncio.sleep(GATHER_SECONDS)
        await registry.changes.wait_until(lambda: registry.offers_version != self._offers_version, seconds)
        self._offers_version = registry.offers_version

    async def _save(self) -> None:
        nodes = self._registry.nodes
        known = {*self.missing(), *nodes, *self._registry.peers.elsewhere}
        gone = self._saved.keys() - known
        present = (
            KnownNode(
                node_id,
                connection.address,
                "".join(filter(str.isprintable, connection.version[:MAX_VERSION])),
            )
            for node_id, connection in nodes.items()
            if connection.address != "local"
        )
        joined = {node.node_id: node for node in present if node != self._saved.get(node.node_id)}
        if joined or gone:
            await self._client.run(partial(node_table.change, joined=joined.values(), gone=gone))
            self._saved = {name: node for name, node in self._saved.items() if name not in gone} | joined
