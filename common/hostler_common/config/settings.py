"""The shape of the router's YAML: every key, its default and its rule."""

import os
import re
import shutil
import socket
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from hostler_common.config.paths import resolve_path
from hostler_common.config.timings import Timings
from hostler_common.sizes import MB, parse_size

ROUTE_PORT = 8081
NODE_ID = re.compile(r"[\w.@:-]{1,128}")
DNS_NAME = r"[a-z\d][a-z\d-]{0,62}(\.[a-z\d][a-z\d-]{0,62})*"
MAX_LABELS = 64
MAX_FALLBACKS = 16

_LABEL = re.compile(r"[\w./@:+-]{1,128}")
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d|w)\s*"
_SPELLINGS = {
    "slave": "node",
    "llama": "llama_sdcpp",
    "llama.cpp": "llama_sdcpp",
    "koboldcpp": "kobold",
    "sentence_transformers": "sentence-transformers",
}


class Address(NamedTuple):
    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def from_this_host(self) -> "Address":
        """Where a listener on this address is reached."""
        return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), self.port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(value: object, default_port: int | None = None) -> Address:
    remedy = "must be host:port, such as 127.0.0.1:8080 or [::1]:8080"
    if not isinstance(value, str) or re.search(r"[/@\s]", value.strip()):
        raise ValueError(remedy)
    try:
        parts = urlsplit(f"//{value.strip()}")
        port = default_port if parts.port is None else parts.port
    except ValueError:
        raise ValueError(remedy) from None
    if not port:
        raise ValueError(remedy)
    return Address(parts.hostname or "0.0.0.0", port)


def parse_duration(value: object) -> float:
    text = str(value).strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        text += "s"
    if not re.fullmatch(f"({_DURATION_PART})+", text):
        raise ValueError("must be a duration such as 30s, 15m, 1h30m or 7d")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_DURATION_PART, text))
    if seconds <= 0:
        raise ValueError("must be longer than zero")
    return seconds


def _word(value: object) -> object:
    if not isinstance(value, str):
        return value
    word = value.strip().lower().replace("-", "_")
    return _SPELLINGS.get(word, word)


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_items(value: object) -> object:
    return re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value


def _as_sizes(value: object) -> object:
    """Splits a list of sizes. A comma between digits may be a decimal one, and is left to be refused."""
    return re.split(r"(?<=[A-Za-z])[\s,;]+", value.strip()) if isinstance(value, str) else value


