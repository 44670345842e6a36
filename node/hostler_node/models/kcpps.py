"""Parses a `.kcpps` file: KoboldCpp's settings as JSON, plus our own keys. No I/O."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from hostler_common.config.settings import BackendMode, Duration, ExtraArgs, Size, ToolHostName, Word
from hostler_common.config.validation import problems_from, unknown_key
from hostler_common.errors import ConfigError, Problem
from hostler_common.spec.document import BESIDE_A_SHARE, NO_TTL, Environment, Gpus
from hostler_common.spec.hub import Layout, names_hub, parse_reference
from hostler_common.text import fold_key, require_whole_characters
from hostler_node.models.mcp_servers import OwnServers, read_own_servers

SUFFIXES = (".kcpps", ".kcppt")
MAX_FILE_BYTES = 8 * 1024 * 1024
HUB_KEYS = ("model_param", "embeddingsmodel")

_CACHE_TYPES = {"0": "f16", "1": "q8_0", "2": "q4_0", "3": "bf16"}


def is_url(location: str) -> bool:
    return re.match(r"https?://", location, re.IGNORECASE) is not None


def _absolute(location: str, info: ValidationInfo) -> str:
    assert info.context is not None
    if is_url(location):
        return location
    if names_hub(location):
        if info.field_name not in HUB_KEYS or names_hub(info.data.get("model_param", "")):
            raise ValueError("only one of model_param and embeddingsmodel can be hf:; give a path here")
        parse_reference(location, Layout.GGUF)
        return location
    return str(resolve_path(location, info.context["base"], windows=info.context["windows"]))


def _listed(value: object) -> object:
    if isinstance(value, list):
        return [item for item in value if item != ""]
    return [value]


def _json_text(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError('must be a JSON object, such as {"enable_thinking": false}') from None


File = Annotated[str, AfterValidator(_absolute)]
Listed = BeforeValidator(_listed)


class EngineSettings(BaseModel):
    """The keys that decide how a backend is started, on either engine."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), allow_inf_nan=False)

    model_param: File = ""
    embeddingsmodel: File = ""
    mmproj: File = ""
    draftmodel: File = ""
    lora: Annotated[list[File], Listed] = []
    jinjatemplate: File = ""

    contextsize: int = 0
    gpulayers: int | None = None
    usecpu: bool = False
    usecuda: Annotated[list[str | int], Listed] | None = None
    usevulkan: Annotated[list[int], Listed] | None = None
    device: str = ""
    threads: int = 0
    blasthreads: int = 0
    batchsize: int = 0
    ubatchsize: int = 0
    tensor_split: list[float] | None = None
    maingpu: int = -1
    splitmode: Annotated[Literal["none", "layer", "row", "tensor"], Word] | None = None
    noflashattention: bool | None = None
    flashattention: bool | None = None
    quantkv: str = ""
    usemmap: bool | None = None
    usemlock: bool = False
    usedirectio: bool = False
    lowvram: bool = False
    mmprojcpu: bool = False
    visionmintokens: int = 0
    visionmaxtokens: int = 0
    draftamount: int = 0
    draftgpulayers: int | None = None
    moecpu: int = 0
    overridetensors: str = ""
    loramult: float = 1.0
    noswa: bool | None = None
    useswa: bool | None = None
    parallelrequests: int = 0
    embeddingsmaxctx: int = 0
    embeddingsgpu: bool = False

    router_gpus: Gpus = 1
    router_memory: Size | None = None
    router_extra_args: ExtraArgs = []

    @field_validator("quantkv", mode="before")
    @classmethod
    def _cache_type(cls, value: object) -> str:
        name = str(value).strip().lower()
        if not re.fullmatch(r"[0-3]|[a-z]+\d\w*", name):
            raise ValueError("must be a cache type such as f16 or q8_0, or a number from 0 to 3")
        return _CACHE_TYPES.get(name, name)

    @field_validator("router_memory")
    @classmethod
    def _not_beside_a_share(cls, memory: int, info: ValidationInfo) -> int:
        if (gpus := info.data.get("router_gpus", "auto")) != "auto" and gpus < 1:
            raise ValueError(BESIDE_A_SHARE)
        return memory

    @property
    def is_placed_by_memory(self) -> bool:
        return self.router_gpus == "auto" or self.router_memory is not None

    @property
    def has_weights(self) -> bool:
        return bool(self.model_param or self.embeddingsmodel)

    def locations(self) -> dict[str, list[str]]:
        """The files and URLs that the model is made of, by key."""
        keys = ("model_param", "embeddingsmodel", "mmproj", "draftmodel", "jinjatemplate")
        named = {key: [getattr(self, key)] for key in keys if getattr(self, key)}
        return {**named, "lora": self.lora} if self.lora else named


