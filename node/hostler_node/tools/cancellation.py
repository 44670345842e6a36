"""Finds the request that an MCP client's `notifications/cancelled` is about. No I/O."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Cancellable:
    """The running requests, by a digest of their owner, their model and their JSON-RPC id.

    Clients have no session, and each counts from 1. So two that share a key may use the same id at once.
    """

    def __init__(self) -> None:
        self._by_id: dict[bytes, list[Callable[[], None]]] = {}

    @contextmanager
    def running(self, cancel_id: bytes, cancel: Callable[[], None]) -> Iterator[None]:
        namesakes = self._by_id.setdefault(cancel_id, [])
        namesakes.append(cancel)
        try:
            yield
        finally:
            namesakes.remove(cancel)
            if not namesakes:
                del self._by_id[cancel_id]

    def cancel(self, cancel_id: bytes) -> None:
        """Cancels the request with this ID, unless there are several, of which it might end the wrong one."""
        if len(found := self._by_id.get(cancel_id, [])) == 1:
            found[0]()
