"""Parses a `NAME.model.yaml`, which describes a model for any engine, into what a `.kcpps` gives. No I/O."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from hostler_common.errors import ConfigError, Problem
from hostler_common.validation import fold_key, problems_from, unknown_key
from hostler_common.yaml_file import compose, is_unset, plain_value
from hostler_node.models.kcpps import Kcpps, read_settings
from hostler_node.models.model import COMMAND, EXTERNAL, KOBOLD, LLAMA, SGLANG, VLLM, Server

SUFFIXES = (".model.yaml", ".model.yml")
PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")

_ENGINES = {
    **dict.fromkeys(("llama.cpp", "llamacpp", "llama", "llamaserver", "llamasdcpp"), LLAMA),
    **dict.fromkeys(("koboldcpp", "kobold", "kobold.cpp"), KOBOLD),
    **{name: name for name in (VLLM, SGLANG, COMMAND, EXTERNAL)},
}
# The keys that a `.kcpps` has too, and its names for them.
_IN_KCPPS = {
    "weights": "model_param",
    "context": "contextsize",
    "parallel": "parallelrequests",
    "gpus": "router_gpus",
    "memory": "router_memory",
    "ttl": "router_ttl",
    "pinned": "router_pinned",
    "toolsets": "router_toolsets",
    "args": "router_extra_args",
    "env": "router_env",
}
_FOR_DECLARATIONS = ("nodes", "replicas")
_ONLY_FOR = {
    "command": (COMMAND,),
    "url": (EXTERNAL,),
    **dict.fromkeys(("health", "api_key", "upstream_model"), (COMMAND, EXTERNAL)),
}
_NEEDS_A_PROCESS = ("weights", "context", "gpus", "memory", "args", "env")


def _split(value: object) -> object:
    try:
        return shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("has a quote that is not closed; close it, or write a list") from None


Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Words = Annotated[list[Text], BeforeValidator(_split)]


class _Document(BaseModel):
    """The keys that are checked here. The others are checked as a `.kcpps`'s."""

    model_config = ConfigDict(hide_input_in_errors=True)

    engine: str = LLAMA
    weights: Text = ""
    context: Annotated[int, Field(ge=0)] = 0
    parallel: Annotated[int, Field(ge=0)] = 0
    args: Words = []
    command: Words = []
    health: str = "/v1/models"
    url: str = ""
    api_key: str = ""
    upstream_model: str = ""

    @field_validator("engine")
    @classmethod
    def _known_engine(cls, typed: str) -> str:
        if (engine := _ENGINES.get(fold_key(typed))) is None:
            remedy = "for any other server, use command, or external if it is already running"
            raise ValueError(f"must be llama.cpp, koboldcpp, vllm, sglang, command or external; {remedy}")
        return engine

    @field_validator("health")
    @classmethod
    def _path(cls, path: str) -> str:
        if not re.fullmatch(r"[\w./~-]+", path):
            raise ValueError("must be a path alone, such as /health")
        return "/" + path.lstrip("/")


_KEYS = (*_Document.model_fields, *_IN_KCPPS, *_FOR_DECLARATIONS)
_SPELLINGS = {fold_key(key): key for key in _KEYS}
_MEANT = {
    **{fold_key(theirs): ours for ours, theirs in _IN_KCPPS.items()},
    "model": "weights",
    "ctxsize": "context",
    "maxmodellen": "context",
    "cmd": "command",
    "baseurl": "url",
    "backend": "engine",
    "backendmode": "engine",
    "mcpservers": "toolsets",
}


@dataclass(frozen=True)
class ServerDocument:
    """A model whose engine is not built in. Its `server` has its variables not yet filled in."""

    engine: str
    server: Server
    common: Kcpps


def parse_document(data: bytes, file: Path) -> Kcpps | ServerDocument:
    """Raises ConfigError with everything that is wrong in the file."""
    problems: list[Problem] = []
    values = _values(data, str(file), problems)
    try:
        document = _Document.model_validate(values)
    except ValidationError as error:
        raise ConfigError(problems + problems_from(error, str(file))) from None
    problems += [Problem(str(file), key, message) for key, message in _broken_rules(document, values)]
    is_built_in = document.engine in (LLAMA, KOBOLD)
    given = {**values, "gpus": 0 if document.engine == EXTERNAL else values.get("gpus", "auto")}
    given |= {key: getattr(document, key) for key in ("context", "parallel", "args") if key in values}
    # These go to the Server, with rules of their own.
    if not is_built_in:
        given.pop("weights", None)
    if document.engine == COMMAND:
        given.pop("args", None)
    raw = {theirs: given[ours] for ours, theirs in _IN_KCPPS.items() if ours in given}
    raw |= {"backend_mode": document.engine if is_built_in else LLAMA, "router_mcp_host": "node"}
    try:
        common = read_settings(
            raw,
            file,
            key_names={theirs: ours for ours, theirs in _IN_KCPPS.items()},
            warnings=list(_idle_keys(document, values)),
        )
    except ConfigError as error:
        problems += error.problems
    if problems:
        raise ConfigError(problems)
    if is_built_in:
        return common
    command = (*document.command, *document.args) if document.engine == COMMAND else ()
    fields = document.model_dump(include={"weights", "health", "url", "api_key", "upstream_model"})
    return ServerDocument(document.engine, Server(command=command, **fields), common)


