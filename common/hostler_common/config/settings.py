"""The shape of the router's YAML: every key, its default and its rule."""

import os
import re
import socket
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    field_validator,
)

from hostler_common.config.permissions import PermissionSettings
from hostler_common.config.timings import Timings
from hostler_common.config.values import (
    NODE_ID,
    ROUTE_PORT,
    Address,
    Aliases,
    AsItems,
    BaseUrl,
    Duration,
    ExtraArgs,
    Hosts,
    Keys,
    Labels,
    Listener,
    Location,
    MasterAddress,
    Megabytes,
    Network,
    Origins,
    ProgramPath,
    SizeOrZero,
    Sizes,
)
from hostler_common.sizes import MB

_SPELLINGS = {
    "slave": "node",
    "llama": "llama_sdcpp",
    "llama.cpp": "llama_sdcpp",
    "koboldcpp": "kobold",
    "sentence_transformers": "sentence-transformers",
}


def _word(value: object) -> object:
    if not isinstance(value, str):
        return value
    word = value.strip().lower().replace("-", "_")
    return _SPELLINGS.get(word, word)


Word = BeforeValidator(_word)
BackendMode = Annotated[Literal["kobold", "llama_sdcpp", "vllm"], Word]
ToolHostName = Annotated[Literal["backend", "node"], Word]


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
    allowed_cidrs: Annotated[list[Network], AsItems] = default(
        ["127.0.0.0/8", "::1/128", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"]
    )
    allowed_origins: Origins = []
    public_url: BaseUrl | None = None


class Oidc(Section):
    issuer: BaseUrl
    client_id: str
    client_secret: str = Field(default="", repr=False)
    groups_claim: str = "groups"
    groups: dict[str, PermissionSettings]
    scopes: Annotated[list[str], AsItems] = []
    recheck: Duration = 300
    client_documents: bool = True

    @field_validator("issuer")
    @classmethod
    def _is_protected(cls, url: str) -> str:
        if url.startswith("http:") and not Address(urlsplit(url).hostname or "", 0).is_loopback:
            raise ValueError("must start with https://, as people's tokens come from it")
        return url.removesuffix("/.well-known/openid-configuration")

    @field_validator("groups")
    @classmethod
    def _lets_someone_in(cls, groups: dict[str, PermissionSettings]) -> dict[str, PermissionSettings]:
        if not groups:
            raise ValueError(
                "is empty, so nobody could sign in; add one, such as `staff: {allow: inference}`"
            )
        if any("*" in name and name != "*" for name in groups):
            raise ValueError(
                'a name is matched whole, and only "*" alone stands for everyone; list each group'
            )
        return groups


class Auth(Section):
    inference_keys: Keys = []
    admin_keys: Keys = []
    oidc: Oidc | None = None


class Models(Section):
    config_dir: Location = default("./kcpps")
    startup_model: str = ""
    aliases: Aliases = {}
    media_hosts: Hosts = []
    from_master: Annotated[Literal["none", "hub", "any"], Word] = "none"
    cache_dir: Location | None = None
    prompt_cache: SizeOrZero = default("20GB")

    @property
    def makes_its_folder(self) -> bool:
        """A node that only takes declarations has no files, but its backends start in that folder."""
        return self.from_master != "none" and "config_dir" not in self.model_fields_set


class BackendSection(Section):
    mode: BackendMode = "kobold"
    gpus: Annotated[list[Annotated[int, Field(ge=0, lt=1024)]], AsItems] = []
    gpu_memory: Sizes = []

    @field_validator("gpus")
    @classmethod
    def _distinct(cls, gpus: list[int]) -> list[int]:
        if len(set(gpus)) != len(gpus):
            raise ValueError("names a device twice; list each once")
        return gpus


class Program(Section):
    binary_path: ProgramPath | None = None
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
    pass_env: Annotated[list[str], AsItems] = []

    @field_validator("pass_env")
    @classmethod
    def _variable_names(cls, names: list[str]) -> list[str]:
        if not all(re.fullmatch(r"[A-Za-z_]\w*", name) for name in names):
            raise ValueError("must be whole names of variables, such as [HF_TOKEN, PIP_INDEX_URL]")
        return names


class Ranking(Section):
    embedder: Annotated[Literal["sentence-transformers", "onnx", "cluster", "none"], Word] = (
        "sentence-transformers"
    )
    embedding_model: str = ""
    examples_model: str = ""
    max_tools: PositiveInt = 8
    learn: bool = False
    publish_every: Duration = 600

    @property
    def matches_by_meaning(self) -> bool:
        return self.embedder != "none" and (bool(self.embedding_model) or self.embedder == "onnx")

    @property
    def cluster_model(self) -> str:
        """The ID of the model that embeds, if it is one that the cluster serves."""
        return self.embedding_model if self.embedder == "cluster" else ""


class Cluster(Section):
    role: Annotated[Literal["standalone", "master", "node"], Word] = "standalone"
    node_id: str = Field(default_factory=socket.gethostname)
    labels: Labels = {}
    bind: Listener | None = None
    master: Annotated[list[MasterAddress], AsItems] = []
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
    tool_home_timeout: Duration = 600
    max_personal_servers: PositiveInt = 64
    personal_idle_timeout: Duration = 600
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
    def people_dir(self) -> Path:
        """Where personal MCP servers keep each owner's files."""
        return self.cluster.store_dir / "people"

    @property
    def store_key_files(self) -> list[Path]:
        """Where the key for stored secrets may be. The second is for a read-only config folder."""
        return [folder / "store.key" for folder in (self.file.parent, self.cluster.store_dir)]

    @property
    def credentials(self) -> list[str]:
        keys = [*self.auth.inference_keys, *self.auth.admin_keys, *self.cluster.token, self.cluster.store_url]
        keys += [self.auth.oidc.client_secret] if self.auth.oidc else []
        return [key for key in keys if key]
