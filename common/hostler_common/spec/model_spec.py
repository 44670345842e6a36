"""`ModelSpec`: what a model is, whichever file or declaration describes it. No I/O.

An edit restarts only the part that it touches:

| Part           | After an edit to it                                            |
|----------------|----------------------------------------------------------------|
| its EngineSpec | running requests finish, and the next one starts a new backend |
| `policy`       | nothing restarts                                               |
| `tools`        | the servers that changed restart                               |
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hostler_common.errors import Problem
from hostler_common.spec.engines import ENGINE_INFO
from hostler_common.spec.hub import Layout, Pin, Reference, names_hub, parse_reference


def is_url(location: str) -> bool:
    return re.match(r"https?://", location, re.IGNORECASE) is not None


@dataclass(frozen=True)
class Weights:
    """The files that a model is made of. Each is a path, a URL or a name on the hub."""

    model: str = ""
    embedder: str = ""  # It serves embeddings or reranking, alone or beside `model`.
    projector: str = ""
    draft: str = ""
    chat_template: str = ""
    adapters: tuple[str, ...] = ()
    adapter_scale: float = 1.0
    is_any_kind: bool = False  # `model` may be an embedder too, which only its header can tell.

    def locations(self) -> dict[str, list[str]]:
        """Returns the files that are set, by field."""
        names = ("model", "embedder", "projector", "draft", "chat_template")
        single = {name: [location] for name in names if (location := getattr(self, name))}
        return {**single, "adapters": list(self.adapters)} if self.adapters else single


@dataclass(frozen=True)
class Placement:
    gpus: float | Literal["auto"] = "auto"  # A number below 1 is a share of one GPU.
    memory: int | None = None  # In bytes. Left out, it is measured or estimated.
    cpu_only: bool = False

    @property
    def is_by_memory(self) -> bool:
        return self.gpus == "auto" or self.memory is not None


@dataclass(frozen=True)
class Policy:
    """How the node treats a running backend, and the requests that it sends there."""

    ttl: float | None = None
    pinned: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    client_kwargs_win: bool = False


class ServerEntry(NamedTuple):
    """One MCP server, as the model's file has it."""

    name: str
    definition: Any
    beside: Mapping[str, Any]  # The keys that stand beside the definition in a list.
    place: str  # Its path in the file.


@dataclass(frozen=True)
class Tools:
    enabled: bool | None = None  # Left unsaid, its toolsets are served and its own servers are not.
    host: str = "node"  # It is "node" or "backend".
    servers: Sequence[ServerEntry] = field(default=(), repr=False)
    toolsets: Sequence[str] = ()


@dataclass(frozen=True)
class Origin:
    """Where a spec was read from, so that a message can name the file and the key as they were written."""

    file: Path
    keys: Mapping[str, str] = field(default_factory=dict)  # The file's names for fields, where they differ.
    warnings: Sequence[Problem] = ()  # They name the settings that do nothing.
    secrets: Sequence[str] = field(default=(), repr=False)  # The file has these under keys of its own.

    def problem(self, name: str, message: str) -> Problem:
        """`name` is a field of the spec or of one of its parts. It may go on, as in `env.HOME`."""
        first, dot, rest = name.partition(".")
        return Problem(str(self.file), self.keys.get(first, first) + dot + rest, message)


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """The part of a model that its engine is started with."""

    name: str  # The model's local ID.
    engine: str  # It is empty for a model that only has tools.
    weights: Weights = Weights()
    context: int = 0
    slots: int = 0
    placement: Placement = Placement()
    args: tuple[str, ...] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    options: Any = field(default=None, repr=False)  # Only its engine reads them.


@dataclass(frozen=True, kw_only=True)
class ModelSpec(EngineSpec):
    origin: Origin
    policy: Policy = Policy()
    tools: Tools = Tools()
    identity: str = ""  # Replicas with the same text here are one model, whatever else differs.
    chat_format: Any = "AutoGuess"  # The engine's own prompt format, which counts for the identity.
    trusts_remote_code: bool = False

    @property
    def reference(self) -> Reference | None:
        """Parses its `hf:` weights, if it has any. Raises ValueError."""
        name = next(filter(names_hub, (self.weights.model, self.weights.embedder)), None)
        if name is None:
            return None
        return parse_reference(name, ENGINE_INFO[self.engine].layout, with_code=self.trusts_remote_code)

    def with_downloaded(self, pin: Pin, folder: Path) -> "ModelSpec":
        """Returns it with the downloaded files in place of its `hf:` name."""
        weights, path = self.weights, str(folder / pin.weights)
        if not names_hub(weights.model):
            return replace(self, weights=replace(weights, embedder=path))
        takes_projector = pin.projector and ENGINE_INFO[self.engine].layout is Layout.GGUF
        projector = weights.projector or (str(folder / pin.projector) if takes_projector else "")
        return replace(self, weights=replace(weights, model=path, projector=projector))


def toolset_names(names: Iterable[str]) -> list[str]:
    """Returns each name once, in order, and without the suffix of its file."""
    return sorted({re.sub(r"(?i)\.mcp\.json\Z", "", name) for name in names if name})
