"""One declaration on one connected node, as far as a master's decisions need to know it. No I/O."""

from dataclasses import dataclass

from hostler_common.spec.document import Selector
from hostler_common.spec.versions import Stage, declared_identity
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import NodeConnection
from hostler_master.store.declarations import Declaration
from hostler_master.store.ledger import ModelKey

_STAGES = {stage.value: stage for stage in Stage}


@dataclass(frozen=True)
class NodeStatus:
    node_id: str
    stage: Stage  # with the declaration's target, as last applied
    error: str = ""
    is_selected: bool = True  # by the declaration's `nodes`
    is_in_service: bool = True  # neither drained nor stopping
    is_stopping: bool = False
    serving: str = ""  # the version that it offers
    is_loaded: bool = False
    is_resident: bool = False  # unless it is stopped or asleep, so also when it hangs or is stopping
    load_error: str = ""
    fits: bool = False  # it could load without evicting
    is_too_large: bool = False
    has_gpu: bool = False
    free_bytes: int = 0


def key_of(name: str) -> ModelKey:
    """Returns a declared model's key in the ledger and among the pools."""
    return name, declared_identity(name)


def statuses_of(row: Declaration, registry: Registry) -> dict[str, NodeStatus]:
    """Returns the status on each connected node that a declaration selects, or that still has it."""
    identity, statuses = declared_identity(row.name), {}
    for node_id, node in sorted(registry.nodes.items()):
        is_selected = row.wanted is not None and selects(row.nodes, node)
        if node.departed_at is None and (is_selected or row.name in node.observed_states):
            statuses[node_id] = _node_status(row, identity, node, is_selected)
    return statuses


def selects(selector: Selector, node: NodeConnection) -> bool:
    def matches(item: str | dict[str, str]) -> bool:
        if isinstance(item, str):
            return item == node.node_id
        return all(node.snapshot.labels.get(name) == value for name, value in item.items())

    return not selector or any(map(matches, selector if isinstance(selector, list) else [selector]))


def _node_status(row: Declaration, identity: str, node: NodeConnection, is_selected: bool) -> NodeStatus:
    observed, replica = node.observed_states.get(row.name), node.replicas.get(row.name)
    if replica and replica.key[1] != identity:
        replica = None  # the node's own file
    stage, error = Stage.WAITING, ""
    target = row.target and (row.target.id, row.applied)
    if observed and (observed.assignment.version, observed.assignment.applied) == target:
        stage, error = _STAGES.get(observed.stage, Stage.WAITING), observed.error
    elif observed and observed.revision > row.revision:
        error = "it holds a later declaration than this master's store; if that lasts, apply it again"
    devices = node.heartbeat.devices
    return NodeStatus(
        node_id=node.node_id,
        stage=stage,
        error=error,
        is_selected=is_selected,
        is_in_service=node.accepts_requests,
        is_stopping=node.state == "stopping",
        serving=observed.serving if observed and replica else "",
        is_loaded=bool(replica and replica.is_loaded),
        is_resident=bool(replica and replica.report.state not in ("stopped", "sleeping")),
        load_error=observed.load_error if observed and stage is not Stage.WAITING else "",
        fits=bool(replica and replica.report.fits),
        is_too_large=bool(
            replica and (replica.report.spills if replica.is_resident else replica.report.too_large)
        ),
        has_gpu=node.snapshot.has_gpu,
        free_bytes=sum(device.total - device.used_by_others - device.reserved for device in devices),
    )
