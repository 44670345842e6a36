"""A bounded memory of which node each key went to."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class RecentNodes(Generic[K]):
    """Maps keys to node IDs. At capacity, it forgets the least recently used key."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._nodes: OrderedDict[K, str] = OrderedDict()

    def get(self, key: K) -> str:
        return self._nodes.get(key, "")

    def put(self, key: K, node_id: str) -> None:
        self._nodes[key] = node_id
        self._nodes.move_to_end(key)
        if len(self._nodes) > self._capacity:
            self._nodes.popitem(last=False)
