"""A model is three things, and an edit restarts only the one that it touches. No I/O.

| Part       | After an edit to it                                            |
|------------|----------------------------------------------------------------|
| EngineSpec | running requests finish, and the next one starts a new backend |
| Policy     | nothing restarts                                               |
| ToolSpec   | the servers that changed restart                               |

Servers that the backend hosts are started with it, so they are in its EngineSpec too.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hostler_common.errors import Problem
from hostler_common.spec.shards import shards
from hostler_mcp.definition import Finding, ServerConfig
from hostler_mcp.redaction import Redactor
from hostler_node.models.card import Card
from hostler_node.models.gguf import Purpose
from hostler_node.models.kcpps import EngineSettings

KOBOLD = "kobold"
LLAMA = "llama_sdcpp"
VLLM = "vllm"
SGLANG = "sglang"
COMMAND = "command"
EXTERNAL = "external"


@dataclass(frozen=True)
class Server:
    """How to start or reach an OpenAI-compatible server that is not a built-in engine."""

    weights: str = ""  # a path, or a name that the engine looks up on the hub itself
    command: tuple[str, ...] = field(default=(), repr=False)
    url: str = ""
    health: str = ""
    api_key: str = field(default="", repr=False)
    upstream_model: str = ""


@dataclass(frozen=True)
class EngineSpec:
    """What a backend is started with. Two that are equal can use the same running backend."""

    name: str  # the model's local ID
    kind: str  # one of the engines above
    settings: EngineSettings = field(hash=False)
    passthrough: Mapping[str, Any] = field(hash=False)  # the file's keys, if the engine reads them itself
    fingerprints: Mapping[str, list[str]] = field(hash=False)  # so that replacing a file is an edit too
    servers: Mapping[str, ServerConfig] = field(hash=False)  # the MCP servers that it hosts
    env: Mapping[str, str] = field(default_factory=dict, hash=False, repr=False)
    server: Server = field(default=Server(), hash=False)

    def mentions(self) -> list[str]:
        """Every setting that may be the path of a file that it reads."""
        files = (location for locations in self.settings.locations().values() for location in locations)
        return [*files, *self.settings.router_extra_args, self.server.weights, *self.server.command]

    def files(self) -> list[Path]:
        """The files and folders on this host that the model is made of."""
        named = [
            *(each for locations in self.settings.locations().values() for each in locations),
            self.server.weights,
        ]
        return [shard for each in named if os.path.isabs(each) for shard in shards(Path(each))]


@dataclass(frozen=True)
class Policy:
    """How the node treats a running backend, and the requests that it sends there."""

    ttl: float | None
    pinned: bool
    template_kwargs: Mapping[str, Any]
    client_kwargs_win: bool


@dataclass(frozen=True)
class ToolSpec:
    enabled: bool  # MCP is on for both the router and the model
    host: str  # "backend" or "node"
    servers: Mapping[str, ServerConfig]  # its own, without those that are disabled or cannot run
    toolsets: tuple[str, ...] = ()  # the names of those that it uses, which the node hosts
    findings: tuple[Finding, ...] = ()
    toolset_digest: str = ""  # only a toolset has one
    written: Mapping[str, Any] = field(default_factory=dict, repr=False)  # with variables as their text


@dataclass(frozen=True, eq=False)
class Model:
    """One revision of a model's file. An edit makes a new Model, and running requests keep the old one."""

    name: str
    file: Path
    engine: EngineSpec
    policy: Policy
    tools: ToolSpec
    facets: dict[str, str]
    identity: str
    weights: str  # a digest; empty for a model that only has tools
    size: int
    redactor: Redactor
    created: int = 0
    env_files: frozenset[Path] = frozenset()  # its servers'
    template_file: Path | None = None
    serves: Mapping[Purpose, bool] = field(default_factory=dict)  # what is left out is for the backend to say
    card: Card = field(default_factory=Card)
    warnings: tuple[Problem, ...] = ()  # of settings that do nothing

    @property
    def other_files(self) -> frozenset[Path]:
        """Those whose contents count, apart from its own file and its weights."""
        return self.env_files.union(filter(None, [self.template_file]))

    @property
    def capabilities(self) -> list[str]:
        held = {
            "completion": self.serves.get(Purpose.COMPLETION),
            "vision": self.engine.settings.mmproj,
            "embedding": self.serves.get(Purpose.EMBEDDING),
            "rerank": self.serves.get(Purpose.RERANK),
            "tools": self.tools.enabled,
        }
        return [name for name, present in held.items() if present]
