"""Decides whether an MCP server still reads its requests, and when to give up on it. No I/O.

A server with one thread answers nothing during a long call, just as a hung one does. So it is not
restarted while someone waits for a call that it may have begun.
"""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from hostler_common.config.settings import Limits
from hostler_mcp.errors import ServerError
from hostler_node.system.silence import Silence

PROBE_AFTER_SECONDS = 2
UNREAD_BODIES = 4  # of the largest size
UNREAD_BODIES_OF_ONE_OWNER = 3
MESSAGE_BYTES = 1024  # the least that a request counts for


class Health(Enum):
    FINE = auto()
    QUIET = auto()  # it should be asked something
    SILENT = auto()  # it has not answered that either
    HUNG = auto()


class Liveness:
    """Tracks one session's requests. A request is known by its position: the bytes sent up to its end."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._unread: deque[tuple[int, str, int]] = deque()  # each request's position, owner and size
        self._unread_by_owner: Counter[str] = Counter()
        self._silence = Silence()
        self._sent = 0
        self._read = 0  # an answer shows that all before its request has been read
        self._sent_before_probe = 0
        self.awaited_calls: set[int] = set()

    def has_room_for(self, size: int, owner: str = "") -> bool:
        body = self._limits.control_bytes
        is_within_share = self._unread_by_owner[owner] + size <= UNREAD_BODIES_OF_ONE_OWNER * body
        return is_within_share and self._sent - self._read + size <= UNREAD_BODIES * body

    @contextmanager
    def request(self, size: int = 0, owner: str = "", *, is_call: bool = False) -> Iterator[None]:
        """Tracks a request for the length of a `with` block. An error from the server is an answer too."""
        position = self.sending(size, owner)
        if is_call:
            self.awaited_calls.add(position)
        try:
            yield
            self.answered(position)
        except ServerError:
            self.answered(position)
            raise
        finally:
            self.awaited_calls.discard(position)

    def sending(self, size: int = 0, owner: str = "") -> int:
        size = max(size, MESSAGE_BYTES)
        self._sent += size
        self._unread.append((self._sent, owner, size))
        self._unread_by_owner[owner] += size
        return self._sent

    def answered(self, position: int) -> None:
        self._read = max(self._read, position)
        while self._unread and self._unread[0][0] <= self._read:
            _, owner, size = self._unread.popleft()
            if left := self._unread_by_owner.pop(owner) - size:
                self._unread_by_owner[owner] = left
        self._silence.was_broken = True

    def tick(self) -> Health:
        seconds = self._silence.tick(has_work=self._sent > self._read)
        if seconds <= PROBE_AFTER_SECONDS:
            self._sent_before_probe = self._sent
            return Health.FINE
        limits = self._limits
        silent_at = PROBE_AFTER_SECONDS + limits.probe_timeout
        if seconds < silent_at:
            return Health.QUIET
        hung_at = max(silent_at + limits.probe_timeout, min(limits.hang_timeout, limits.tool_timeout))
        may_be_busy = any(position <= self._sent_before_probe for position in self.awaited_calls)
        return Health.SILENT if seconds < hung_at or may_be_busy else Health.HUNG
