"""A model as this node serves it: its spec, checked against the host and with its files measured. No I/O."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, TypeGuard

from hostler_common.apis.base import Task
from hostler_common.errors import Problem
from hostler_common.spec.flags import Flag
from hostler_common.spec.model_spec import EngineSpec, Policy
from hostler_common.spec.shards import shards
from hostler_mcp.definition import Finding, ServerConfig
from hostler_mcp.redaction import Redactor
from hostler_node.models.card import ModelCard


@dataclass(frozen=True, kw_only=True)
class BackendSpec(EngineSpec):
    """All that a backend is started with. Two that are equal can use the same running backend."""

    fingerprints: Mapping[str, list[str]]  # With these, replacing a file counts as an edit.
    edition: str = ""  # With this, so does a change to any byte that the fingerprints leave out.
    servers: Mapping[str, ServerConfig]  # These are the MCP servers that the backend hosts itself.

    def __hash__(self) -> int:
        return hash(self.name)

    def mentions(self) -> list[str]:
        """Returns every setting that may be the path of a file that it reads."""
        return [*chain(*self.weights.locations().values()), *self.args]

    def files(self) -> list[Path]:
        """Returns the files and folders on this host that the model is made of."""
        named = chain(*self.weights.locations().values())
        return [shard for each in named if os.path.isabs(each) for shard in shards(Path(each))]


@dataclass(frozen=True)
class Contents:
    """All that decides a model's answers and that its identity leaves out."""

    settings: Mapping[str, str]  # It has a digest for each flag or group of files.
    digest: str | None  # It covers those and every byte. It is None while a file is being hashed.
    edition: str  # It changes when any of the files does, and not when one has been hashed.


@dataclass(frozen=True)
class ToolSpec:
    enabled: bool  # MCP is on for both the router and the model
    host: str  # "backend" or "node"
    servers: Mapping[str, ServerConfig]  # its own, without those that are disabled or cannot run
    toolsets: tuple[str, ...] = ()  # the names of those that it uses, which the node hosts
    findings: tuple[Finding, ...] = ()
    toolset_digest: str = ""  # only a toolset has one
    written: Mapping[str, Any] = field(default_factory=dict, repr=False)  # with variables as their text


@dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """One revision of a model or a toolset. An edit makes a new one, and running requests keep the old."""

    name: str
    file: Path
    tools: ToolSpec
    identity_parts: dict[str, str]
    identity: str
    redactor: Redactor
    created: int = 0
    version: str = ""  # of its declaration
    contents: Contents | None = None  # It is None for a model that only has tools.
    env_files: frozenset[Path] = frozenset()  # Its MCP servers take variables from these.
    keys: Mapping[str, str] = field(default_factory=dict)  # As in Origin, for remedies that name a key.
    warnings: tuple[Problem, ...] = ()  # They name the settings that do nothing.

    @property
    def other_files(self) -> frozenset[Path]:
        """The files whose contents count, apart from its own file and its weights."""
        return self.env_files

    @property
    def contents_digest(self) -> str:
        return (self.contents and self.contents.digest) or ""

    @property
    def capabilities(self) -> list[str]:
        return ["tools"] if self.tools.enabled else []


@dataclass(frozen=True, eq=False, kw_only=True)
class EngineModel(Model):
    """A model that runs on an engine. Any other has only tools."""

    backend: BackendSpec
    policy: Policy
    weights_digest: str
    size: int
    card: ModelCard
    answer_flags: tuple[Flag, ...]  # These are the flags that can change its answers.

    @property
    def other_files(self) -> frozenset[Path]:
        return self.env_files.union(filter(None, [self.card.template_file]))

    @property
    def capabilities(self) -> list[str]:
        held = {
            "completion": self.card.serves.get(Task.COMPLETION),
            "vision": self.backend.weights.projector,
            "embedding": self.card.serves.get(Task.EMBEDDING),
            "rerank": self.card.serves.get(Task.RERANK),
        }
        return [*(name for name, present in held.items() if present), *super().capabilities]


def backend_hosts_tools(model: Model) -> TypeGuard[EngineModel]:
    return isinstance(model, EngineModel) and bool(model.backend.servers)
