"""Chooses among the replicas of one model, and counts leases on them. No I/O."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from typing import Generic, TypeVar

from hostler_master.fleet.replicas import Replica

SPILL_AFTER_SECONDS = 2
SAMPLE = 8  # replicas compared per request, so that a choice costs the same in any cluster
MAX_CONVERSATIONS = 10_000
MAX_AFFINITY_KEYS = 100_000

K = TypeVar("K", bound=Hashable)


class RecentNodes(Generic[K]):
    """The node that each of the most recently used keys went to."""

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


class Lease:
    """One request's hold on a replica."""

    __slots__ = ("_pool", "_uses_backend", "replica")

    def __init__(self, pool: "Pool", replica: Replica, *, uses_backend: bool) -> None:
        self._pool: Pool | None = pool
        self._uses_backend = uses_backend
        self.replica = replica
        pool.count(replica, 1, uses_backend)

    def release(self) -> None:
        if self._pool is not None:
            self._pool.count(self.replica, -1, self._uses_backend)
            self._pool = None


class Pool:
    def __init__(self) -> None:
        self.replicas: dict[str, Replica] = {}  # by node ID
        self._warm: list[Replica] | None = None
        self._has_mcp: bool | None = None
        self._turn = 0
        self._saturated_since: float | None = None
        self._conversations: RecentNodes[int] = RecentNodes(MAX_CONVERSATIONS)
        self._affinities: RecentNodes[bytes] = RecentNodes(MAX_AFFINITY_KEYS)

    def changed(self) -> None:
        self._warm = self._has_mcp = None

    @property
    def has_mcp(self) -> bool:
        if self._has_mcp is None:
            self._has_mcp = any(replica.mcp for replica in self.replicas.values())
        return self._has_mcp

    def count(self, replica: Replica, change: int, uses_backend: bool) -> None:
        replica.leases += change
        replica.node.leases += change
        if uses_backend:
            was_warm = replica.is_warm
            replica.busy += change
            if replica.is_warm != was_warm:
                self._warm = None
            if replica.busy < replica.slots:
                self._saturated_since = None

    def choose(
        self, now: float, avoid: Collection[Replica] = (), conversation: int | None = None
    ) -> Replica | None:
        """For inference.

        1. The replica that had this conversation's last turn, unless it is overloaded.
        2. The least busy one that has the model, unless those have been saturated for a while.
        3. One that can load without evicting, then the least busy.
        4. A resting one, when there is nothing else.
        """

        def is_fit(replica: Replica) -> bool:
            return replica.node.accepts_requests and replica.rests_until <= now and replica not in avoid

        best = self._least_busy_warm(is_fit)
        if best is None:
            chosen = self._best_cold(is_fit) or self._best_cold(
                lambda r: r.node.accepts_requests and r not in avoid
            )
        else:
            last = (
                self.replicas.get(self._conversations.get(conversation)) if conversation is not None else None
            )
            if last and last.is_warm and is_fit(last) and last.busy < best.busy + 2 * last.slots:
                best = last
            chosen = self._spill(best, now, is_fit) or best
        if chosen is not None and conversation is not None:
            self._conversations.put(conversation, chosen.node.node_id)
        return chosen

    def tool_replica(self, node_id: str, avoid: Collection[Replica] = ()) -> Replica | None:
        replica = self.replicas.get(node_id)
        return (
            replica
            if replica and replica.mcp and replica.node.accepts_requests and replica not in avoid
            else None
        )

    def choose_home(self, avoid: Collection[Replica] = ()) -> Replica | None:
        """A new home for the model's tools: where it is loaded, if anywhere."""
        return self._best_cold(lambda replica: self.tool_replica(replica.node.node_id, avoid) is not None)

    def choose_by_key(self, key: str, avoid: Collection[Replica] = ()) -> Replica | None:
        """Every master hashes alike. Memory keeps a key in place when a node joins."""
        digest = hashlib.blake2b(key.encode(errors="replace"), digest_size=16).digest()
        replica = self.tool_replica(self._affinities.get(digest), avoid)
        if replica is None:
            nodes = [node_id for node_id in self.replicas if self.tool_replica(node_id, avoid)]
            if not nodes:
                return None
            replica = self.replicas[
                max(nodes, key=lambda node: hashlib.blake2b(digest + node.encode()).digest())
            ]
        self._affinities.put(digest, replica.node.node_id)
        return replica

    def _least_busy_warm(self, is_fit: Callable[[Replica], bool]) -> Replica | None:
        if self._warm is None:
            self._warm = [replica for replica in self.replicas.values() if replica.is_warm]
        warm = self._warm
        if len(warm) <= 1:
            return warm[0] if warm and is_fit(warm[0]) else None
        self._turn = start = (self._turn + 1) % len(warm)  # so that equals take turns
        sample = warm[start : start + SAMPLE]
        sample += warm[: min(start, SAMPLE - len(sample))]
        best = None
        for replica in filter(is_fit, sample):
            if replica.is_loaded and not replica.busy:
                return replica
            if best is None or _load(replica) < _load(best):
                best = replica
        return best or min(filter(is_fit, warm), key=_load, default=None)

    def _best_cold(self, is_fit: Callable[[Replica], bool]) -> Replica | None:
        def cost(replica: Replica) -> tuple[bool, bool, int, int]:
            return not replica.is_warm, not replica.report.fits, replica.failures, replica.node.leases

        return min(filter(is_fit, self.replicas.values()), key=cost, default=None)

    def _spill(self, best: Replica, now: float, is_fit: Callable[[Replica], bool]) -> Replica | None:
        if best.busy < best.slots or not best.is_loaded or len(self.replicas) == len(self._warm or ()):
            return None
        if self._saturated_since is None:
            self._saturated_since = now
        if now - self._saturated_since < SPILL_AFTER_SECONDS:
            return None
        self._saturated_since = now
        if not all(replica.is_loaded for replica in self._warm or ()):
            return None  # one load at a time
        # Extra capacity is not worth interrupting another model's work.
        return self._best_cold(lambda r: is_fit(r) and not r.is_warm and (r.report.fits or not r.node.leases))


def _load(replica: Replica) -> tuple[bool, float]:
    """A free slot now beats any replica that is still loading."""
    return not (replica.is_loaded and replica.busy < replica.slots), replica.busy / replica.slots
