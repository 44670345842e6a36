"""What a router has learned from the tools that were called."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from os import PathLike

from mcp_tool_router import _sums_format
from mcp_tool_router._files import replace_file
from mcp_tool_router._imprint import Imprint
from mcp_tool_router._sums import Sums

DAY_SECONDS = 86_400
MAX_SAVED_BYTES = 128 * 1024 * 1024


class Learned:
    """Which words and meanings led to which tools. It holds no question's text, and goes by tools' names.

    It owns its sums and their lock, so routers and threads may share one.

    >>> router.learned.save("learned.json")
    >>> router = ToolRouter(other_tools, learned=Learned.load("learned.json"))
    >>> router.learned.merge(Learned.load("another-host.json"))
    """

    def __init__(self, *, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._sums = Sums()
        self._lock = threading.Lock()

    @property
    def calls(self) -> dict[str, float]:
        """How many calls it stands for, by tool. Old calls and repeated ones count for less than 1."""
        with locked_sums(self) as sums:
            return dict(sums.calls)

    def add(self, imprint: Imprint, tool_names: Collection[str]) -> None:
        """Learns as `ToolRouter.learn` does, from a question's imprint in place of its text."""
        self._add(Sums.of_question(imprint, tool_names, self._today()))

    def merge(self, other: "Learned") -> None:
        """Adds what another has learned. If their embedding models differ, the other's vectors stay."""
        with locked_sums(other) as sums:
            theirs = sums.copy()
        self._add(theirs)

    def to_bytes(self) -> bytes:
        with locked_sums(self) as sums:
            return _sums_format.encode(sums)

    @classmethod
    def from_bytes(cls, data: bytes, *, clock: Callable[[], float] = time.time) -> "Learned":
        return cls._decoded(data, "the data", clock)

    def save(self, path: str | PathLike[str]) -> None:
        """Replaces the file in one step. Only its owner may read it."""
        replace_file(path, self.to_bytes(), 0o600)

    @classmethod
    def load(cls, path: str | PathLike[str], *, clock: Callable[[], float] = time.time) -> "Learned":
        with open(path, "rb") as file:
            return cls._decoded(file.read(MAX_SAVED_BYTES + 1), f"{path}:", clock)

    def __reduce__(self) -> tuple[Callable[[bytes], "Learned"], tuple[bytes]]:
        """Supports `pickle` and `copy`, which cannot take a lock."""
        return self.from_bytes, (self.to_bytes(),)

    @classmethod
    def _decoded(cls, data: bytes, origin: str, clock: Callable[[], float]) -> "Learned":
        if len(data) > MAX_SAVED_BYTES:
            raise ValueError(f"{origin} is over {MAX_SAVED_BYTES >> 20} MB, which no router saves")
        learned = cls(clock=clock)
        try:
            learned._add(_sums_format.decode(data))
        except ValueError as error:
            raise ValueError(f"{origin} {error}") from None
        return learned

    def _add(self, other: Sums) -> None:
        with locked_sums(self) as sums:
            other.fade_to(sums.day)
            sums.add(other)

    def _today(self) -> int:
        return int(self._clock() // DAY_SECONDS)


def has_calls(learned: Learned) -> bool:
    with locked_sums(learned) as sums:
        return bool(sums.calls)


@contextmanager
def locked_sums(learned: Learned) -> Iterator[Sums]:
    """Yields the sums under their lock, faded to today. It is no method, as the sums are private."""
    with learned._lock:
        learned._sums.fade_to(learned._today())
        yield learned._sums
