"""A master in the test's own process, with a clock that the test moves and nodes that it joins by hand."""

import asyncio
from contextlib import asynccontextmanager

from hostler_common.config.file import read_config
from hostler_common.config.reloading import LiveConfig
from hostler_common.rpc import route_pb2
from hostler_master.fleet.replicas import NodeConnection
from hostler_master.master import Master
from hostler_master.routing.job import Job
from hostler_master.routing.record import RequestRecord
from hostler_master.store.store import Store


class Embedded(Master):
    now = 0.0

    def __init__(self, folder):
        (folder / "config.yaml").write_text("logging: {level: info}")
        config = read_config(folder / "config.yaml").require_config()
        super().__init__(LiveConfig(config), Store(config), asyncio.Event(), lambda: self.now)

    async def join(self, node_id, **report):
        """A node with one model, M, whose MCP is on unless the report says otherwise."""
        model = route_pb2.Model(**{"local_id": "M", "identity": "i", "weights": "w", "mcp": True, **report})
        node = NodeConnection(node_id, "", "", "", route_pb2.Snapshot(models=[model]))
        self.registry.join(node)
        await self.ledger_cache.caught_up()
        return node

    async def place(self, operation, **options):
        """The node that a request for M would go to."""
        request = route_pb2.Request(**{operation: {}}, public_id="M")
        _, replica = await self.picker.place(Job(RequestRecord("", "", "", 0), request, **options))
        return replica.node.node_id


@asynccontextmanager
async def embedded_master(folder):
    master = Embedded(folder)
    try:
        await master.start()
        yield master
    finally:
        await master.close()
