"""Declarations as the listing route shows them: how far each has come, and no secret. No I/O."""

import re
from typing import Any, Literal

from pydantic import BaseModel, Field

from hostler_common.spec.versions import Stage
from hostler_master.declarations.kept_replicas import can_keep
from hostler_master.declarations.node_status import NodeStatus, key_of, statuses_of
from hostler_master.declarations.rollout import ARRIVING, CHANGING, failure_that_stops
from hostler_master.fleet.registry import Registry
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.status.cluster_status import ClusterStatus
from hostler_master.status.replica_rows import download_row
from hostler_master.status.rows import DownloadRow
from hostler_master.store.declarations import Declaration

State = Literal["downloading", "updating", "loading", "ready", "failed"]

HIDDEN = "[redacted]"

_VARIABLE = re.compile(r"\$\{[\w:]+\}|\{\w+\}")
_FLAG = re.compile(r"--[a-z][a-z0-9._-]*|-[a-z]{1,5}")
_SECRET_FLAG = re.compile(r"-*[\w.-]*(key|token|secret|password|passwd|auth|authorization)", re.IGNORECASE)
_SECRET_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)|(?<=\?)\S+")


class FileRow(BaseModel):
    path: str
    size: int
    hash: str = Field(description="sha256, or git's SHA-1 for a small file")


class NodeStatusRow(BaseModel):
    node_id: str
    state: str = Field(
        description="waiting, downloading, staged, updating, loading, ready, stopped, leaving, failed, "
        "refused or clash"
    )
    version: str | None = Field(description="The one that it serves")
    kept: bool = Field(description="It is one of the declaration's `replicas`")
    download: DownloadRow | None
    error: str | None


class DeclarationRow(BaseModel):
    name: str
    public_id: str | None = Field(description="Null until a node offers it")
    state: State
    error: str | None
    version: str
    document: dict[str, Any] = Field(description="As it was applied, without secrets")
    commit: str | None = Field(description="Of its hf: weights")
    files: list[FileRow]
    size: int
    replicas: int
    loaded: int = Field(description="On this master's nodes")
    nodes: list[NodeStatusRow]


class DeclarationStatus:
    def __init__(self, registry: Registry, ledger_cache: LedgerCache, cluster: ClusterStatus) -> None:
        self._registry = registry
        self._ledger_cache = ledger_cache
        self._cluster = cluster

    def describe(self, row: Declaration) -> DeclarationRow:
        version, connections = row.wanted, self._registry.nodes
        assert version is not None
        statuses = statuses_of(row, self._registry)
        # A master that runs no models is worth a line only if nothing else explains a failure.
        nodes = [
            status
            for status in statuses.values()
            if self._cluster.node_lister.is_listed(connections[status.node_id])
        ]
        nodes = nodes or list(statuses.values())
        entry = self._ledger_cache.by_key.get(key_of(row.name))
        if entry and entry.disabled:
            progress: tuple[State, str] = "failed", f"it is disabled; run `hostler enable {entry.ids[0]}`"
        elif not (nodes or row.failure) and self._registry.peers.elsewhere:
            progress = "failed", "no node of this master takes it; ask another master about its nodes"
        else:
            progress = _progress(row, nodes, has_id=entry is not None)
        placement = {key: value for key, value in (("nodes", row.nodes), ("replicas", row.replicas)) if value}
        files = version.pin.files if version.pin else ()
        return DeclarationRow(
            name=row.name,
            public_id=entry.ids[0] if entry else None,
            state=progress[0],
            error=progress[1] or None,
            version=version.id,
            document=_without_secrets(version.document) | placement,
            commit=version.pin.commit if version.pin else None,
            files=[FileRow(path=file.path, size=file.size, hash=file.hash) for file in files],
            size=version.pin.size if version.pin else 0,
            replicas=row.replicas,
            loaded=sum(status.is_loaded for status in nodes),
            nodes=[
                NodeStatusRow(
                    node_id=status.node_id,
                    state=_node_state(status),
                    version=status.serving or None,
                    kept=status.node_id in row.kept_on,
                    download=download_row(connections[status.node_id], row.name)
                    if status.stage is not Stage.CLASH
                    else None,
                    error=status.error or status.load_error or None,
                )
                for status in nodes
            ],
        )


def _progress(row: Declaration, statuses: list[NodeStatus], *, has_id: bool) -> tuple[State, str]:
    if row.failure:
        return "failed", f"the rollout has stopped, and the earlier version serves: {row.failure}"
    chosen = [status for status in statuses if status.is_selected]
    active = [status for status in chosen if status.is_in_service]
    if any(status.stage in ARRIVING for status in active):
        return "downloading", ""
    if any(status.stage in CHANGING for status in active) or failure_that_stops(row, chosen):
        return "updating", ""
    if not any(status.stage is Stage.CURRENT for status in active):
        return "failed", _why_none_serves(row, chosen)
    able = list(filter(can_keep, chosen))
    healthy = [status for status in able if not status.load_error]
    unseen = set(row.kept_on).difference(status.node_id for status in statuses)
    loaded = len(unseen) + sum(status.is_loaded and status.node_id in row.kept_on for status in able)
    if row.replicas and not (loaded or healthy):
        return "failed", _causes([(status.node_id, status.load_error) for status in able])
    if row.is_rolling_out or row.is_moving:
        return "updating", ""
    return "loading" if not has_id or loaded < min(row.replicas, len(healthy) + len(unseen)) else "ready", ""


def _why_none_serves(row: Declaration, chosen: list[NodeStatus]) -> str:
    if not chosen:
        return (
            "no connected node matches its `nodes`"
            if row.nodes
            else "no node is connected; `hostler join` one"
        )
    return _causes([(status.node_id, status.error or "it is drained or stopping") for status in chosen])


def _causes(by_node: list[tuple[str, str]]) -> str:
    """Lists each cause once, with the nodes that have it."""
    groups: dict[str, list[str]] = {}
    for node_id, cause in by_node:
        groups.setdefault(cause, []).append(node_id)
    return "; ".join(f"{', '.join(nodes[:10])}: {cause}" for cause, nodes in list(groups.items())[:5])


def _node_state(status: NodeStatus) -> str:
    if not status.is_selected:
        return "leaving"
    if status.stage is not Stage.CURRENT:
        return status.stage
    if status.is_loaded:
        return "ready"
    if status.is_resident:
        return "loading"
    return "failed" if status.load_error else "stopped"


def _without_secrets(document: dict[str, Any]) -> dict[str, Any]:
    shown = dict(document)
    for key, value in document.items():
        if key == "api_key":
            shown[key] = _hidden(value)
        elif key == "env":
            shown[key] = {name: _hidden(text) for name, text in value.items()}
        elif key in ("args", "command"):
            shown[key] = [
                _hidden(word) if _SECRET_FLAG.fullmatch(before) else _without_value(word)
                for before, word in zip(["", *value], value, strict=False)
            ]
        elif key in ("weights", "url"):
            shown[key] = _SECRET_IN_URL.sub(HIDDEN, value)
    return shown


def _hidden(text: str) -> str:
    return text if _VARIABLE.fullmatch(text) else HIDDEN


def _without_value(word: str) -> str:
    """Hides an argument's value, as any may be a secret, whatever its flag is called."""
    flag, equals, value = word.partition("=")
    if not _FLAG.fullmatch(flag):
        return _hidden(word)
    return f"{flag}={_hidden(value)}" if equals else flag
