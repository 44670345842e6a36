"""Decides what each engine and tool server may read and write. It blocks."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from hostler_common.config.private_files import write_private_json
from hostler_common.config.router_files import ModelFiles, RouterFiles, files_of, other_routers
from hostler_common.config.settings import Config
from hostler_common.errors import BackendFailed
from hostler_common.spec.engines import CACHE_FOLDERS, CACHE_VARIABLES
from hostler_mcp.definition import ServerConfig
from hostler_node.sandbox import child_folder, landlock, person_folder, protected
from hostler_node.sandbox.given_paths import given_paths
from hostler_node.sandbox.hosted_server import RULES_VARIABLE
from hostler_node.sandbox.landlock import FileAccess, Rule
from hostler_node.sandbox.policy import Limit, SandboxPolicy
from hostler_node.sandbox.protected import home

CANNOT_CONFINE = (
    "this host cannot confine a tool server, as that takes Linux with Landlock; to let servers reach all "
    "that the node's user can, its keys included, set `mcp.sandbox: false` in the YAML"
)

_GPU_CACHES = (".nv", ".triton", ".tilelang", ".deep_gemm", ".config/miopen")
_DENIED = re.compile(r"EACCES|permission denied", re.IGNORECASE)


@dataclass(frozen=True)
class EngineNeeds:
    """What Hostler gives an engine, beyond the paths in its command line and its variables."""

    reads: Sequence[Path] = ()
    writes: Sequence[Path] = ()
    caches: Sequence[str] = ()  # the folders that it may make in the user's cache
    settings: Sequence[str] = ()  # values that reach it in a file, and may be paths too
    hosted: Mapping[str, ServerConfig] = field(default_factory=dict)
    key: str = field(default="", repr=False)


@dataclass(frozen=True)
class Confinement:
    grants: list[Rule] | None  # None leaves the child unconfined
    folder: Path
    env: dict[str, str] = field(default_factory=dict)
    known_limits: frozenset[Limit] = frozenset()  # what it allows despite these, it was meant to

    @property
    def default_env(self) -> dict[str, str]:
        """The child's own variables win over these."""
        return dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(self.folder)) | self.env

    def exceeds(self, limits: frozenset[Limit]) -> bool:
        added = limits - self.known_limits
        return any(limit.is_exceeded_by(grant) for limit in added for grant in self.grants or ())


def refuses_servers(config: Config) -> bool:
    return config.mcp.sandbox and not landlock.version()


