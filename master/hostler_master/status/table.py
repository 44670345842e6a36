"""A table of encoded rows, which can tell what has changed after any recent revision. No I/O."""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

import msgspec
from pydantic import BaseModel

F = TypeVar("F")

MAX_REMOVALS = 5000  # remembered for each table; a reader from before them is sent everything
ROW_COST = 20  # making a row takes as long as comparing the facts of this many

_REMOVED = msgspec.Raw(b"null")


class _Change(NamedTuple):
    revision: int
    row: msgspec.Raw


class Table:
    def __init__(self, revision: int) -> None:
        self.floor = revision  # it can give the changes after this revision, or any later one
        self._facts: dict[str, Any] = {}  # of the rows that exist
        self._changes: dict[str, _Change] = {}  # the last of each row, the newest at the end

    def __len__(self) -> int:
        return len(self._facts)

    def follow(
        self, facts: Iterable[tuple[str, F]], row_of: Callable[[F], BaseModel], revision: int
    ) -> Iterator[int]:
        """Brings it up to date. After each row it gives the work done, so that the caller can pause."""
        earlier, current = self._facts, {}
        for key, fresh in facts:
            current[key] = fresh
            if earlier.get(key) == fresh:
                yield 1
            else:
                earlier[key] = fresh  # in case the caller stops here
                self._put(key, msgspec.Raw(row_of(fresh).model_dump_json(exclude_defaults=True)), revision)
                yield ROW_COST
        for key in earlier.keys() - current.keys():
            self._put(key, _REMOVED, revision)
        self._facts = current
        if len(self._changes) - len(current) > MAX_REMOVALS:
            self._changes = {key: change for key, change in self._changes.items() if key in current}
            self.floor = revision

    def rows(self) -> dict[str, msgspec.Raw]:
        return {key: self._changes[key].row for key in self._facts}

    def changed_after(self, revision: int) -> dict[str, msgspec.Raw]:
        """Returns the rows that have changed since a revision. A row that was removed is null."""
        newer = takewhile(lambda item: item[1].revision > revision, reversed(self._changes.items()))
        return {key: change.row for key, change in newer}

    def _put(self, key: str, row: msgspec.Raw, revision: int) -> None:
        if key not in self._changes or self._changes[key].row != row:
            self._changes.pop(key, None)
            self._changes[key] = _Change(revision, row)
