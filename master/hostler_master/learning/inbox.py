"""The lessons that this master has been given and has not saved yet. No I/O."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from hostler_common.rpc.route_pb2 import Lesson
from hostler_master.store.call_ranks import RankCounts
from hostler_master.store.usage import HOUR

MAX_LESSON_BYTES = 64 * 1024
MAX_LESSONS = 10_000
MAX_LESSONS_A_KEY = 1_000
MAX_RANK = 10_000


@dataclass
class Inbox:
    lines: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by subject
    ranks: defaultdict[tuple[int, str], RankCounts] = field(default_factory=lambda: defaultdict(Counter))
    _by_key: Counter[str] = field(default_factory=Counter)
    _count: int = 0

    def __bool__(self) -> bool:
        return self._count > 0

    def has_room_for(self, key: str) -> bool:
        return self._count < MAX_LESSONS and self._by_key[key] < MAX_LESSONS_A_KEY

    def add(self, key: str, lesson: Lesson, now: float) -> None:
        if not self.has_room_for(key):
            return
        self._count += 1
        self._by_key[key] += 1
        ranks = min(lesson.rank, MAX_RANK), min(lesson.unlearned_rank, MAX_RANK)
        self.ranks[int(now // HOUR), lesson.subject][ranks] += 1
        if len(lesson.learned) <= MAX_LESSON_BYTES and (line := as_line(lesson.learned)):
            self.lines[lesson.subject].append(line)


def as_line(data: bytes) -> str:
    """Returns a node's update as text, or "" unless it is one line of ASCII, which any store can hold."""
    return data.decode() if data.isascii() and not any(mark in data for mark in b"\0\r\n") else ""