class Settings(EngineSettings):
    """All the keys that Hostler reads. KoboldCpp is given the others too."""

    chatcompletionsadapter: Any = "AutoGuess"
    jinja_kwargs: Annotated[dict[str, Any], BeforeValidator(_json_text)] = {}

    backend_mode: BackendMode | None = None
    mcp_enabled: Annotated[bool, Field(strict=True)] = False
    mcp_servers: Any = []  # read into `Kcpps.own`
    router_toolsets: Annotated[list[str], Listed] = []
    router_env: Environment = {}
    router_mcp_host: ToolHostName | None = None
    router_ttl: Duration | None = None
    router_pinned: bool = False
    router_identity: str = ""
    router_jinja_kwargs_precedence: Annotated[Literal["config", "client"], Word] = "config"

    @field_validator("router_toolsets")
    @classmethod
    def _toolset_names(cls, names: list[str]) -> list[str]:
        return sorted({re.sub(r"(?i)\.mcp\.json\Z", "", name) for name in names})

    def for_engine(self) -> EngineSettings:
        given = self.model_fields_set.intersection(EngineSettings.model_fields)
        return EngineSettings.model_construct(**{key: getattr(self, key) for key in given})


@dataclass(frozen=True)
class Kcpps:
    settings: Settings
    raw: dict[str, Any]  # every key of the file, in KoboldCpp's spelling
    own: OwnServers
    key_names: Mapping[str, str] = field(default_factory=dict)  # as a file of another format spells them
    warnings: Sequence[tuple[str, str]] = ()  # from reading such a file

    def problem(self, file: Path, key: str, message: str) -> Problem:
        return _respelled(Problem(str(file), key, message), self.key_names)


_OLDER_NAMES = {
    "model": "model_param",
    "noblas": "usecpu",
    "usecublas": "usecuda",
    "blasbatchsize": "batchsize",
    "parallel": "parallelrequests",
}
KEYS = (*Settings.model_fields, *_OLDER_NAMES, "mcpfile")
_SPELLINGS = {fold_key(name): name for name in KEYS}


def parse_kcpps(data: bytes, file: Path, *, windows: bool = ON_WINDOWS) -> Kcpps:
    """Raises ConfigError with everything that is wrong in the file."""
    problems: list[Problem] = []
    raw: dict[str, Any] = {}
    for typed, value in _decode(data, str(file)).items():
        key = _SPELLINGS.get(fold_key(typed), typed.strip().lower())
        if key in raw:
            problems.append(Problem(str(file), key, "appears twice, in different spellings; keep one"))
        elif key not in _SPELLINGS.values() and key.startswith(("router_", "mcp_")):
            problems.append(Problem(str(file), typed, unknown_key(key, Settings.model_fields)))
        raw[key] = value
    if raw.get("mcpfile"):
        problems.append(Problem(str(file), "mcpfile", "is not supported; move its servers to mcp_servers"))
    try:
        source = read_settings(raw, file, windows=windows)
    except ConfigError as error:
        problems += error.problems
    if problems:
        raise ConfigError(problems)
    return source


def read_settings(
    raw: dict[str, Any],
    file: Path,
    *,
    key_names: Mapping[str, str] = {},
    warnings: Sequence[tuple[str, str]] = (),
    windows: bool = ON_WINDOWS,
) -> Kcpps:
    """`raw` is in KoboldCpp's spelling. Raises ConfigError."""
    problems: list[Problem] = []
    values = _in_use(raw)
    try:
        own = read_own_servers(values.get("mcp_servers", []), str(file))
    except ConfigError as error:
        problems += error.problems
    try:
        settings = Settings.model_validate(values, context={"base": file.parent, "windows": windows})
    except ValidationError as error:
        problems += problems_from(error, str(file))
    if problems:
        raise ConfigError(_respelled(problem, key_names) for problem in problems)
    return Kcpps(settings, raw, own, key_names, warnings)


def _respelled(problem: Problem, key_names: Mapping[str, str]) -> Problem:
    return replace(problem, key=re.sub(r"^\w+", lambda name: key_names.get(name[0], name[0]), problem.key))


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
    """Drop KoboldCpp's many spellings of "unset", and let current names win over older ones."""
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
