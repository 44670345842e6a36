"""Counts the request bodies that a master or a node holds against `limits.memory_budget_mb`. No I/O."""

from hostler_common.config import MB, Limits
from hostler_common.errors import Unavailable


class BodyBudget:
    def __init__(self, limits: Limits, holder: str, copies: int = 1) -> None:
        """`copies` is how many times this process holds each body."""
        self._limit = int(limits.memory_budget_mb * MB)
        self._holder = holder
        self._copies = copies
        self._held = 0

    def take(self, size: int, own: int) -> None:
        """For `size` more bytes of a request that holds `own` already. Raises Unavailable."""
        copies = 1 if own == self._held else self._copies  # alone, a body may be as large as the budget
        if size and (self._held + size) * copies > self._limit:
            raise Unavailable(
                f"the {self._holder} is holding all the request bodies that limits.memory_budget_mb allows"
            )
        self._held += size

    def give_back(self, size: int) -> None:
        self._held -= size
