"""Which nodes are listed, and the row of each. Like a replica's, it is made from its facts alone. No I/O."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from pydantic import BaseModel

from hostler_common.config.settings import Cluster
from hostler_common.rpc import route_pb2
from hostler_common.spec.versions import Stage
from hostler_master.accounts.caller import Caller
from hostler_master.declarations.cache import DeclarationCache
from hostler_master.fleet.known_nodes import KnownNodes
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import NodeConnection
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.status.rows import DeviceRow, NodeRow, OccupantRow, RefusedRow

_NO_SNAPSHOT, _NO_HEARTBEAT = route_pb2.Snapshot(), route_pb2.Heartbeat()
_ORPHAN = "the master's store lacks this declaration; apply it again, or `hostler model remove` it"


class NodeFacts(NamedTuple):
    node_id: str
    address: str
    version: str
    drained: bool
    state: Literal["up", "drained", "stopping", "down"] = "down"
    leases: int = 0
    disconnect_reason: str = ""
    hidden: frozenset[str] = frozenset()  # the local IDs of models that the caller does not see
    declaration_errors: Mapping[str, str] = {}
    heartbeat: route_pb2.Heartbeat = _NO_HEARTBEAT
    snapshot: route_pb2.Snapshot = _NO_SNAPSHOT


class NodeLister:
    def __init__(
        self,
        settings: Cluster,
        registry: Registry,
        known_nodes: KnownNodes,
        ledger_cache: LedgerCache,
        cache: DeclarationCache,
    ) -> None:
        self._settings = settings
        self._registry = registry
        self._known_nodes = known_nodes
        self._ledger_cache = ledger_cache
        self._cache = cache

    def facts(self, caller: Caller) -> Iterator[NodeFacts]:
        """Yields the facts of each node. The cluster may change between two of them."""
        nodes, missing = list(self._registry.nodes.values()), self._known_nodes.missing()
        for connection in filter(self.is_listed, nodes):
            yield NodeFacts(
                connection.node_id,
                connection.address,
                connection.version,
                connection.drained,
                connection.state,
                connection.leases,
                connection.disconnect_reason,
                self._hidden_on(connection, caller),
                self._declaration_errors(connection, caller),
                connection.heartbeat if connection.departed_at is None else _NO_HEARTBEAT,
                connection.snapshot,
            )
        for node in missing.values():
            yield NodeFacts(*node, drained=node.node_id in self._ledger_cache.ledger.drained)

    def is_listed(self, node: NodeConnection) -> bool:
        """Returns whether a node is shown.

        A master's own node is left out while it has nothing to do with any model.
        """
        if node.address != "local" or self._settings.role != "master":
            return True
        is_involved = any(observed.stage != Stage.REFUSED for observed in node.observed_states.values())
        return is_involved or bool(node.replicas or node.downloads or node.snapshot.error)

    def refused(self) -> list[RefusedRow]:
        return [
            RefusedRow(
                node_id=node.node_id or None, address=node.address, reason=node.reason, attempts=node.attempts
            )
            for node in sorted(self._registry.refused.recent(), key=lambda node: (node.node_id, node.address))
        ]

    def _declaration_errors(self, node: NodeConnection, caller: Caller) -> dict[str, str]:
        errors = {
            name: observed.error if name in self._cache.rows else _ORPHAN
            for name, observed in node.observed_states.items()
            if node.departed_at is None and caller.sees(name)
        }
        return {name: error for name, error in errors.items() if error}

    def _hidden_on(self, node: NodeConnection, caller: Caller) -> frozenset[str]:
        if not caller.models:
            return frozenset()
        by_key = self._ledger_cache.by_key
        return frozenset(
            name
            for name, replica in node.replicas.items()
            if not caller.sees(by_key[replica.key].ids[0] if replica.key in by_key else name)
        )


class LoadRow(BaseModel):
    """The part of a node's row that changes with every heartbeat."""

    leases: int = 0
    queued: int = 0
    utilization: list[int | None] = []  # of each device


def load_row(facts: NodeFacts) -> LoadRow:
    heartbeat = facts.heartbeat
    utilization = list(map(_utilization, heartbeat.devices))
    return LoadRow(leases=facts.leases, queued=sum(heartbeat.queued.values()), utilization=utilization)


def without_load(facts: NodeFacts) -> NodeFacts:
    heartbeat = route_pb2.Heartbeat(devices=facts.heartbeat.devices)
    for device in heartbeat.devices:
        device.ClearField("utilization")
    return facts._replace(leases=0, heartbeat=heartbeat)


def node_row(facts: NodeFacts) -> NodeRow:
    snapshot, heartbeat = facts.snapshot, facts.heartbeat
    states = {name: model.state for model in snapshot.models if (name := model.local_id) not in facts.hidden}
    return NodeRow(
        node_id=facts.node_id,
        state=facts.state,
        available=facts.state == "up",
        drained=facts.drained,
        address=facts.address,
        version=facts.version,
        gpus=list(snapshot.gpus),
        devices=[_device_row(device, states) for device in heartbeat.devices],
        models=len(states),
        loaded=sorted(name for name, state in states.items() if state == "ready" and facts.state != "down"),
        leases=facts.leases,
        active=sum(heartbeat.active.values()),
        queued=sum(heartbeat.queued.values()),
        labels=dict(snapshot.labels),
        from_master=snapshot.from_master or "none",
        declaration_errors=dict(facts.declaration_errors),
        ranking=snapshot.ranking,
        ranking_error=snapshot.ranking_error or None,
        error=facts.disconnect_reason or snapshot.error or None,
    )


def _device_row(device: route_pb2.Device, visible: Mapping[str, str]) -> DeviceRow:
    is_measured = device.HasField("total")
    return DeviceRow(
        index=device.index if device.HasField("index") else None,
        name=device.name,
        total=device.total if is_measured else None,
        used_by_others=device.used_by_others if device.HasField("used_by_others") else None,
        reserved=device.reserved if is_measured else None,
        models=[
            OccupantRow(local_id=each.local_id, reserved=each.reserved, used=each.used or None)
            for each in device.occupants
            if each.local_id in visible
        ],
        utilization=_utilization(device),
        error=device.error or None,
    )


def _utilization(device: route_pb2.Device) -> int | None:
    return device.utilization if device.HasField("utilization") else None