def url_fault(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_http = False
    if not is_http or re.search(r"[\s\\]", url):
        return "must be a URL such as http://127.0.0.1:11434/v1"
    if parts.username is not None or parts.query or parts.fragment:
        return "may hold no login, ?query or #fragment; give a key as api_key"
    if parts.path.rstrip("/").endswith(("/completions", "/embeddings", "/models", "/api")):
        return "names a route; give the server's base URL, which usually ends in /v1"
    return ""


def _values(data: bytes, file: str, problems: list[Problem]) -> dict[str, Any]:
    try:
        root = compose(data, "a model's file")
    except ValueError as error:
        hint = "; inside [ ] or { }, quote any ${NAME}" if b"${" in data else ""
        raise ConfigError([Problem(file, "", f"{error}{hint}")]) from None
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError([Problem(file, "", "must hold `key: value` lines, such as `weights: model.gguf`")])
    values: dict[str, Any] = {}
    for typed, node in _members(root, file, "", problems, fold=True).items():
        if (key := _SPELLINGS.get(fold_key(typed))) is None:
            meant = _MEANT.get(fold_key(typed))
            message = f"unknown key; did you mean {meant}?" if meant else unknown_key(typed, _KEYS)
            problems.append(Problem(file, typed, message))
        elif key == "env" and isinstance(node, yaml.MappingNode):
            members = _members(node, file, "env.", problems, fold=False)
            values[key] = {name: _scalar(member) for name, member in members.items()}
        elif key == "toolsets" and isinstance(node, yaml.ScalarNode) and not is_unset(node):
            values[key] = [name.strip() for name in node.value.split(",")]
        elif not is_unset(node):
            values[key] = plain_value(node)
    return values


def _members(
    node: yaml.MappingNode, file: str, prefix: str, problems: list[Problem], *, fold: bool
) -> dict[str, yaml.Node]:
    members, seen = {}, set()
    for key_node, value in node.value:
        typed = key_node.value if isinstance(key_node, yaml.ScalarNode) else "?"
        if (name := fold_key(typed) if fold else typed) in seen:
            line = key_node.start_mark.line + 1
            problems.append(Problem(file, prefix + typed, f"appears again on line {line}; keep one"))
        seen.add(name)
        members[typed] = value
    return members


def _scalar(node: yaml.Node) -> object:
    return node.value if isinstance(node, yaml.ScalarNode) else {}


def _placeholders(document: _Document, values: dict[str, Any]) -> set[str]:
    env = values["env"].values() if isinstance(values.get("env"), dict) else ()
    return set(PLACEHOLDER.findall(" ".join(map(str, (*document.command, *document.args, *env)))))


def _idle_keys(document: _Document, values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield from (
        (key, "is not used in a node's own file; remove it") for key in _FOR_DECLARATIONS if key in values
    )
    if document.engine == COMMAND and "context" in values.keys() - _placeholders(document, values):
        yield "context", 'does not reach the server; put "{context}" where the command takes it'


def _broken_rules(document: _Document, values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    engine = document.engine
    for key, engines in _ONLY_FOR.items():
        if key in values and engine not in engines:
            yield key, f"is only for engine: {' or '.join(engines)}; remove it, or set that engine"
    if engine == EXTERNAL:
        for key in _NEEDS_A_PROCESS:
            if key in values and (key, values[key]) not in (("gpus", "0"), ("args", []), ("env", {})):
                yield key, "does nothing for a server that Hostler does not start; remove it"
        if not document.url:
            yield "url", "is missing; give the server's address, such as http://127.0.0.1:11434/v1"
    elif engine == COMMAND:
        placeholders = _placeholders(document, values)
        if not document.command:
            yield "command", 'is missing; give it as a list, such as [my-server, --port, "{port}"]'
        elif "port" not in placeholders:
            yield "command", 'has no "{port}"; put that where the server takes its port, here or in env'
        for key in sorted(placeholders & {"weights", "context"} - values.keys()):
            yield key, f"is missing, and the command uses {{{key}}}; add it"
    elif engine == VLLM and isinstance(values.get("env"), dict) and "VLLM_API_KEY" in values["env"]:
        yield "env.VLLM_API_KEY", "Hostler sets this for each backend; remove it"
    elif not document.weights and not any(key in values for key in _ONLY_FOR):
        yield "weights", "is missing; name the model's " + ("GGUF" if engine in (LLAMA, KOBOLD) else "folder")
    elif engine in (LLAMA, KOBOLD) and document.weights.lower().startswith("hf:"):
        yield (
            "weights",
            "this engine takes a GGUF's path or https:// address, and no hf: name; give one of those",
        )
