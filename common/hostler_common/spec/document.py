"""The keys of a `NAME.model.yaml`, and their rules. A declaration is the same document. No I/O."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    field_validator,
)

from hostler_common.apis import openai
from hostler_common.config.settings import Word
from hostler_common.config.shell_words import split_words
from hostler_common.config.validation import problems_from, unknown_key
from hostler_common.config.values import NODE_ID, no_listener_flags, parse_duration, parse_labels
from hostler_common.config.yaml_file import SettingsReader, compose
from hostler_common.errors import ConfigError, Problem
from hostler_common.sizes import parse_size
from hostler_common.spec import exposure
from hostler_common.spec.engines import ENGINE_INFO, SET_BY_HOSTLER, find_engine
from hostler_common.spec.flag_reading import read_flags
from hostler_common.spec.hub import Layout, Reference
from hostler_common.spec.hub_names import as_hub_name
from hostler_common.spec.model_spec import ModelSpec, Origin, Placement, Policy, Tools, Weights, toolset_names
from hostler_common.text import fold_key

SUFFIXES = (".model.yaml", ".model.yml")
PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
FOR_DECLARATIONS = ("nodes", "replicas")
NO_TTL = ("0", "-1", "never")
BESIDE_A_SHARE = "does nothing beside a share of a GPU, or none; remove one of the two"
MAX_REPLICAS = 2000

_NEEDS_A_PROCESS = ("weights", "context", "gpus", "memory", "args", "env")

Selector = list[str | dict[str, str]] | dict[str, str]  # node IDs and sets of labels, or one set


def parse_gpus(value: Any) -> float | str:
    if str(value).strip().lower() == "auto":
        return "auto"
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= (gpus := float(value)) <= 1 or (gpus > 1 and gpus.is_integer()):
            return gpus
    raise ValueError("must be auto, a share of one GPU such as 0.5, or a whole number")


def _variable_names(env: dict[str, str]) -> dict[str, str]:
    if any(not name or "=" in name or "\0" in name + value for name, value in env.items()):
        raise ValueError('write each as "NAME": "value", with no = in a name and no NUL character')
    return env


def _split(value: object) -> object:
    return split_words(value) if isinstance(value, str) else value


def _names(value: object) -> object:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _size(value: object) -> str:
    parse_size(value)
    return str(value)


def _ttl(value: object) -> str:
    if str(value).lower() not in NO_TTL:
        parse_duration(value)
    return str(value)


def _ids(text: str) -> list[str]:
    return re.findall(r"[^\s,;]+", text) or [text]


def _selector(value: object) -> Selector:
    items = [value] if isinstance(value, str) else value
    if not items or (isinstance(items, list) and not all(items)):
        raise ValueError("is empty; leave it out to use every node")
    if not isinstance(items, list):
        return parse_labels(items)
    items = [
        each
        for item in items
        for each in (_ids(item) if isinstance(item, str) and "=" not in item else [item])
    ]
    chosen = [parse_labels(item) if not isinstance(item, str) or "=" in item else item for item in items]
    if not all(isinstance(item, dict) or NODE_ID.fullmatch(item) for item in chosen):
        raise ValueError("must be node IDs such as [gpu-1, gpu-2], or labels such as {gpu: h100}")
    return chosen


Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Words = Annotated[list[Text], BeforeValidator(_split)]
Gpus = Annotated[float | Literal["auto"], PlainValidator(parse_gpus)]
Environment = Annotated[dict[str, str], AfterValidator(_variable_names)]


def placeholders_in(words: Sequence[str], env: Mapping[str, str]) -> set[str]:
    return set(PLACEHOLDER.findall(" ".join((*words, *env.values()))))


class Document(BaseModel):
    """Sizes and durations stay as they were typed, so that a listing can show them so."""

    model_config = ConfigDict(hide_input_in_errors=True)

    engine: str = "llama.cpp"
    weights: Text = ""
    context: Annotated[int, Field(ge=0, lt=2**63)] = 0
    parallel: Annotated[int, Field(ge=0, lt=2**63)] = 0
    gpus: Gpus = "auto"
    memory: Annotated[str, PlainValidator(_size)] = ""
    ttl: Annotated[str, PlainValidator(_ttl)] = ""
    pinned: bool = False
    sleep: bool = False
    share_cache: bool = False
    toolsets: Annotated[list[Text], BeforeValidator(_names)] = []
    args: Words = []
    env: Environment = {}
    command: Words = []
    health: str = openai.MODELS
    url: Text = ""
    api_key: Text = ""
    upstream_model: Text = ""
    native_apis: Annotated[
        list[Annotated[Literal["messages", "responses"], Word]], BeforeValidator(_names)
    ] = []
    system_prompt: Text = ""
    nodes: Annotated[Selector, PlainValidator(_selector)] = []
    replicas: Annotated[int, Field(ge=0, le=MAX_REPLICAS)] = 0

    @field_validator("engine")
    @classmethod
    def _known_engine(cls, typed: str) -> str:
        if (engine := find_engine(typed)) is None:
            *others, last = ENGINE_INFO
            remedy = "for any other server, use command, or external if it is already running"
            raise ValueError(f"must be {', '.join(others)} or {last}; {remedy}")
        return engine.name

    @field_validator("health")
    @classmethod
    def _path(cls, path: str) -> str:
        if not re.fullmatch(r"[\w./~-]+", path):
            raise ValueError("must be a path alone, such as /health")
        return "/" + path.lstrip("/")

    @property
    def given(self) -> dict[str, Any]:
        """The keys that were written, as JSON values."""
        values = {key: value for key, value in self if key in self.model_fields_set}
        if isinstance(self.gpus, float) and self.gpus.is_integer():
            values["gpus"] = int(self.gpus)
        return values

    @property
    def reference(self) -> Reference | None:
        """Parses its `hf:` weights, if it has any. Raises ValueError or ConfigError."""
        return self.to_spec("", Path()).reference

    @property
    def placeholders(self) -> set[str]:
        return placeholders_in((*self.command, *self.args), self.env)

    @property
    def has_key(self) -> bool:
        return bool(self.api_key) or "key" in self.placeholders

    def to_spec(self, name: str, file: Path) -> ModelSpec:
        """Returns the model that it describes.

        Relative paths start at `file`. A `command` is the start of the spec's `args`. Raises ConfigError.
        """
        keys = {"model": "weights", "slots": "parallel", "args": "command" if self.command else "args"}
        spec = ModelSpec(
            name=name,
            engine=self.engine,
            weights=Weights(self.weights, is_any_kind=True),
            context=self.context,
            slots=self.parallel,
            placement=Placement(
                0 if self.url else self.gpus, parse_size(self.memory) if self.memory else None
            ),
            sleeps=self.sleep,
            args=(*self.command, *self.args),
            env=self.env,
            options=self.model_dump(include=set(ENGINE_INFO[self.engine].keys) - {"command", "sleep"}),
            origin=Origin(file, keys, [Problem(str(file), *each) for each in self._unused_keys()]),
            policy=Policy(
                None if self.ttl.lower() in ("", *NO_TTL) else parse_duration(self.ttl),
                self.pinned,
                system_prompt=self.system_prompt,
                shares_cache=self.share_cache,
            ),
            tools=Tools(toolsets=toolset_names(self.toolsets)),
        )
        return read_flags(spec)

    def with_hub_name(self, *, may_be_path: bool = True) -> "Document":
        """Returns it with `weights` as an `hf:` name, if that is an address or a name copied from the hub."""
        name = as_hub_name(self.weights, may_be_path=may_be_path, keeps_file_urls=bool(self.command))
        return self if name == self.weights else self.model_copy(update={"weights": name})

    def _unused_keys(self) -> Iterator[tuple[str, str]]:
        for key in filter(self.given.__contains__, FOR_DECLARATIONS):
            yield (
                key,
                "is not used in a node's own file; remove it, or give the file to `hostler model apply`",
            )
        if self.command and "context" in self.given.keys() - self.placeholders:
            yield "context", 'does not reach the server; put "{context}" where the command takes it'


_MEANT = {
    **{f"router{key}": key for key in ("gpus", "memory", "ttl", "pinned", "toolsets", "env")},
    "routersharecache": "share_cache",
    "routerextraargs": "args",
    "modelparam": "weights",
    "contextsize": "context",
    "parallelrequests": "parallel",
    "model": "weights",
    "system": "system_prompt",
    "ctxsize": "context",
    "maxmodellen": "context",
    "cmd": "command",
    "baseurl": "url",
    "backend": "engine",
    "backendmode": "engine",
    "mcpservers": "toolsets",
    "labels": "nodes",
}


def read_document(data: bytes, file: str) -> Document:
    """Parses a `.model.yaml`. Raises ConfigError with everything that is wrong in the file."""
    try:
        root = compose(data, "a model's file")
    except ValueError as error:
        hint = "; inside [ ] or { }, quote any ${NAME}" if b"${" in data else ""
        raise ConfigError([Problem(file, "", f"{error}{hint}")]) from None
    document = _checked(root, file)
    named = document.with_hub_name()
    return document if named is document else document_of(named.given, file)


def document_of(values: Mapping[str, Any], origin: str) -> Document:
    """Checks decoded JSON by the rules of a `.model.yaml`. Raises ConfigError."""
    return _checked(yaml.representer.SafeRepresenter(sort_keys=False).represent_data(dict(values)), origin)


def _checked(root: yaml.Node, file: str) -> Document:
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError([Problem(file, "", "must hold `key: value` lines, such as `weights: model.gguf`")])
    problems: list[Problem] = []

    def on_fault(key: str, message: str) -> None:
        problems.append(Problem(file, key, message))

    def on_unknown(section: str, key: str, line: int, known: list[str]) -> None:
        meant = _MEANT.get(fold_key(key))
        on_fault(key, f"unknown key; did you mean {meant}?" if meant else unknown_key(key, known))

    values = SettingsReader(on_fault, on_unknown, nested=("env", "nodes")).read(root, Document)
    try:
        document = Document.model_validate(values)
    except ValidationError as error:
        raise ConfigError(problems + problems_from(error, file)) from None
    problems += [Problem(file, key, message) for key, message in _broken_rules(document)]
    if problems:
        raise ConfigError(problems)
    return document


def _broken_rules(document: Document) -> Iterator[tuple[str, str]]:
    engine, given = document.engine, document.given
    info = ENGINE_INFO[engine]
    misplaced = {
        key: [each.name for each in ENGINE_INFO.values() if key in each.keys]
        for key in given
        if key not in info.keys
    }
    for key, engines in misplaced.items():
        if engines:
            yield key, f"is only for engine: {' or '.join(engines)}; remove it, or set that engine"
    for name in filter(document.env.__contains__, info.reserved_env):
        yield f"env.{name}", SET_BY_HOSTLER
    if document.system_prompt and document.native_apis:
        yield (
            "system_prompt",
            "would not reach the APIs in native_apis, which are relayed; remove one of the two",
        )
    if document.memory and document.gpus != "auto" and document.gpus < 1:
        yield "memory", BESIDE_A_SHARE
    has_weights = True
    try:
        spec = document.to_spec("", Path())
        has_weights, _ = bool(spec.weights.model), spec.reference
    except ConfigError as error:
        yield from ((problem.key, problem.message) for problem in error.problems)
    except ValueError as error:
        yield "weights", str(error)
    try:
        no_listener_flags([] if engine == "command" else document.args)
    except ValueError as error:
        yield "args", str(error)
    if engine == "external":
        for key in _NEEDS_A_PROCESS:
            if key in given and (key, given[key]) not in (("gpus", 0), ("args", []), ("env", {})):
                yield key, "does nothing for a server that Hostler does not start; remove it"
        if not document.url:
            yield "url", "is missing; give the server's address, such as http://127.0.0.1:11434/v1"
    elif engine == "command":
        if not document.command:
            yield "command", 'is missing; give it as a list, such as [my-server, --port, "{port}"]'
        elif "port" not in document.placeholders:
            yield "command", 'has no "{port}"; put that where the server takes its port, here or in env'
        elif re.match(r"\w+=", document.command[0]):
            yield "command", "begins with a variable, but no shell runs it; move that to env"
        if not document.has_key and (
            cause := exposure.open_address([*document.command, *document.args], document.env)
        ):
            yield "command", f"{cause}, which opens it to the network with no key; {exposure.REMEDY}"
        for key in sorted(document.placeholders & {"weights", "context"} - given.keys()):
            yield key, f"is missing, and the command uses {{{key}}}; add it"
    elif not has_weights and not any(misplaced.values()):
        yield (
            "weights",
            f"is missing; name the model's {'GGUF' if info.layout is Layout.GGUF else 'folder'}",
        )
