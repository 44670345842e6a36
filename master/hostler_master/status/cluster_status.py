"""The cluster as the listing routes show it. No I/O."""

from collections import defaultdict
from typing import Literal

from pydantic import BaseModel, Field

from hostler_common import route_pb2
from hostler_master.accounts.caller import Caller
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import Member, Replica
from hostler_master.routing.directory import Directory
from hostler_master.routing.tool_homes import ToolHomes
from hostler_master.store.public_ids import LedgerEntry


class ReplicaRow(BaseModel):
    public_id: str | None = Field(description="Null for a broken file that has never had an ID")
    aliases: list[str] = []
    local_id: str
    node_id: str | None = Field(default=None, description="Null for an ID whose nodes are all long gone")
    available: bool = False
    loaded: bool = False
    state: str = Field(
        default="down", description="stopped, loading, ready, unresponsive, stopping, broken or down"
    )
    disabled: bool = False
    resting: bool = Field(default=False, description="Its circuit breaker is open, after repeated failures")
    error: str | None = None
    differs: dict[str, list[str]] = Field(
        default={}, description="By same-named model, the fields that differ"
    )
    leases: int = Field(default=0, description="Requests that this master has on it")
    queued: int = 0
    gpus: list[int] = []
    memory: int | None = Field(default=None, description="The bytes that it needs, if it is placed by memory")
    memory_source: str | None = Field(default=None, description="declared, measured, estimated or raised")
    too_large: bool = Field(default=False, description="For its node's devices, so it spills or is refused")
    spills_to_ram: bool = False
    warnings: list[str] = Field(default=[], description="Of settings that do nothing")
    mcp_enabled: bool = False
    tool_host: str = ""
    tool_home: bool = False
    tool_errors: dict[str, str] = {}
    toolsets: list[str] = Field(default=[], description="Those that it uses. A toolset names itself")
    backend_mode: str = ""
    capabilities: list[str] = []
    has_llm: bool = False
    has_embeddings: bool = False
    has_multimodal: bool = False
    filename: str = ""
    size: int = 0
    created: int = 0
    model_hash: str = ""
    loads: int = 0
    evictions: int = 0


class DeviceRow(BaseModel):
    """Sizes are in bytes. What cannot be measured is null."""

    index: int | None = Field(description="As in backend.gpus; null when the machine is one unit")
    name: str
    total: int | None
    used_by_others: int | None
    reserved: int | None = Field(description="For this node's models")
    utilization: int | None = Field(description="In percent")
    error: str | None = Field(description="Why nothing is placed on it")


class NodeRow(BaseModel):
    node_id: str
    state: Literal["up", "drained", "stopping", "down"]
    available: bool
    address: str
    version: str
    features: list[str] = Field(description="What both it and this master can do beyond route version 1")
    gpus: list[int] = Field(description="Empty when the machine is one unit")
    devices: list[DeviceRow] = Field(description="At its last heartbeat")
    models: int
    loaded: list[str]
    leases: int = Field(description="Requests that this master has on it")
    active: int = Field(description="Requests on its backends, from all masters, at its last heartbeat")
    queued: int
    ranking: str
    ranking_error: str | None
    error: str | None


class RefusedRow(BaseModel):
    node_id: str | None = Field(description="As the node claims")
    address: str
    reason: str
    attempts: int