class Sandbox:
    """The watcher keeps `model_files` current. Any thread may call the rest."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.model_files = ModelFiles()

    def limits(self) -> frozenset[Limit]:
        """Returns the limits that no running child may exceed."""
        return self._limits_of(self._routers()) if self._confines() else frozenset()

    def with_denial_hint(self, output: str) -> str:
        """Returns the last words of a child that has ended, with a remedy if the sandbox may be why."""
        is_denied = self._confines() and _DENIED.search(output)
        remedy = "it is confined; name any folder that it needs in its args or env"
        return f"{output} ({remedy})" if is_denied else output

    def for_server(self, server: ServerConfig, folder: Path) -> Confinement:
        """Returns the confinement for an MCP server. Raises BackendFailed."""
        if refuses_servers(self._config):
            raise BackendFailed(CANNOT_CONFINE)
        if not self._config.mcp.sandbox:
            return Confinement(None, folder)
        routers = self._routers()
        return replace(self._confine_server(server, folder, routers), known_limits=self._limits_of(routers))

    def for_personal_server(self, server: ServerConfig, folder: Path, own: Path) -> Confinement:
        """Confines one owner's process, whose lasting folder is `own`. Raises BackendFailed.

        It cannot write where other servers can by default, such as /tmp and the package caches. Many keep
        their data there, which would then be every owner's.
        """
        if refuses_servers(self._config):
            raise BackendFailed(CANNOT_CONFINE)
        try:
            env = person_folder.prepare(own)
        except OSError as error:
            raise BackendFailed(f"cannot make a folder in cluster.store_dir ({error.strerror})") from None
        if not self._config.mcp.sandbox:
            return Confinement(None, folder, env)
        routers, cwd = self._routers(), self._config.models.config_dir / (server.cwd or "")
        policy = self._new_policy(folder, routers)
        for hidden in filter(os.path.exists, (*_engine_caches(self._config), home() / ".mcp-auth")):
            policy.withhold(hidden, FileAccess.NONE)
        policy.allow(Path("/dev"), FileAccess.WRITE)
        for path, access in given_paths(
            server.args, server.env, cwd, self.model_files.paths, is_personal=True
        ):
            policy.allow(path, access)
        self._allow_program(policy, [server.command, *server.args], cwd)
        policy.allow(own, FileAccess.WRITE, is_own=True)
        return Confinement(policy.grants(), folder, env, self._limits_of(routers))

    def _confine_server(self, server: ServerConfig, folder: Path, routers: list[RouterFiles]) -> Confinement:
        policy = self._new_policy(folder, routers)
        for cache in filter(os.path.exists, _engine_caches(self._config)):
            policy.withhold(cache, FileAccess.NONE)
        self._allow_basics(policy)
        self._allow_server(policy, server)
        # The usual one has the node's token for the hub, and the weights that engines and the ranker load.
        return Confinement(policy.grants(), folder, {"HF_HOME": str(_tools_hub_cache())})

    def for_engine(
        self, command: Sequence[str], env: Mapping[str, str], needs: EngineNeeds, folder: Path
    ) -> Confinement:
        """Returns the confinement for an engine. Raises BackendFailed or OSError."""
        hosted = {name: server for name, server in needs.hosted.items() if server.command}
        if hosted and refuses_servers(self._config):
            raise BackendFailed(CANNOT_CONFINE)
        if not self._confines():
            return Confinement(None, folder)
        routers = self._routers()
        # Engines share their caches, where a withheld file would keep them from adding a download.
        policy = self._new_policy(folder, routers, shared=_engine_caches(self._config))
        self._allow_basics(policy)
        self._allow_given(policy, [*command[1:], *needs.settings], env, self._config.models.config_dir)
        self._allow_program(policy, command, self._config.models.config_dir)
        has_gpu = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd")))
        in_home = [".ollama"] if Path(command[0]).name == "ollama" else []
        if has_gpu:
            in_home += _GPU_CACHES
            _load_nvidia_module()
        caches = [*(home() / name for name in in_home), *(_user_cache() / name for name in needs.caches)]
        for cache in (*caches, *_named_by(*CACHE_VARIABLES)):
            policy.allow(_made(cache), FileAccess.WRITE)
        policy.allow(Path("/proc"), FileAccess.WRITE, is_own=True)  # CUDA fails if it cannot name its threads
        for path in needs.reads:
            policy.allow(path, FileAccess.READ, is_own=True)
        for path in needs.writes:
            policy.allow(_made(path), FileAccess.WRITE, is_own=True)
        for server in hosted.values():  # a server can have no more than its engine
            self._allow_server(policy, server)
        rules = {}
        if hosted:
            rules[RULES_VARIABLE] = str(self._write_server_rules(hosted, env, needs.key, folder, routers))
        return Confinement(policy.grants(), folder, rules, self._limits_of(routers))

    def _write_server_rules(
        self,
        hosted: Mapping[str, ServerConfig],
        env: Mapping[str, str],
        key: str,
        folder: Path,
        routers: list[RouterFiles],
    ) -> Path:
        rules, holding_key = {}, dict.fromkeys(name for name, value in env.items() if value == key)
        for name, server in hosted.items():
            confinement = self._confine_server(server, Path(tempfile.mkdtemp(dir=folder)), routers)
            defaults = {
                each: value for each, value in confinement.default_env.items() if each not in server.env
            }
            rules[name] = {"grants": confinement.grants, "env": defaults | holding_key}
        write_private_json(file := folder / "sandbox.json", rules)
        return file

    def _confines(self) -> bool:
        return self._config.mcp.sandbox and bool(landlock.version())

    def _routers(self) -> list[RouterFiles]:
        own = files_of(self._config)
        own.model_files = self.model_files
        return [own, *other_routers(self._config)]

    def _limits_of(self, routers: list[RouterFiles]) -> frozenset[Limit]:
        """Weights and templates are no secrets, so a new model restarts only a child that can change them."""
        policy, shared = SandboxPolicy(), _engine_caches(self._config)
        protected.protect_routers(policy, routers, self._config.records_dir)
        for files in routers:
            for file in _outside(shared, files.model_files.weights):
                policy.withhold(file, FileAccess.READ)
            for file in files.model_files.env_files:
                policy.withhold(file, FileAccess.NONE)
        return policy.limits()

    def _new_policy(
        self, folder: Path, routers: list[RouterFiles], shared: Sequence[Path] = ()
    ) -> SandboxPolicy:
        """Returns a policy that withholds every model's files, except those in the `shared` folders."""
        policy = SandboxPolicy()
        withheld = _outside(shared, (file for files in routers for file in files.model_files.paths))
        folders = [each for each in (folder, folder.parent) if each.name.startswith(child_folder.PREFIX)]
        protected.protect_routers(policy, routers, self._config.records_dir)
        protected.protect_programs(policy)
        protected.protect_devices(policy)
        for path in (*withheld, *protected.container_sockets(), *protected.service_manager_sockets()):
            policy.withhold(path, FileAccess.NONE)
        for parent in {child_folder.usual_parent(), *(each.parent for each in folders)}:
            policy.limit_names(parent, f"{child_folder.PREFIX}.*", FileAccess.NONE, seals=True)
        policy.allow(folder, FileAccess.WRITE, is_own=True)
        return policy

    def _allow_basics(self, policy: SandboxPolicy) -> None:
        for path in ("/tmp", "/dev"):
            policy.allow(Path(path), FileAccess.WRITE)
        for cache in _package_caches():
            policy.allow(_made(cache), FileAccess.WRITE)

    def _allow_server(self, policy: SandboxPolicy, server: ServerConfig) -> None:
        cwd = self._config.models.config_dir / (server.cwd or "")
        self._allow_given(policy, [*server.args, str(cwd)], server.env, cwd)
        self._allow_program(policy, [server.command, *server.args], cwd)
        if server.env_file:
            policy.allow(Path(server.env_file), FileAccess.READ)
        if any("mcp-remote" in word for word in (server.command, *server.args)):
            policy.allow(_made(home() / ".mcp-auth"), FileAccess.WRITE)  # where it keeps its logins

    def _allow_given(
        self, policy: SandboxPolicy, words: Iterable[str], env: Mapping[str, str], cwd: Path
    ) -> None:
        for path, access in given_paths(words, env, cwd, self.model_files.paths):
            policy.allow(path, access)

    def _allow_program(self, policy: SandboxPolicy, command: Sequence[str], cwd: Path) -> None:
        policy.allow(cwd / os.path.expanduser(command[0]), FileAccess.READ)
        if re.search(r"(^|[/\s])(docker|podman|nerdctl)\s", " ".join(command)):
            for socket in protected.container_sockets():
                policy.allow(socket, FileAccess.READ)


