"""Reads a `.kcpps` file, which has KoboldCpp's settings and our own as JSON, into a ModelSpec. No I/O."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from hostler_common.config.paths import ON_WINDOWS, resolve_path
from hostler_common.config.settings import BackendMode, Config, ToolHostName, Word
from hostler_common.config.validation import problems_from, unknown_key
from hostler_common.config.values import Duration, ExtraArgs, Size
from hostler_common.errors import ConfigError, Problem
from hostler_common.spec.document import BESIDE_A_SHARE, NO_TTL, Environment, Gpus
from hostler_common.spec.engines import find_engine
from hostler_common.spec.flag_reading import read_flags
from hostler_common.spec.hub import Layout, parse_reference
from hostler_common.spec.hub_names import as_hub_name, names_hub
from hostler_common.spec.model_spec import (
    ModelSpec,
    Origin,
    Placement,
    Policy,
    ServerEntry,
    Tools,
    Weights,
    is_url,
    toolset_names,
)
from hostler_common.text import fold_key, require_whole_characters
from hostler_mcp.secret_values import secrets_in_settings, suggests_secret
from hostler_node.engines.gguf.options import GgufOptions, OneOrMany
from hostler_node.engines.tool_hosting import USE_NODE
from hostler_node.readers.kcpps_keys import unused_keys
from hostler_node.readers.kcpps_servers import read_server_entries

SUFFIXES = (".kcpps", ".kcppt")
MAX_FILE_BYTES = 8 * 1024 * 1024
HUB_KEYS = ("model_param", "embeddingsmodel")


def _absolute(location: str, info: ValidationInfo) -> str:
    assert info.context is not None
    location = as_hub_name(location, keeps_file_urls=True)  # KoboldCpp's own templates have such addresses.
    if is_url(location):
        return location
    if names_hub(location):
        if info.field_name not in HUB_KEYS or names_hub(info.data.get("model_param", "")):
            raise ValueError("only one of model_param and embeddingsmodel can be hf:; give a path here")
        parse_reference(location, Layout.GGUF)
        return location
    return str(resolve_path(location, info.context["base"], windows=info.context["windows"]))


def _json_text(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError('must be a JSON object, such as {"enable_thinking": false}') from None


File = Annotated[str, AfterValidator(_absolute)]


class _Settings(BaseModel):
    """The keys that have a place in every ModelSpec. The engines' own are in GgufOptions."""

    model_config = ConfigDict(protected_namespaces=(), allow_inf_nan=False)

    model_param: File = ""
    embeddingsmodel: File = ""
    mmproj: File = ""
    draftmodel: File = ""
    lora: Annotated[list[File], OneOrMany] = []
    loramult: float = 1.0
    jinjatemplate: File = ""
    contextsize: int = 0
    parallelrequests: int = 0
    chatcompletionsadapter: Any = "AutoGuess"
    jinja_kwargs: Annotated[dict[str, Any], BeforeValidator(_json_text)] = {}
    backend_mode: BackendMode | None = None
    mcp_enabled: Annotated[bool, Field(strict=True)] | None = None
    mcp_servers: Any = []
    router_gpus: Gpus = 1
    router_memory: Size | None = None
    router_extra_args: ExtraArgs = []
    router_toolsets: Annotated[list[str], OneOrMany] = []
    router_env: Environment = {}
    router_mcp_host: ToolHostName | None = None
    router_ttl: Duration | None = None
    router_pinned: bool = False
    router_share_cache: bool = False
    router_identity: str = ""
    router_system_prompt: str = ""
    router_jinja_kwargs_precedence: Annotated[Literal["config", "client"], Word] = "config"

    @field_validator("router_memory")
    @classmethod
    def _not_beside_a_share(cls, memory: int, info: ValidationInfo) -> int:
        if (gpus := info.data.get("router_gpus", "auto")) != "auto" and gpus < 1:
            raise ValueError(BESIDE_A_SHARE)
        return memory


_OLDER_NAMES = {
    "model": "model_param",
    "noblas": "usecpu",
    "usecublas": "usecuda",
    "blasbatchsize": "batchsize",
    "parallel": "parallelrequests",
}
_OPTIONS = [name for name in GgufOptions.model_fields if name != "passthrough"]
KEYS = (*_Settings.model_fields, *_OPTIONS, *_OLDER_NAMES, "mcpfile")
_SPELLINGS = {fold_key(name): name for name in KEYS}

_KEYS_OF_FIELDS = {
    "model": "model_param",
    "embedder": "embeddingsmodel",
    "projector": "mmproj",
    "draft": "draftmodel",
    "chat_template": "jinjatemplate",
    "adapters": "lora",
    "context": "contextsize",
    "slots": "parallelrequests",
    "args": "router_extra_args",
    "memory": "router_memory",
    "gpus": "router_gpus",
    "toolsets": "router_toolsets",
    "env": "router_env",
}
# `mcp_servers` is withheld because KoboldCpp prints all that it is given, and `password` because
# even a null would beat the key in its environment.
_WITHHELD_FROM_KOBOLD = ("mcp_", "router_", "backend_mode", "password")


