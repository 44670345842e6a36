"""Which replicas are listed, and the row of each. No I/O.

A row is made from its facts and nothing else. Facts are cheap to gather and to compare, so the dashboard's
feed gathers them all every second, and makes only the rows whose facts have changed.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from hostler_common.config.settings import Models
from hostler_common.rpc import route_pb2
from hostler_common.spec.versions import Stage
from hostler_master.accounts.caller import Caller
from hostler_master.declarations.cache import DeclarationCache
from hostler_master.declarations.node_status import key_of
from hostler_master.fleet.known_nodes import KnownNodes
from hostler_master.fleet.pool import Pool
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import NodeConnection, Replica
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.routing.tool_homes import ToolHomes
from hostler_master.status.rows import DownloadRow, ReplicaRow
from hostler_master.store.ledger import LedgerEntry, ModelKey, by_local_id

Differences = dict[str, list[str]]  # by same-named model, the fields that differ


class ReplicaFacts(msgspec.Struct, frozen=True, gc=False):
    node_id: str | None
    local_id: str
    ids: Sequence[str] = ()  # the public ID, then its aliases
    disabled: bool = False
    report: route_pb2.Model | None = None  # None for a download with no model yet, and for a missing node
    is_up: bool = False
    available: bool = False
    resting: bool = False
    leases: int = 0
    queued: int = 0
    declared: bool = False  # only for a download with no model yet
    kept: bool = False
    tool_home: bool = False
    home_notice: str = ""  # Only one replica of each model has it.
    download: DownloadRow | None = None
    differs: Differences | None = None
    is_hidden_by_alias: bool = False
    has_stopped_rollout: bool = False
    is_unmatched: bool = False  # its files are not known to equal those of the replicas that take requests
    odd_copy_of: str = ""  # the node whose copy of a toolset is another

    @property
    def name(self) -> str:
        return self.ids[0] if self.ids else self.local_id


class ReplicaLister:
    def __init__(
        self,
        settings: Models,
        registry: Registry,
        known_nodes: KnownNodes,
        ledger_cache: LedgerCache,
        homes: ToolHomes,
        cache: DeclarationCache,
    ) -> None:
        self._settings = settings
        self._registry = registry
        self._known_nodes = known_nodes
        self._ledger_cache = ledger_cache
        self._homes = homes
        self._cache = cache
        self._ledger_reading = -1
        self._namesakes: dict[str, list[LedgerEntry]] = {}  # by local ID

    def facts(self, caller: Caller) -> Iterator[ReplicaFacts]:
        """Yields the facts of each replica that the caller may see. The cluster may change meanwhile."""
        everything = self._all_facts()
        return (each for each in everything if caller.sees(each.name)) if caller.models else everything

    def _all_facts(self) -> Iterator[ReplicaFacts]:
        self._follow_ledger()
        differences, missing, shown = self._differences(), self._known_nodes.missing(), set()
        for connection in list(self._registry.nodes.values()):
            here = self._on_node(connection, differences)
            shown.update([facts.ids[0] for facts in here if facts.ids])
            yield from here
        for entry in self._ledger_cache.by_key.values():
            nodes: list[str | None] = [node for node in entry.holders if node in missing] if missing else []
            if not nodes and entry.holders and entry.ids[0] not in shown:
                nodes = [None]
            for node_id in nodes:
                yield ReplicaFacts(node_id, entry.local_id, entry.ids, entry.disabled)

    def _on_node(self, node: NodeConnection, differences: dict[ModelKey, Differences]) -> list[ReplicaFacts]:
        node_id, is_up, accepts = node.node_id, node.departed_at is None, node.accepts_requests
        by_key, aliases, declarations = self._ledger_cache.by_key, self._settings.aliases, self._cache.rows
        queued = dict(node.heartbeat.queued) if is_up else {}
        downloads = node.downloads if is_up else {}
        now, found = self._registry.clock(), []
        for name, replica in node.replicas.items():
            named = by_key.get(replica.key)
            entry = named or self._last_held(name, node_id)
            if entry is None and not is_up:
                continue
            report, ids = replica.report, entry.ids if entry else ()
            pool = self._registry.pools.get(replica.key)
            is_odd = pool is not None and replica in pool.odd_copies
            observed, declaration = node.observed_states.get(name), declarations.get(name)
            found.append(
                ReplicaFacts(
                    node_id,
                    name,
                    ids,
                    entry is not None and entry.disabled,
                    report,
                    is_up,
                    available=accepts and named is not None and not (named.disabled or is_odd),
                    is_unmatched=is_up
                    and bool(report.settings)
                    and (is_odd or (entry is not None and not named)),
                    resting=replica.breaker.is_open(now),
                    leases=replica.leases,
                    queued=queued.get(name, 0),
                    kept=is_up and observed is not None and observed.assignment.keep_loaded,
                    tool_home=entry is not None and self._homes.node_of(entry) == node_id,
                    home_notice=self._home_notice(named, pool, node_id),
                    download=download_row(node, name) if name in downloads else None,
                    differs=differences.get(entry.key) if differences and entry else None,
                    is_hidden_by_alias=bool(ids and ids[0] in aliases and ids[0] not in aliases[ids[0]]),
                    has_stopped_rollout=bool(
                        declaration and declaration.failure and "declaration" in report.identity_parts
                    ),
                    odd_copy_of=self._other_copy(replica) if report.toolset_digest else "",
                )
            )
        return found + [self._download_only(node, name) for name in downloads.keys() - node.replicas]

    def _download_only(self, node: NodeConnection, name: str) -> ReplicaFacts:
        is_declared = name in node.observed_states and node.observed_states[name].stage != Stage.CLASH
        entry = self._ledger_cache.by_key.get(key_of(name)) if is_declared else None
        ids, download = entry.ids[:1] if entry else (), download_row(node, name)
        return ReplicaFacts(node.node_id, name, ids, is_up=True, declared=is_declared, download=download)

    def _home_notice(self, entry: LedgerEntry | None, pool: Pool | None, node_id: str) -> str:
        if entry is None or pool is None or not entry.home or node_id != next(iter(pool.replicas), None):
            return ""
        return self._homes.notice(entry, pool)

    def _last_held(self, name: str, node_id: str) -> LedgerEntry | None:
        """Returns what the node had under this name before its file broke."""
        return next((each for each in self._namesakes.get(name, ()) if node_id in each.holders), None)

    def _other_copy(self, replica: Replica) -> str:
        """Returns a node whose copy of the toolset differs, if any.

        A toolset keeps its ID through edits, so nothing else shows that.
        """
        pool = self._registry.pools.get(replica.key)
        first = next(iter(pool.replicas.values())) if pool else replica
        return "" if first.report.toolset_digest == replica.report.toolset_digest else first.node.node_id

    def _follow_ledger(self) -> None:
        if self._ledger_reading != self._ledger_cache.readings:
            self._ledger_reading = self._ledger_cache.readings
            self._namesakes = by_local_id(self._ledger_cache.by_key.values())

    def _differences(self) -> dict[ModelKey, Differences]:
        found = {}
        for entries in (entries for entries in self._namesakes.values() if len(entries) > 1):
            known = [
                (entry, identity_parts)
                for entry in entries
                if (identity_parts := self._identity_parts(entry)) is not None
            ]
            for entry, ours in known:
                found[entry.key] = {
                    other.ids[0]: _differing(ours, theirs) for other, theirs in known if other is not entry
                }
        return found

    def _identity_parts(self, entry: LedgerEntry) -> dict[str, str] | None:
        """Returns the parts of a model's identity, from any node that has it or had it when it left."""
        for node in filter(None, map(self._registry.nodes.get, entry.holders)):
            if (replica := node.replicas.get(entry.local_id)) and replica.key == entry.key:
                return dict(replica.report.identity_parts)
        return None


