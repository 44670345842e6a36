"""The master's part in learning, as the API sees it."""

import time
from collections.abc import Iterable
from functools import partial

from hostler_common.config.settings import Ranking
from hostler_common.rpc import route_pb2
from hostler_common.rpc.operations import tool_client
from hostler_common.tasks import Tasks
from hostler_master.fleet.replicas import NodeConnection, Replica
from hostler_master.learning.lesson_cache import LessonCache
from hostler_master.learning.sync import LearningSync
from hostler_master.store.store import Store


class Learning:
    """Builds the parts, and owns their task from `start` to `close`."""

    def __init__(self, store: Store, options: Ranking) -> None:
        self.cache = LessonCache(store, options)
        self.sync = LearningSync(self.cache)
        self._options = options
        self._tasks = Tasks()

    async def start(self) -> None:
        """Loads what was learned, and starts polling the store. Raises StoreError."""
        await self.cache.catch_up()
        self._tasks.keep_running(partial(self.cache.run, self.sync.follow))

    async def close(self) -> None:
        await self._tasks.close()
        await self.sync.close()
        await self.cache.close()

    def is_on_for(self, node: NodeConnection) -> bool:
        return self._options.learn or node.snapshot.learns

    async def prepare(self, request: route_pb2.Request, replica: Replica) -> None:
        """Brings a node's ranking data up to date, before each attempt at a request that ranks."""
        tool_client(request).learns = learns = self.is_on_for(replica.node)
        if learns:
            await self.sync.prepare(replica.node, _subjects_of(replica))

    def take(self, key: str, replica: Replica, lessons: Iterable[route_pb2.Lesson]) -> None:
        for lesson in lessons:
            if self.is_on_for(replica.node) and lesson.subject in _subjects_of(replica):
                self.cache.inbox.add(key, lesson, time.time())


def _subjects_of(replica: Replica) -> set[str]:
    return {replica.report.local_id, *replica.report.toolsets}
