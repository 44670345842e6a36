"""Sends what has been published to the nodes that rank with it, and stores it as they fold it."""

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
from hostler_master.fleet.replicas import Member
from hostler_master.learning.inbox import as_line
from hostler_master.learning.lesson_book import LessonBook
from hostler_master.routing.node_request import ask_node
from hostler_master.store import learning

log = logging.getLogger("hostler.master")

WAIT_SECONDS = 3  # after that, a question is ranked with what its node has
SEND_SECONDS = 60
RETRY_SECONDS = 10
MAX_SENDING = 4


@dataclass
class _Pupil:
    """What one connection of one node holds of one subject."""

    revision: int = 0
    sending: asyncio.Task[None] | None = None
    began: float = 0
    error: str = ""


class Teacher:
    """Owns the tasks that send. A node is sent a subject only once it has been asked to rank its tools."""

    def __init__(self, book: LessonBook) -> None:
        self._book = book
        self._pupils: dict[tuple[Member, str], _Pupil] = {}
        self._room = asyncio.Semaphore(MAX_SENDING)
        self._tasks = Tasks()

    async def prepare(self, member: Member, subjects: Collection[str]) -> None:
        """Waits only if the node is behind: when it is new, or in the moment after a step."""
        pupils = {subject: self._pupils.setdefault((member, subject), _Pupil()) for subject in subjects}
        for subject, pupil in pupils.items():
            self._send_if_behind(member, subject, pupil)
        for pupil in pupils.values():
            if pupil.sending is not None and not pupil.error:
                await asyncio.wait([pupil.sending], timeout=pupil.began + WAIT_SECONDS - time.monotonic())

    def follow(self) -> None:
        """So that a step reaches nodes before their next question does."""
        self._pupils = {place: pupil for place, pupil in self._pupils.items() if place[0].departed_at is None}
        for (member, subject), pupil in self._pupils.items():
            self._send_if_behind(member, subject, pupil)

    def errors(self) -> dict[str, str]:
        """By subject."""
        return {subject: pupil.error for (_, subject), pupil in self._pupils.items() if pupil.error}

    async def close(self) -> None:
        await self._tasks.close()

    def _send_if_behind(self, member: Member, name: str, pupil: _Pupil) -> None:
        subject = self._book.subjects.get(name)
        if subject is None or subject.published <= pupil.revision or pupil.sending is not None:
            return
        has_waited = time.monotonic() >= pupil.began + RETRY_SECONDS or not subject.lessons  # or it was reset
        if not self._book.calls.error and (has_waited or not pupil.error):
            pupil.began = time.monotonic()
            pupil.sending = self._tasks.spawn(self._send(member, name, subject.published, pupil))

    async def _send(self, member: Member, name: str, wanted: int, pupil: _Pupil) -> None:
        try:
            async with self._room, asyncio.timeout(SEND_SECONDS):
                revision, last, lines = await self._book.calls.run(
                    partial(learning.read_published, name=name)
                )
                request = route_pb2.Request(
                    local_id=name, set_learned=route_pb2.SetLearned(revision=max(revision, wanted))
                )
                folded = as_line(await ask_node(member, request, MAX_LEARNED_BYTES, lines))
                pupil.revision, pupil.error = request.set_learned.revision, ""
                if folded:
                    await self._book.calls.run(partial(learning.fold, name=name, last=last, line=folded))
        except (HostlerError, TimeoutError) as error:
            cause = str(error) or f"no answer within {SEND_SECONDS} s"
            message = f"node {member.node_id} lacks the last of what was learned for {name}: {cause}"
            if pupil.revision < wanted and message != pupil.error:
                log.warning("%s", message)
                pupil.error = message
        finally:
            pupil.sending = None
