"""The master's parts below HTTP, and the tasks that keep them current."""

import asyncio
import time

from hostler_common.config import Config
from hostler_common.tasks import Tasks
from hostler_master.fleet.port import NodePort
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.sessions import NodeSessions
from hostler_master.routing.directory import Directory
from hostler_master.routing.dispatch import Dispatcher
from hostler_master.status.cluster_status import ClusterStatus
from hostler_master.status.metrics import Metrics
from hostler_master.store.store import Store


class Master:
    def __init__(self, config: Config, store: Store, stopping: asyncio.Event) -> None:
        self.config = config
        self.stopping = stopping
        self.registry = Registry(time.monotonic)
        self.directory = Directory(store, self.registry)
        self.sessions = NodeSessions(self.registry)
        self.dispatcher = Dispatcher(self.registry, self.directory)
        self.status = ClusterStatus(self.registry, self.directory)
        self.metrics = Metrics()
        self._store = store
        self._port = NodePort(config, self.sessions) if config.cluster.role == "master" else None
        self._tasks = Tasks()

    async def start(self) -> None:
        await self.directory.load()
        if self._port is not None:
            await self._port.start()
        self._tasks.spawn(self.directory.run())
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
            await asyncio.sleep(60)
            for node_id in self.registry.drop_long_gone():
                self.metrics.drop_node(node_id)