def read_kcpps(
    data: bytes, name: str, file: Path, config: Config, *, windows: bool = ON_WINDOWS
) -> ModelSpec:
    """Parses a `.kcpps`. Raises ConfigError with everything that is wrong in the file."""
    problems: list[Problem] = []
    raw: dict[str, Any] = {}
    for typed, value in _decode(data, str(file)).items():
        key = _SPELLINGS.get(fold_key(typed), typed.strip().lower())
        if key in raw:
            problems.append(Problem(str(file), key, "appears twice, in different spellings; keep one"))
        elif key not in _SPELLINGS.values() and key.startswith(("router_", "mcp_")):
            problems.append(Problem(str(file), typed, unknown_key(key, _Settings.model_fields)))
        raw[key] = value
    if raw.get("mcpfile"):
        problems.append(Problem(str(file), "mcpfile", "is not supported; move its servers to mcp_servers"))
    values = _in_use(raw)
    try:
        servers = read_server_entries(values.get("mcp_servers", []), str(file))
    except ConfigError as error:
        problems += error.problems
    try:
        settings = _Settings.model_validate(values, context={"base": file.parent, "windows": windows})
    except ValidationError as error:
        problems += problems_from(error, str(file))
    try:
        options = GgufOptions.model_validate({key: values[key] for key in _OPTIONS if key in values})
    except ValidationError as error:
        problems += problems_from(error, str(file))
    if not problems:
        spec = _spec(name, file, raw, settings, options, servers, config)
        problems += [Problem(str(file), *each) for each in _broken_rules(spec)]
    if problems:
        raise ConfigError(problems)
    return read_flags(spec)


def _spec(
    name: str,
    file: Path,
    raw: dict[str, Any],
    settings: _Settings,
    options: GgufOptions,
    servers: list[ServerEntry],
    config: Config,
) -> ModelSpec:
    engine = find_engine(settings.backend_mode or config.backend.mode)
    assert engine is not None
    on_kobold = engine.name == "koboldcpp"
    if on_kobold:
        passthrough = {key: value for key, value in raw.items() if not key.startswith(_WITHHELD_FROM_KOBOLD)}
        options = options.model_copy(update={"passthrough": passthrough})
    warnings = [
        Problem(str(file), key[:200], text) for key, text in unused_keys(raw, KEYS, on_kobold=on_kobold)
    ]
    secrets = secrets_in_settings({key: value for key, value in raw.items() if suggests_secret(key)})
    return ModelSpec(
        name=name,
        engine=engine.name if settings.model_param or settings.embeddingsmodel else "",
        weights=Weights(
            model=settings.model_param,
            embedder=settings.embeddingsmodel,
            projector=settings.mmproj,
            draft=settings.draftmodel,
            chat_template=settings.jinjatemplate,
            adapters=tuple(settings.lora),
            adapter_scale=settings.loramult,
        ),
        context=settings.contextsize,
        slots=settings.parallelrequests,
        placement=Placement(settings.router_gpus, settings.router_memory, options.usecpu),
        args=tuple(settings.router_extra_args),
        env=settings.router_env,
        options=options,
        origin=Origin(file, _KEYS_OF_FIELDS, warnings, list(secrets)),
        policy=Policy(
            settings.router_ttl,
            settings.router_pinned,
            settings.jinja_kwargs,
            client_kwargs_win=settings.router_jinja_kwargs_precedence == "client",
            system_prompt=settings.router_system_prompt,
            shares_cache=settings.router_share_cache,
        ),
        tools=Tools(
            settings.mcp_enabled,
            settings.router_mcp_host or config.mcp.host,
            servers,
            toolset_names(settings.router_toolsets),
        ),
        identity=settings.router_identity,
        chat_format=settings.chatcompletionsadapter if on_kobold else "AutoGuess",
    )


def _broken_rules(spec: ModelSpec) -> Iterator[tuple[str, str]]:
    tools = spec.tools
    if not spec.engine:
        hosts_its_own = tools.host == "node" and (tools.servers or tools.enabled)
        if not hosts_its_own and (tools.servers or not tools.toolsets):
            yield "model_param", f"is missing; name a text model's GGUF, or {USE_NODE} to serve tools only"
    elif spec.engine == "vllm":
        yield (
            "backend_mode",
            "a .kcpps cannot describe a vLLM model; write NAME.model.yaml with `engine: vllm`",
        )


def _decode(data: bytes, file: str) -> dict[str, Any]:
    def no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ConfigError([Problem(file, key, "appears twice in one object; keep one")])
            found[key] = value
        return found

    try:
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError([Problem(file, "", "is larger than 8 MiB; is this a model's settings file?")])
        document = json.loads(data, object_pairs_hook=no_repeats)
        require_whole_characters(document)
    except json.JSONDecodeError as error:
        remedy = "JSON allows no comments, trailing commas or single backslashes"
        message = f"line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}); {remedy}"
    except UnicodeError:
        message = "is not UTF-8 text; save it as UTF-8"
    except (ValueError, RecursionError):
        message = "is nested too deeply or holds an enormous number; is this a model's settings file?"
    else:
        if isinstance(document, dict):
            return document
        message = 'must be one JSON object, such as {"model_param": "model.gguf"}'
    raise ConfigError([Problem(file, "", message)])


def _in_use(raw: dict[str, Any]) -> dict[str, Any]:
    """Drops KoboldCpp's many spellings of "unset", and lets current names win over older ones."""
    values = {key: value for key, value in raw.items() if value is not None and value != ""}
    for key in ("model", "model_param"):
        if isinstance(values.get(key), list):
            values[key] = next(iter(values[key]), "")
            if not values[key]:
                del values[key]
    if str(values.get("router_ttl")).lower() in NO_TTL:
        del values["router_ttl"]
    if "router_memory" in values:
        values.setdefault("router_gpus", "auto")
    for older, current in _OLDER_NAMES.items():
        if older in values and values.get(current, False) is False:
            values[current] = values[older]
    return values
