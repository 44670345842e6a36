"""Sends published ranking data to nodes. A node merges the updates, and the master stores the result."""

import asyncio
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from hostler_common.errors import HostlerError
from hostler_common.rpc import route_pb2
from hostler_common.rpc.selection import MAX_LEARNED_BYTES
from hostler_common.tasks import Tasks
from hostler_master.fleet.replicas import NodeConnection
from hostler_master.learning.inbox import as_line
from hostler_master.learning.lesson_cache import LessonCache
from hostler_master.routing.node_request import ask_node
from hostler_master.store import learning

log = logging.getLogger("hostler.master")

WAIT_SECONDS = 3  # after that, a question is ranked with what its node has
SEND_SECONDS = 60
RETRY_SECONDS = 10
MAX_SENDING = 4


@dataclass
class _NodeProgress:
    """What one connection of one node holds of one subject."""

    revision: int = 0
    sending: asyncio.Task[None] | None = None
    began: float = 0
    error: str = ""


class LearningSync:
    """Owns the tasks that send. A node is sent a subject only once it has been asked to rank its tools."""

    def __init__(self, cache: LessonCache) -> None:
        self._cache = cache
        self._progress: dict[tuple[NodeConnection, str], _NodeProgress] = {}
        self._room = asyncio.Semaphore(MAX_SENDING)
        self._tasks = Tasks()

    async def prepare(self, node: NodeConnection, subjects: Collection[str]) -> None:
        """Waits only if the node is behind: when it is new, or in the moment after a step."""
        progresses = {
            subject: self._progress.setdefault((node, subject), _NodeProgress()) for subject in subjects
        }
        for subject, progress in progresses.items():
            self._send_if_behind(node, subject, progress)
        for progress in progresses.values():
            if progress.sending is not None and not progress.error:
                await asyncio.wait(
                    [progress.sending], timeout=progress.began + WAIT_SECONDS - time.monotonic()
                )

    def follow(self) -> None:
        """Sends newly published data to the nodes that are behind, ahead of their next question."""
        self._progress = {
            place: progress for place, progress in self._progress.items() if place[0].departed_at is None
        }
        for (node, subject), progress in self._progress.items():
            self._send_if_behind(node, subject, progress)

    def errors(self) -> dict[str, str]:
        """Returns why data could not be sent, by toolset or model."""
        return {
            subject: progress.error for (_, subject), progress in self._progress.items() if progress.error
        }

    async def close(self) -> None:
        await self._tasks.close()

    def _send_if_behind(self, node: NodeConnection, name: str, progress: _NodeProgress) -> None:
        subject = self._cache.subjects.get(name)
        if subject is None or subject.published <= progress.revision or progress.sending is not None:
            return
        was_reset = not subject.lessons
        has_waited = was_reset or time.monotonic() >= progress.began + RETRY_SECONDS
        if not self._cache.store.error and (has_waited or not progress.error):
            progress.began = time.monotonic()
            progress.sending = self._tasks.spawn(self._send(node, name, subject.published, progress))

    async def _send(self, node: NodeConnection, name: str, wanted: int, progress: _NodeProgress) -> None:
        try:
            async with self._room, asyncio.timeout(SEND_SECONDS):
                revision, last, lines = await self._cache.store.run(
                    partial(learning.read_published, name=name)
                )
                request = route_pb2.Request(
                    local_id=name, set_learned=route_pb2.SetLearned(revision=max(revision, wanted))
                )
                merged = as_line(await ask_node(node, request, MAX_LEARNED_BYTES, lines))
                progress.revision, progress.error = request.set_learned.revision, ""
                if merged:
                    await self._cache.store.run(
                        partial(learning.replace_with_merged, name=name, last=last, line=merged)
                    )
        except (HostlerError, TimeoutError) as error:
            cause = str(error) or f"no answer within {SEND_SECONDS} s"
            message = f"could not send the latest ranking data for {name} to node {node.node_id}: {cause}"
            if progress.revision < wanted and message != progress.error:
                log.warning("%s", message)
                progress.error = message
        finally:
            progress.sending = None
