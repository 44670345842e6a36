"""The nodes that were lately turned away, for the log and for status. No I/O."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import islice

from hostler_common.config.values import NODE_ID
from hostler_common.rpc.route_pb2 import Hello

MAX_REMEMBERED = 100
MAX_MODELS = 2000
FORGET_SECONDS = 30  # a refused node tries again every second or two
LOG_SECONDS = 60
MAX_LINES = 10  # in that time, for all of them together


@dataclass
class RefusedNode:
    address: str
    node_id: str  # as it claims; empty if it named none
    reason: str
    models: frozenset[int] = frozenset()  # hashes, as a stranger chooses the names
    attempts: int = 0
    last_attempt: float = 0
    logged_at: float | None = None


class RefusedNodes:
    """Remembers refused nodes.

    Anyone who reaches the port can add to it, so it is bounded, and none of it is trusted.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._nodes: dict[tuple[str, str], RefusedNode] = {}  # the most recent last
        self._logged: deque[float] = deque(maxlen=MAX_LINES)

    def add(self, address: str, hello: Hello, reason: str) -> RefusedNode | None:
        """Returns the node if a line about it is due in the log."""
        now = self._clock()
        node_id = hello.node_id if NODE_ID.fullmatch(hello.node_id) else ""
        node = self._nodes.pop((address, node_id), None) or RefusedNode(address, node_id, reason)
        node.reason, node.last_attempt = reason, now
        node.models = frozenset(hash(model.local_id) for model in islice(hello.snapshot.models, MAX_MODELS))
        node.attempts += 1
        self._nodes[address, node_id] = node
        if len(self._nodes) > MAX_REMEMBERED:
            del self._nodes[next(iter(self._nodes))]
        was_just_logged = node.logged_at is not None and now - node.logged_at < LOG_SECONDS
        if was_just_logged or (len(self._logged) == MAX_LINES and now - self._logged[0] < LOG_SECONDS):
            return None
        node.logged_at = now
        self._logged.append(now)
        return node

    def forget(self, address: str, node_id: str) -> None:
        self._nodes.pop((address, node_id), None)

    def recent(self) -> list[RefusedNode]:
        now = self._clock()
        return [node for node in self._nodes.values() if now - node.last_attempt < FORGET_SECONDS]

    def offering(self, local_id: str, holders: Collection[str]) -> RefusedNode | None:
        return next((n for n in self.recent() if n.node_id in holders or hash(local_id) in n.models), None)