def _outside(folders: Sequence[Path], files: Iterable[Path]) -> list[Path]:
    return [file for file in files if not any(map(file.is_relative_to, folders))]


def _load_nvidia_module() -> None:
    """Loads NVIDIA's kernel module.

    CUDA does this at its first use after a boot, by a setuid program that no confined child can run.
    """
    if os.path.exists("/dev/nvidiactl") and not os.path.exists("/dev/nvidia-uvm"):
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(["nvidia-modprobe", "-u", "-c=0"], capture_output=True, timeout=20)


def _user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or home() / ".cache")


def _tools_hub_cache() -> Path:
    return _user_cache() / "hostler-tools/huggingface"


def _package_caches() -> list[Path]:
    """Returns where `npx`, `uvx` and their like install servers, and where programs keep their data."""
    cache, data = _user_cache(), Path(os.environ.get("XDG_DATA_HOME") or home() / ".local/share")
    state = Path(os.environ.get("XDG_STATE_HOME") or home() / ".local/state")
    named = _named_by("NPM_CONFIG_CACHE", "npm_config_cache", "UV_CACHE_DIR")
    # These lie beneath others, and are listed too, as a child may be unable to make them.
    beneath = [cache / "uv", cache / "pip", _tools_hub_cache(), data / "uv"]
    return [home() / ".npm", cache, data, state, *beneath, *named]


def _engine_caches(config: Config) -> list[Path]:
    usual = [_user_cache() / name for name in CACHE_FOLDERS]
    configured = (each.data_dir for each in config.programs.values() if each.data_dir)
    return [*usual, *_named_by(*CACHE_VARIABLES, "HF_HUB_CACHE", "HF_TOKEN_PATH"), *configured]


def _named_by(*variables: str) -> list[Path]:
    return [Path(value).absolute() for name in variables if (value := os.environ.get(name))]


def _made(folder: Path) -> Path:
    """Creates a folder, as a Landlock rule can only name what exists."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder
