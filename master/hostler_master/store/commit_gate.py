"""Keeps a transaction from taking effect after its caller has stopped waiting for it. No I/O."""

import threading
from contextvars import ContextVar

from hostler_common.errors import StoreError


class CommitGate:
    """Stands between the thread that runs a transaction and the task that waits for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_closed = False
        self._was_passed = False

    def pass_through(self) -> None:
        """Is called just before a commit. Raises StoreError if the caller has given up."""
        with self._lock:
            if self._is_closed:
                raise StoreError("the transaction was abandoned")
            self._was_passed = True

    def close(self) -> bool:
        """Forbids any further commit, and returns whether one has already begun."""
        with self._lock:
            self._is_closed = True
            return self._was_passed


current_gate: ContextVar[CommitGate | None] = ContextVar("current_gate", default=None)
