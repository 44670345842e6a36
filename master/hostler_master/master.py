"""The master's parts below HTTP, and the tasks that keep them current."""

import asyncio
import time
from collections.abc import Callable

from hostler_common.config import Config
from hostler_common.tasks import Tasks
from hostler_master.fleet.port import NodePort
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.sessions import NodeSessions
from hostler_master.routing.directory import Directory
from hostler_master.routing.dispatch import Dispatcher
from hostler_master.routing.placement import Placement
from hostler_master.routing.resolver import Resolver
from hostler_master.routing.tool_homes import ToolHomes
from hostler_master.status.cluster_status import ClusterStatus
from hostler_master.status.metrics import Metrics
from hostler_master.store.store import Store

PRUNE_SECONDS = 2


class Master:
    """Builds the parts, and owns their background tasks from `start` to `close`. The API calls the parts."""

    def __init__(
        self,
        config: Config,
        store: Store,
        stopping: asyncio.Event,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.config = config
        self.stopping = stopping
        self.registry = Registry(clock)
        self.sessions = NodeSessions(self.registry)
        self.directory = Directory(store, self.registry)
        self.resolver = Resolver(self.registry, self.directory)
        self._homes = ToolHomes(self.directory)
        self.placement = Placement(self.registry, self.resolver, self._homes)
        self.dispatcher = Dispatcher(self.resolver, self.placement, clock)
        self.status = ClusterStatus(self.registry, self.directory, self._homes)
        self.metrics = Metrics()
        self._store = store
        self._port = NodePort(config, self.sessions) if config.cluster.role == "master" else None
        self._tasks = Tasks()

    async def start(self) -> None:
        await self.directory.load()
        if self._port is not None:
            await self._port.start()
        self._tasks.spawn(self.directory.run())
        self._tasks.spawn(self._homes.save_after_outages())
        self._tasks.spawn(self.sessions.sweep())
        self._tasks.spawn(self._drop_long_gone())

    async def close(self) -> None:
        await self._tasks.close()
        self.sessions.close()
        if self._port is not None:
            await self._port.stop()
        await asyncio.to_thread(self._store.close)

    async def _drop_long_gone(self) -> None:
        while True:
            await asyncio.sleep(PRUNE_SECONDS)
            for node_id in self.registry.drop_long_gone():
                self.metrics.drop_node(node_id)