def replica_row(facts: ReplicaFacts, caller: Caller) -> ReplicaRow:
    """Makes a replica's row, without anything that may name a model or a tool that the caller may not see."""
    naming: dict[str, Any] = {
        "public_id": facts.ids[0] if facts.ids else None,
        "aliases": facts.ids[1:],
        "local_id": facts.local_id,
        "node_id": facts.node_id,
        "disabled": facts.disabled,
        "download": facts.download,
    }
    report, is_up, download = facts.report, facts.is_up, facts.download
    if report is None:
        if download is None:
            return ReplicaRow(**naming)
        size, error = download.size or 0, download.error
        return ReplicaRow(**naming, state="downloading", error=error, declared=facts.declared, size=size)
    capabilities = list(report.capabilities)
    return ReplicaRow(
        **naming,
        available=facts.available,
        loaded=is_up and report.state == "ready",
        state="down" if not is_up else report.state if report.identity else "broken",
        resting=facts.resting,
        error=report.error or None,
        declared="declaration" in report.identity_parts,
        kept=facts.kept,
        differs={other: fields for other, fields in (facts.differs or {}).items() if caller.sees(other)},
        leases=facts.leases,
        queued=facts.queued,
        gpus=list(report.gpus) if is_up else [],
        memory=report.memory or None,
        memory_source=report.memory_source or None,
        too_large=report.too_large,
        spills_to_ram=report.spills,
        warnings=[*report.warnings, *_warnings(facts)],
        mcp_enabled=report.mcp,
        tool_host=report.tool_host,
        tool_home=facts.tool_home,
        tool_errors={} if caller.has_tool_patterns else {**report.tool_errors, **_copy_error(facts)},
        toolsets=[name for name in report.toolsets if caller.sees(name)],
        backend_mode=report.backend,
        capabilities=capabilities,
        has_llm="completion" in capabilities,
        has_embeddings="embedding" in capabilities,
        has_multimodal="vision" in capabilities,
        filename=report.filename,
        size=report.size,
        created=report.created,
        model_hash=report.weights,
        loads=report.loads,
        evictions=report.evictions,
    )


def download_row(node: NodeConnection, local_id: str) -> DownloadRow | None:
    if (download := node.downloads.get(local_id)) is None:
        return None
    progress = node.heartbeat.downloads.get(local_id) or route_pb2.Progress()
    return DownloadRow(
        bytes=min(progress.bytes, download.size),
        size=download.size or None,
        bytes_per_second=progress.bytes_per_second,
        error=download.error or None,
    )


def _warnings(facts: ReplicaFacts) -> Iterator[str]:
    if facts.is_hidden_by_alias:
        yield f"models.aliases gives the name {facts.name} to another model, so no request reaches this one"
    if facts.is_unmatched and facts.report:
        if facts.report.version and not facts.report.is_hashing:
            yield "takes no inference, as its files or its node's extra_args differ from the other nodes'"
        else:
            yield "takes requests once the nodes have hashed its files, and found them to be the same"
    if facts.home_notice:
        yield facts.home_notice
    if facts.has_stopped_rollout:
        yield "its last rollout has stopped; `hostler model list` says why"


def _copy_error(facts: ReplicaFacts) -> dict[str, str]:
    other = facts.odd_copy_of
    return {"file": f"differs from the one on node {other}; give each node the same"} if other else {}


def _differing(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    for replaces_all in ("declaration", "router_identity"):
        if replaces_all in ours or replaces_all in theirs:
            return [replaces_all]
    return sorted(field for field in ours | theirs if ours.get(field) != theirs.get(field)) or [
        "file_contents"
    ]
