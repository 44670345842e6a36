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

import msgspec

from hostler_common.errors import Problem
from hostler_common.spec import engine_flags
from hostler_common.spec.engines import ENGINE_INFO
from hostler_common.spec.flags import Flag, Flags
from hostler_common.spec.hub import Layout, Pin, Reference, parse_reference
from hostler_common.spec.hub_names import names_hub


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
    # The rest come from flags.
    devices: int = 0  # It runs on exactly so many GPUs. With 0, any number will do.
    fraction: float = 0  # The engine's own memory fraction, as it was given.
    share: float = 0  # That fraction makes it take this much of each GPU, whatever `memory` says.

    @property
    def is_by_memory(self) -> bool:
        return not self.share and (self.gpus == "auto" or self.memory is not None)


@dataclass(frozen=True)
class Policy:
    """How the node treats a running backend, and the requests that it sends there."""

    ttl: float | None = None
    pinned: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    client_kwargs_win: bool = False
    system_prompt: str = ""  # It is for a chat that has none of its own.
    shares_cache: bool = False  # A request may use what the engine has cached for another owner.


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
    # These are the keys' own values, for the fields that flags have set.
    before_flags: Mapping[str, Any] = field(default_factory=dict)

    def key(self, name: str) -> str:
        return self.keys.get(name, name)

    def problem(self, name: str, message: str) -> Problem:
        """`name` is a field of the spec or of one of its parts. It may go on, as in `env.HOME`."""
        first, dot, rest = name.partition(".")
        return Problem(str(self.file), self.key(first) + dot + rest, message)


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """The part of a model that its engine is started with."""

    name: str  # The model's local ID.
    engine: str  # It is empty for a model that only has tools.
    weights: Weights = Weights()
    context: int = 0
    slots: int = 0
    placement: Placement = Placement()
    sleeps: bool = False  # When it is evicted, its engine keeps running with the weights in RAM.
    args: tuple[str, ...] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    options: Any = field(default=None, repr=False)  # Only its engine reads them.
    config_flags: tuple[Flag, ...] = field(default=(), repr=False)  # They are in a file that `args` names.

    @property
    def flags(self) -> Flags:
        """The flags in its variables, its engine's config file and its arguments, the strongest last."""
        syntax, start = engine_flags.find_syntax(self.engine, self.args)
        return Flags([*syntax.from_variables(self.env), *self.config_flags, *syntax.parse(self.args[start:])])


@dataclass(frozen=True, kw_only=True)
class ModelSpec(EngineSpec):
    origin: Origin
    policy: Policy = Policy()
    tools: Tools = Tools()
    identity: str = ""  # Replicas with the same text here are one model, whatever else differs.
    chat_format: Any = "AutoGuess"  # The engine's own prompt format, which counts for the identity.

    @property
    def reference(self) -> Reference | None:
        """Parses its `hf:` weights, if it has any. Raises ValueError."""
        name = next(filter(names_hub, (self.weights.model, self.weights.embedder)), None)
        if name is None:
            return None
        layout, flags = ENGINE_INFO[self.engine].layout, self.flags
        draft = "" if layout is not Layout.GGUF or self.weights.draft else engine_flags.draft_type(flags)
        return msgspec.structs.replace(
            parse_reference(name, layout),
            with_code=layout is not Layout.GGUF and engine_flags.trusts_remote_code(flags),
            mistral_format=engine_flags.loads_mistral_format(flags),
            # A simple drafter is a whole model, which its owner must name.
            draft="" if draft == "simple" else draft,
        )

    def with_downloaded(self, pin: Pin, folder: Path) -> "ModelSpec":
        """Returns it with the downloaded files in place of its `hf:` name."""
        weights, path = self.weights, str(folder / pin.weights)
        if not names_hub(weights.model):
            return replace(self, weights=replace(weights, embedder=path))
        weights = replace(weights, model=path)
        if ENGINE_INFO[self.engine].layout is Layout.GGUF:
            if pin.projector and not (weights.projector or engine_flags.wants_no_projector(self.flags)):
                weights = replace(weights, projector=str(folder / pin.projector))
            if pin.draft and not weights.draft:
                weights = replace(weights, draft=str(folder / pin.draft))
        return replace(self, weights=weights)


def toolset_names(names: Iterable[str]) -> list[str]:
    """Returns each name once, in order, and without the suffix of its file."""
    return sorted({re.sub(r"(?i)\.mcp\.json\Z", "", name) for name in names if name})
