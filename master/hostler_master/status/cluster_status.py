"""The cluster as the listing routes show it. No I/O."""

from collections import defaultdict
from typing import NamedTuple

from hostler_common import route_pb2
from hostler_common.config import Config
from hostler_common.declarations import Stage
from hostler_master.accounts.caller import Caller
from hostler_master.declarations.book import Book
from hostler_master.declarations.sites import key_of
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import Member, Replica
from hostler_master.routing.aliases import Aliases
from hostler_master.routing.directory import Directory
from hostler_master.routing.resolver import not_found
from hostler_master.routing.tool_homes import ToolHomes
from hostler_master.status.rows import AliasRow, DeviceRow, DownloadRow, NodeRow, RefusedRow, ReplicaRow
from hostler_master.store.public_ids import LedgerEntry


class Served(NamedTuple):
    described_by: Replica
    loaded: list[Replica]

    @property
    def report(self) -> route_pb2.Model:
        return self.described_by.report


class ClusterStatus:
    def __init__(
        self,
        config: Config,
        registry: Registry,
        directory: Directory,
        homes: ToolHomes,
        aliases: Aliases,
        book: Book,
    ) -> None:
        self._config = config
        self._aliases = aliases
        self._book = book
        self._registry = registry
        self._directory = directory
        self._homes = homes

    def served(self, caller: Caller) -> dict[str, Served]:
        """Each enabled model that has weights and a replica, by its ID."""
        entries = sorted(self._directory.by_key.values(), key=lambda entry: entry.ids[0])
        return {entry.ids[0]: model for entry in entries if (model := self._served(entry.ids[0], caller))}

    def callable_names(self, caller: Caller) -> dict[str, Served]:
        """Each model that is served, and each alias of one."""
        names = sorted(
            {*(entry.ids[0] for entry in self._directory.by_key.values()), *self._config.models.aliases}
        )
        return {name: model for name in names if (model := self._behind(name, caller))}

    def callable_as(self, name: str, caller: Caller) -> Served:
        """By any name that a request could give. Raises NotFound."""
        if model := self._behind(self._aliases.untagged(name), caller):
            return model
        raise not_found(name)

    def aliases(self, caller: Caller) -> list[AliasRow]:
        return [
            AliasRow(name=name, models=ids, serving=next(filter(self._is_up, ids), None))
            for name, ids in sorted(self._aliases.visible_to(caller).items())
        ]

    def is_listed(self, member: Member) -> bool:
        """A master's own node is left out while it has nothing to do with any model."""
        is_masters_own = member.address == "local" and self._config.cluster.role == "master"
        is_involved = any(holding.stage != Stage.REFUSED for holding in member.holdings.values())
        return (
            not is_masters_own
            or is_involved
            or bool(member.replicas or member.downloads or member.snapshot.error)
        )

    def default_model(self, capability: str, caller: Caller) -> str | None:
        """The only loaded model that can do this, or else the only one at all."""
        served = self.served(caller)
        able = [name for name, model in served.items() if capability in model.report.capabilities]
        names = [name for name in able if served[name].loaded] or able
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
            for name in (
                member.downloads.keys() - member.replicas.keys() if member.departed_at is None else ()
            ):
                rows.append(self._download_only_row(member, name))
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
        return [
            _node_row(member, self._visible_on(member, caller), self._declaration_errors(member, caller))
            for _, member in members
            if self.is_listed(member)
        ]

    def refused(self) -> list[RefusedRow]:
        return [
            RefusedRow(
                node_id=node.node_id or None, address=node.address, reason=node.reason, attempts=node.attempts
            )
            for node in sorted(self._registry.refused.recent(), key=lambda node: (node.node_id, node.address))
        ]

    def _behind(self, name: str, caller: Caller) -> Served | None:
        ids = self._config.models.aliases.get(name, [name])
        return next(filter(None, (self._served(public_id, caller) for public_id in ids)), None)

    def _served(self, public_id: str, caller: Caller) -> Served | None:
        entry = self._directory.by_id.get(public_id)
        pool = self._registry.pools.get(entry.key) if entry else None
        if (
            entry is None
            or pool is None
            or not entry.weights
            or entry.disabled
            or not caller.sees(entry.ids[0])
        ):
            return None
        replicas = pool.replicas.values()
        oldest = min(replicas, key=lambda each: (not each.report.HasField("card"), each.report.created))
        return Served(oldest, [replica for replica in replicas if replica.is_loaded])

    def _is_up(self, public_id: str) -> bool:
        entry = self._directory.by_id.get(public_id)
        pool = self._registry.pools.get(entry.key) if entry and not entry.disabled else None
        return pool is not None and any(replica.node.accepts_requests for replica in pool.replicas.values())

    def _declaration_errors(self, member: Member, caller: Caller) -> dict[str, str]:
        orphan = "the master's store lacks this declaration; apply it again, or `hostler model remove` it"
        errors = {
            name: holding.error if name in self._book.rows else orphan
            for name, holding in member.holdings.items()
            if member.departed_at is None and caller.sees(name)
        }
        return {name: error for name, error in errors.items() if error}

    def _download_only_row(self, member: Member, name: str) -> ReplicaRow:
        is_declared = name in member.holdings and member.holdings[name].stage != Stage.CLASH
        entry = self._directory.by_key.get(key_of(name)) if is_declared else None
        return ReplicaRow(
            public_id=entry.ids[0] if entry else None,
            local_id=name,
            node_id=member.node_id,
            state="downloading",
            error=member.downloads[name].error or None,
            declared=is_declared,
            download=download_row(member, name),
            size=member.downloads[name].size,
        )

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
        holding = member.holdings.get(report.local_id)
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
            declared="declaration" in report.facets,
            kept=is_up and holding is not None and holding.terms.keep_loaded,
            download=download_row(member, report.local_id) if is_up else None,
            leases=replica.leases,
            queued=member.heartbeat.queued.get(report.local_id, 0) if is_up else 0,
            gpus=list(report.gpus) if is_up else [],
            memory=report.memory or None,
            memory_source=report.memory_source or None,
            too_large=report.too_large,
            spills_to_ram=report.spills,
            warnings=[*report.warnings, *self._hiding_alias(entry), *self._stopped_rollout(report)],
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

    def _hiding_alias(self, entry: LedgerEntry | None) -> list[str]:
        name = entry.ids[0] if entry else ""
        if name in self._config.models.aliases.get(name, [name]):
            return []
        return [f"models.aliases gives the name {name} to another model, so no request reaches this one"]

    def _stopped_rollout(self, report: route_pb2.Model) -> list[str]:
        row = self._book.rows.get(report.local_id) if "declaration" in report.facets else None
        return ["its last rollout has stopped; `hostler model list` says why"] if row and row.failure else []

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
    for replaces_all in ("declaration", "router_identity"):
        if replaces_all in ours or replaces_all in theirs:
            return [replaces_all]
    return sorted(field for field in ours | theirs if ours.get(field) != theirs.get(field))


def _narrowed(row: ReplicaRow, caller: Caller) -> ReplicaRow:
    """Without what may name another model, or a tool that the caller does not see."""
    row.differs = {other: fields for other, fields in row.differs.items() if caller.sees(other)}
    row.toolsets = [name for name in row.toolsets if caller.sees(name)]
    row.tool_errors = {} if caller.grant.tools else row.tool_errors
    return row


def download_row(member: Member, local_id: str) -> DownloadRow | None:
    if (download := member.downloads.get(local_id)) is None:
        return None
    progress = member.heartbeat.downloads.get(local_id) or route_pb2.Progress()
    return DownloadRow(
        bytes=min(progress.bytes, download.size),
        size=download.size or None,
        bytes_per_second=progress.bytes_per_second,
        error=download.error or None,
    )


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


def _node_row(member: Member, replicas: dict[str, Replica], declaration_errors: dict[str, str]) -> NodeRow:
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
        labels=dict(member.snapshot.labels),
        from_master=member.snapshot.from_master or "none",
        declaration_errors=declaration_errors,
        ranking=member.snapshot.ranking,
        ranking_error=member.snapshot.ranking_error or None,
        error=member.expelled or member.snapshot.error or None,
    )
