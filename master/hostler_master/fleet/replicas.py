"""The master's picture of a node, and of each model on it. No I/O."""

from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from hostler_common.rpc import route_pb2
from hostler_common.rpc.link import Link
from hostler_master.fleet.circuit_breaker import CircuitBreaker
from hostler_master.store.ledger import ModelKey, Offer

GUESSED_SLOTS = 4  # where an engine does not tell its own

NO_LOAD = route_pb2.ModelLoad()

_cache_ids = count()


@dataclass(eq=False)
class NodeConnection:
    """One connection of one node. A node that reconnects is a new NodeConnection."""

    node_id: str
    instance: str
    version: str
    address: str
    snapshot: route_pb2.Snapshot
    link: Link | None = None
    heartbeat: route_pb2.Heartbeat = field(default_factory=route_pb2.Heartbeat)
    replicas: dict[str, "Replica"] = field(default_factory=dict)  # by local ID
    observed_states: dict[str, route_pb2.ObservedState] = field(default_factory=dict)  # by declaration
    downloads: dict[str, route_pb2.Download] = field(default_factory=dict)  # by local ID
    last_sent: dict[str, tuple[int, route_pb2.Assignment]] = field(default_factory=dict)  # by declaration
    removals_told: int = 0
    leases: int = 0
    stopping: bool = False
    drained: bool = False
    disconnect_reason: str = ""  # why a reload has taken away its right to be here
    departed_at: float | None = None

    @property
    def state(self) -> Literal["up", "drained", "stopping", "down"]:
        if self.departed_at is not None:
            return "down"
        return "stopping" if self.stopping or self.disconnect_reason else "drained" if self.drained else "up"

    @property
    def accepts_requests(self) -> bool:
        return not (self.stopping or self.drained or self.disconnect_reason) and self.departed_at is None


@dataclass(eq=False)
class Replica:
    """Each master counts its own leases. Of the node's counts, only those of other masters' are used."""

    node: NodeConnection
    report: route_pb2.Model
    leases: int = 0
    busy: int = 0  # the leases that need its backend
    unread_tokens: int = 0  # These are new to it, in the requests that have had no first token yet.
    from_other_masters: route_pb2.ModelLoad = field(default_factory=lambda: NO_LOAD)
    cache_id: int = field(default_factory=_cache_ids.__next__)  # It changes when the prompt cache is lost.
    is_resident: bool = False
    breaker: CircuitBreaker = field(default_factory=CircuitBreaker)  # for inference
    tool_breaker: CircuitBreaker = field(default_factory=CircuitBreaker)

    def __post_init__(self) -> None:
        self.key: ModelKey = (self.report.local_id, self.report.identity)  # The registry keeps it current.
        self.update(self.report)

    def update(self, report: route_pb2.Model) -> None:
        self.report = report
        self.is_loaded = report.state == "ready"
        self.is_hung = report.state == "unresponsive"
        was_resident, self.is_resident = self.is_resident, self.is_loaded or report.state == "loading"
        if was_resident and not (self.is_resident or self.is_hung or report.saves_conversations):
            self.cache_id = next(_cache_ids)
        self.is_updating = report.updating
        self.slots = report.slots or GUESSED_SLOTS
        self.mcp = report.mcp
        self.has_personal_servers = bool(report.personal_servers)
        self.tools_need_backend = report.tool_host == "backend"

    @property
    def offer(self) -> Offer:
        report = self.report
        if report.version:  # Every version of a declaration is one model, and its pool compares the copies.
            return Offer(report.identity, report.weights, tools_digest=report.tools_digest)
        contents = None if report.is_hashing else report.contents
        return Offer(report.identity, report.weights, report.settings, contents, report.tools_digest)

    @property
    def takes_tool_calls(self) -> bool:
        return self.mcp and self.node.accepts_requests

    @property
    def is_warm(self) -> bool:
        """Whether it has the model or is about to.

        A lease counts at once, so a burst for a cold model follows its first request.
        """
        return self.is_resident or (self.busy > 0 and not self.is_hung)
