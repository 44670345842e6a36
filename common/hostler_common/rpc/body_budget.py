"""Counts the request bodies that a master or a node holds against `limits.memory_budget_mb`. No I/O."""

from hostler_common.config.settings import Limits
from hostler_common.errors import Unavailable
from hostler_common.sizes import MB

REQUEST_BYTES = 24 * 1024  # measured: a waiting request's task, socket and record
SLACK = 1.125  # a growing buffer is allocated an eighth too large


class BodyBudget:
    def __init__(self, limits: Limits, holder: str, copies: int = 1) -> None:
        """`copies` is how many times this process holds each body."""
        self._limits = limits
        self._holder = holder
        self._copies = copies
        self._held = 0
        self._requests = 0

    def take(self, size: int, own: int) -> None:
        """Reserves `size` more bytes for a request that already holds `own`. Raises Unavailable."""
        if not size:
            return
        needed, requests = self._held + size, self._requests + (own == 0)
        if requests > 1:  # alone, a body may be as large as the budget
            needed = (int(needed * SLACK) + requests * REQUEST_BYTES) * self._copies
        if needed > self._limits.memory_budget_mb * MB:
            raise Unavailable(
                f"the {self._holder} is holding all the request bodies that limits.memory_budget_mb allows"
            )
        self._held, self._requests = self._held + size, requests

    def give_back(self, size: int) -> None:
        """Releases all the bytes that one request holds."""
        self._held -= size
        self._requests -= size > 0