def _location(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be a path")
    assert info.context is not None
    return resolve_path(value, info.context["base"], windows=info.context["windows"])


def _program(value: object, info: ValidationInfo) -> Path:
    path = _location(value, info)
    is_bare_name = not re.search(r"[/\\]", str(value))
    return Path(shutil.which(str(value)) or path) if is_bare_name and not os.path.exists(path) else path


def _network(value: object) -> IPv4Network | IPv6Network:
    try:
        return ip_network(str(value).strip(), strict=False)
    except ValueError:
        raise ValueError("must be a network such as 10.0.0.0/8") from None


def _origin(value: str) -> str:
    """Normalizes an origin as a browser sends it: in lower case, in ASCII, and without a default port."""
    origin = value.strip().lower()
    if origin == "null":
        raise ValueError("must not be null, which any site can send; serve the page from an address")
    if not (found := re.fullmatch(r"([a-z][a-z\d+.-]*)://([^/\s*]+)/?|(file):///?", origin)):
        raise ValueError(
            "must be an origin with no path or *, such as https://llm.example.com or app://notes"
        )
    scheme, host = found[1] or found[3], found[2] or ""
    host = host.removesuffix({"http": ":80", "https": ":443"}.get(scheme, ""))
    with suppress(UnicodeError):
        name, port = re.split(r"(?=:\d+$)|$", host, maxsplit=1)
        host = name.encode("idna").decode() + port
    return f"{scheme}://{host}"


def _host(value: str) -> str:
    """Normalizes a host name as a certificate has it: in lower case, and in ASCII."""
    host = value.strip().lower()
    with suppress(ValueError):
        return str(ip_address(host.strip("[]")))
    with suppress(UnicodeError):
        if re.fullmatch(DNS_NAME, name := host.removesuffix(".").encode("idna").decode()):
            return name
    raise ValueError("must be a host's name or address, such as llm.example.com, with no scheme, port or *")


def no_listener_flags(arguments: list[str]) -> list[str]:
    for argument in arguments:
        flag = re.split(r"[=\s]", argument)[0].replace("_", "-")
        if flag in {"--host", "--port", "--port-param", "--listen-ip", "--listen-port"}:
            raise ValueError(f"remove {flag}: Hostler gives each backend a loopback port")
    return arguments


def parse_labels(value: object) -> dict[str, str]:
    """Parses labels from a mapping, or from `name=value` items."""
    if isinstance(items := _as_items(value), list):
        value = {name: text for name, _, text in (str(item).partition("=") for item in items)}
        if len(value) < len(items):
            raise ValueError("gives a label twice; keep one")
    if not isinstance(value, dict) or not all(
        isinstance(text, str) and _LABEL.fullmatch(text) for pair in value.items() for text in pair
    ):
        raise ValueError("must be labels such as {gpu: h100}, each with one value and no spaces")
    if len(value) > MAX_LABELS:
        raise ValueError(f"has more than {MAX_LABELS} labels; remove some")
    return value


def _aliases(value: object) -> dict[str, list[str]]:
    if not isinstance(value, dict):
        raise ValueError("must hold `name: ID` or `name: [ID, ID]` lines, such as `gpt-4o: qwen`")
    aliases = {}
    for name, given in value.items():
        ids = [part.strip() for part in given.split(",")] if isinstance(given, str) else given
        if not (isinstance(ids, list) and 0 < len(ids) <= MAX_FALLBACKS and all(map(_is_id, [name, *ids]))):
            raise ValueError(f"{name[:200]} must name a model's ID, or a list of up to {MAX_FALLBACKS}")
        aliases[name] = list(dict.fromkeys(ids))
    for name, ids in aliases.items():
        # An alias that lists its own name gives a real model its fallbacks, so that name is an ID too.
        if chained := next((other for other in ids if other not in aliases.get(other, [other])), None):
            raise ValueError(f"{name} names the alias {chained}; name that alias's models in its place")
    return aliases


def _is_id(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= 255 and value.isprintable()


Word = BeforeValidator(_word)
Duration = Annotated[float, PlainValidator(parse_duration)]
Size = Annotated[int, PlainValidator(parse_size)]
Location = Annotated[Path, PlainValidator(_location)]
Listener = Annotated[Address, PlainValidator(lambda value: parse_address(value))]
MasterAddress = Annotated[Address, PlainValidator(lambda value: parse_address(value, ROUTE_PORT))]
Network = Annotated[IPv4Network | IPv6Network, PlainValidator(_network)]
Keys = Annotated[list[str], BeforeValidator(_as_list), Field(repr=False)]
Hosts = Annotated[list[Annotated[str, AfterValidator(_host)]], BeforeValidator(_as_items)]
ExtraArgs = Annotated[list[str], AfterValidator(no_listener_flags)]
BackendMode = Annotated[Literal["kobold", "llama_sdcpp", "vllm"], Word]
ToolHostName = Annotated[Literal["backend", "node"], Word]
Megabytes = Annotated[float, Field(gt=0, le=1024 * 1024)]


def default(text: Any) -> Any:
    """Declares a default that is written as in the file, and parsed like it."""
    return Field(default=text, validate_default=True)


class Section(BaseModel):
    """A reload changes the running sections in place, and nothing else may. Read a value when you use it."""

    model_config = ConfigDict(hide_input_in_errors=True)


class Security(Section):
    profile: Annotated[Literal["secure", "trusted_lan"], Word] = "secure"


class KeyFiles(Section):
    cert_file: Location | None = None
    key_file: Location | None = None


class ServerTls(KeyFiles):
    private_ca: Location | None = None
    names: Hosts = []


class Tls(KeyFiles):
    ca_file: Location | None = None


class Server(Section):
    bind: Listener = default("127.0.0.1:8080")
    tls: ServerTls | None = None
    allowed_cidrs: Annotated[list[Network], BeforeValidator(_as_items)] = default(
        ["127.0.0.0/8", "::1/128", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"]
    )
    allowed_origins: Annotated[list[Annotated[str, AfterValidator(_origin)]], BeforeValidator(_as_items)] = []


class Auth(Section):
    inference_keys: Keys = []
    admin_keys: Keys = []


class Models(Section):
    config_dir: Location = default("./kcpps")
    startup_model: str = ""
    aliases: Annotated[dict[str, list[str]], PlainValidator(_aliases)] = {}
    media_hosts: Hosts = []
    from_master: Annotated[Literal["none", "hub", "any"], Word] = "none"
    cache_dir: Location | None = None

    @property
    def makes_its_folder(self) -> bool:
        """A node that only takes declarations has no files, but its backends start in that folder."""
        return self.from_master != "none" and "config_dir" not in self.model_fields_set


class BackendSection(Section):
    mode: BackendMode = "kobold"
    gpus: Annotated[list[Annotated[int, Field(ge=0, lt=1024)]], BeforeValidator(_as_items)] = []
    gpu_memory: Annotated[list[Size], BeforeValidator(_as_sizes)] = []

    @field_validator("gpus")
    @classmethod
    def _distinct(cls, gpus: list[int]) -> list[int]:
        if len(set(gpus)) != len(gpus):
            raise ValueError("names a device twice; list each once")
        return gpus


class Program(Section):
    binary_path: Annotated[Path, PlainValidator(_program)] | None = None
    data_dir: Location | None = None
    extra_args: ExtraArgs = []


class Kobold(Program):
    multiuser: PositiveInt | None = None


class McpSection(Section):
    enabled: bool = False
    directory: Location = default("./mcp")
    host: ToolHostName = "backend"
    prestart: bool = False
    sandbox: bool = True
    pass_env: Annotated[list[str], BeforeValidator(_as_items)] = []

    @field_validator("pass_env")
    @classmethod
    def _variable_names(cls, names: list[str]) -> list[str]:
        if not all(re.fullmatch(r"[A-Za-z_]\w*", name) for name in names):
            raise ValueError("must be whole names of variables, such as [HF_TOKEN, PIP_INDEX_URL]")
        return names


class Ranking(Section):
    embedder: Annotated[Literal["sentence-transformers", "onnx"], Word] = "sentence-transformers"
    embedding_model: str = ""
    max_tools: PositiveInt = 8
    learn: bool = False
    publish_every: Duration = 600

    @property
    def matches_by_meaning(self) -> bool:
        return bool(self.embedding_model) or self.embedder == "onnx"


class Cluster(Section):
    role: Annotated[Literal["standalone", "master", "node"], Word] = "standalone"
    node_id: str = Field(default_factory=socket.gethostname)
    labels: Annotated[dict[str, str], PlainValidator(parse_labels)] = {}
    bind: Listener | None = None
    master: Annotated[list[MasterAddress], BeforeValidator(_as_items)] = []
    master_url: str = ""
    token: Keys = []
    tls: Tls | None = None
    store_dir: Location = default("./router-store")
    store_url: str = Field(default="", repr=False)

    @field_validator("node_id")
    @classmethod
    def _plain_name(cls, node_id: str) -> str:
        if not NODE_ID.fullmatch(node_id):
            raise ValueError("may hold up to 128 letters, digits and . _ - @ :")
        return node_id

    @field_validator("master_url")
    @classmethod
    def _has_host(cls, url: str) -> str:
        if url and not urlsplit(url).hostname:
            raise ValueError("must be a URL such as http://master:8080")
        return url


class Limits(Section):
    max_control_body_mb: Megabytes = 8
    max_inference_body_mb: Megabytes = 64
    memory_budget_mb: Megabytes = 2048
    max_queue: PositiveInt = 2048
    max_queue_mb: Megabytes = 512
    read_timeout: Duration = 10
    stall_timeout: Duration = 120
    keepalive: Duration = 5
    swap_patience: Duration = 10
    queue_timeout: Duration = 900
    load_timeout: Duration = 600
    inference_timeout: Duration = 3600
    probe_timeout: Duration = 5
    hang_timeout: Duration = 60
    tool_start_timeout: Duration = 10
    tool_timeout: Duration = 180
    drain_timeout: Duration = 900
    hub_timeout: Duration = 15

    @property
    def control_bytes(self) -> int:
        return int(self.max_control_body_mb * MB)

    @property
    def inference_bytes(self) -> int:
        return int(self.max_inference_body_mb * MB)


class Logging(Section):
    level: Annotated[Literal["debug", "info", "warning", "error"], Word] = "info"
    format: Annotated[Literal["text", "json"], Word] = "text"


def _records_dir() -> Path:
    """Returns where routers record their files. It is not with the user's state, which children may write."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "hostler/routers")


class Config(Section):
    # The first three are no settings, and the YAML cannot give them.
    file: Path = Field(exclude=True)
    records_dir: Path = Field(default_factory=_records_dir, exclude=True)
    timings: Timings = Field(Timings(), exclude=True)
    security: Security = default({})
    server: Server = default({})
    auth: Auth = default({})
    models: Models = default({})
    backend: BackendSection = default({})
    kobold: Kobold = default({})
    llama: Program = default({})
    mcp: McpSection = default({})
    ranking: Ranking = default({})
    cluster: Cluster = default({})
    limits: Limits = default({})
    logging: Logging = default({})

    @property
    def scheme(self) -> str:
        return "http" if self.server.tls is None else "https"

    @property
    def programs(self) -> dict[str, Program]:
        """The section of each engine that has one, by the engine's name."""
        return {"llama.cpp": self.llama, "koboldcpp": self.kobold}

    @property
    def ca_file(self) -> Path | None:
        """The certificate of the master's private CA, if it serves HTTPS with one."""
        tls = self.server.tls
        return tls.private_ca / "ca.pem" if tls and tls.private_ca else None

    @property
    def route_bind(self) -> Address:
        return self.cluster.bind or Address(self.server.bind.host, ROUTE_PORT)

    @property
    def masters(self) -> list[Address]:
        host = urlsplit(self.cluster.master_url).hostname
        return self.cluster.master or ([Address(host, ROUTE_PORT)] if host else [])

    @property
    def hosts_models(self) -> bool:
        """A master has local models if it takes declarations, names a folder, or has the default one."""
        is_meant = "config_dir" in self.models.model_fields_set or self.models.from_master != "none"
        return self.cluster.role != "master" or is_meant or os.path.isdir(self.models.config_dir)

    @property
    def cache_dir(self) -> Path:
        return self.models.cache_dir or self.cluster.store_dir / "models"

    @property
    def downloads_dir(self) -> Path:
        """Where an engine keeps the files that it fetches by itself."""
        return self.cluster.store_dir / "downloads"

    @property
    def store_key_files(self) -> list[Path]:
        """Where the key for stored secrets may be. The second is for a read-only config folder."""
        return [folder / "store.key" for folder in (self.file.parent, self.cluster.store_dir)]

    @property
    def credentials(self) -> list[str]:
        keys = [*self.auth.inference_keys, *self.auth.admin_keys, *self.cluster.token, self.cluster.store_url]
        return [key for key in keys if key]