class ClusterStatus:
    def __init__(self, registry: Registry, directory: Directory, homes: ToolHomes) -> None:
        self._registry = registry
        self._directory = directory
        self._homes = homes

    def served(self, caller: Caller) -> list[tuple[str, route_pb2.Model, bool]]:
        """Each enabled model that has weights and a replica: its ID, a report, and whether it is loaded."""
        models = []
        for entry in self._directory.by_key.values():
            pool = self._registry.pools.get(entry.key)
            if pool is not None and entry.weights and not entry.disabled and caller.sees(entry.ids[0]):
                oldest = min((replica.report for replica in pool.replicas.values()), key=lambda r: r.created)
                models.append((entry.ids[0], oldest, any(r.is_loaded for r in pool.replicas.values())))
        return sorted(models, key=lambda model: model[0])

    def default_model(self, capability: str, caller: Caller) -> str | None:
        """The only loaded model that can do this, or else the only one at all."""
        served = self.served(caller)
        able = [(name, loaded) for name, report, loaded in served if capability in report.capabilities]
        names = [name for name, loaded in able if loaded] or [name for name, _ in able]
        return names[0] if len(names) == 1 else None

    def replicas(self, caller: Caller) -> list[ReplicaRow]:
        differences = self._differences()
        holdings = {(r.local_id, node): r for r in self._directory.by_key.values() for node in r.holders}
        rows = []
        for member in self._registry.members.values():
            for name, replica in member.replicas.items():
                entry = self._directory.by_key.get(replica.key) or holdings.get((name, member.node_id))
                if entry is not None or member.departed_at is None:
                    row = self._replica_row(replica, entry)
                    row.differs = differences.get(row.public_id or "", {})
                    rows.append(row)
        shown = {row.public_id for row in rows}
        for entry in self._directory.by_key.values():
            if entry.holders and entry.ids[0] not in shown:
                rows.append(
                    ReplicaRow(
                        public_id=entry.ids[0],
                        aliases=entry.ids[1:],
                        local_id=entry.local_id,
                        disabled=entry.disabled,
                    )
                )
        if caller.grant.models or caller.grant.tools:
            rows = [_narrowed(row, caller) for row in rows if caller.sees(row.public_id or row.local_id)]
        return sorted(rows, key=lambda row: (row.public_id or row.local_id, row.node_id or ""))

    def nodes(self, caller: Caller) -> list[NodeRow]:
        members = sorted(self._registry.members.items())
        return [_node_row(member, self._visible_on(member, caller)) for _, member in members]

    def refused(self) -> list[RefusedRow]:
        return [
            RefusedRow(
                node_id=node.node_id or None, address=node.address, reason=node.reason, attempts=node.attempts
            )
            for node in sorted(self._registry.refused.recent(), key=lambda node: (node.node_id, node.address))
        ]

    def _visible_on(self, member: Member, caller: Caller) -> dict[str, Replica]:
        if not caller.grant.models:
            return member.replicas
        by_key = self._directory.by_key
        return {
            name: replica
            for name, replica in member.replicas.items()
            if caller.sees(by_key[replica.key].ids[0] if replica.key in by_key else name)
        }

    def _replica_row(self, replica: Replica, entry: LedgerEntry | None) -> ReplicaRow:
        member, report = replica.node, replica.report
        is_up = member.departed_at is None
        is_named = entry is not None and entry.key == replica.key
        return ReplicaRow(
            public_id=entry.ids[0] if entry else None,
            aliases=entry.ids[1:] if entry else [],
            local_id=report.local_id,
            node_id=member.node_id,
            available=member.accepts_requests and entry is not None and is_named and not entry.disabled,
            loaded=is_up and replica.is_loaded,
            state="down" if not is_up else report.state if report.identity else "broken",
            disabled=bool(entry and entry.disabled),
            resting=replica.breaker.is_open(self._registry.clock()),
            error=report.error or None,
            leases=replica.leases,
            queued=member.heartbeat.queued.get(report.local_id, 0) if is_up else 0,
            gpus=list(report.gpus) if is_up else [],
            memory=report.memory or None,
            memory_source=report.memory_source or None,
            too_large=report.too_large,
            spills_to_ram=report.spills,
            warnings=list(report.warnings),
            mcp_enabled=report.mcp,
            tool_host=report.tool_host,
            tool_home=bool(entry and self._homes.node_of(entry) == member.node_id),
            tool_errors={**report.tool_errors, **self._odd_copy(replica)},
            toolsets=list(report.toolsets),
            backend_mode=report.backend,
            capabilities=list(report.capabilities),
            has_llm="completion" in report.capabilities,
            has_embeddings="embedding" in report.capabilities,
            has_multimodal="vision" in report.capabilities,
            filename=report.filename,
            size=report.size,
            created=report.created,
            model_hash=report.weights,
            loads=report.loads,
            evictions=report.evictions,
        )

    def _odd_copy(self, replica: Replica) -> dict[str, str]:
        """A toolset keeps its ID through any edit, so only this shows a copy that was missed."""
        pool = self._registry.pools.get(replica.key) if replica.report.toolset_digest else None
        first = next(iter(pool.replicas.values()), replica) if pool else replica
        if first.report.toolset_digest == replica.report.toolset_digest:
            return {}
        return {"file": f"differs from the one on node {first.node.node_id}; give each node the same"}

    def _differences(self) -> dict[str, dict[str, list[str]]]:
        facets: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
        for member in self._registry.members.values():
            for name, replica in member.replicas.items():
                if (entry := self._directory.by_key.get(replica.key)) and entry.ids[0] not in facets[name]:
                    facets[name][entry.ids[0]] = dict(replica.report.facets)
        return {
            public_id: {
                other: _differing(ours, theirs) for other, theirs in namesakes.items() if other != public_id
            }
            for namesakes in facets.values()
            for public_id, ours in namesakes.items()
        }


def _differing(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    if "router_identity" in ours or "router_identity" in theirs:
        return ["router_identity"]
    return sorted(field for field in ours | theirs if ours.get(field) != theirs.get(field))


def _narrowed(row: ReplicaRow, caller: Caller) -> ReplicaRow:
    """Without what may name another model, or a tool that the caller does not see."""
    row.differs = {other: fields for other, fields in row.differs.items() if caller.sees(other)}
    row.toolsets = [name for name in row.toolsets if caller.sees(name)]
    row.tool_errors = {} if caller.grant.tools else row.tool_errors
    return row


def _device_row(device: route_pb2.Device) -> DeviceRow:
    return DeviceRow(
        index=device.index if device.HasField("index") else None,
        name=device.name,
        total=device.total if device.HasField("total") else None,
        used_by_others=device.used_by_others if device.HasField("used_by_others") else None,
        reserved=device.reserved if device.HasField("total") else None,
        utilization=device.utilization if device.HasField("utilization") else None,
        error=device.error or None,
    )


def _node_row(member: Member, replicas: dict[str, Replica]) -> NodeRow:
    is_up = member.departed_at is None
    return NodeRow(
        node_id=member.node_id,
        state=member.state,
        available=member.accepts_requests,
        address=member.address,
        version=member.version,
        features=sorted(member.features),
        gpus=list(member.snapshot.gpus),
        devices=list(map(_device_row, member.heartbeat.devices)) if is_up else [],
        models=len(replicas),
        loaded=sorted(name for name, replica in replicas.items() if is_up and replica.is_loaded),
        leases=member.leases,
        active=sum(member.heartbeat.active.values()) if is_up else 0,
        queued=sum(member.heartbeat.queued.values()) if is_up else 0,
        ranking=member.snapshot.ranking,
        ranking_error=member.snapshot.ranking_error or None,
        error=member.expelled or member.snapshot.error or None,
    )
