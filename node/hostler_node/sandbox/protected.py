"""Keeps children from Hostler's own files, and from whatever would run outside the sandbox. Blocking."""

import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from hostler_common.config import Config, ServerTls, Tls
from hostler_common.credentials import PREFIXES
from hostler_common.private_files import state_dir
from hostler_node.sandbox.landlock import Access
from hostler_node.sandbox.policy import Policy

SYSTEM_FOLDERS = [
    Path("/", name) for name in "bin boot etc lib lib64 proc run sbin sys usr var/spool".split()
]

# Each covers an editor's backups and swap files too.
_MODEL_FILES = r".*\.(kcpps|kcppt|model\.ya?ml).*|.*mcp.*\.json.*|claude_desktop_config.*|\.router-mcp|\.git"
_STORE_FILES = r"hostler\.db.*|unsaved-usage-.*"


def home() -> Path:
    return Path(os.path.expanduser("~"))


def protect_own_files(policy: Policy, config: Config) -> None:
    file, store, models = config.file, config.cluster.store_dir, config.models.config_dir
    copies = rf".*{re.escape(file.name)}.*|{re.escape(file.stem)}[-_. ].*ya?ml"
    policy.limit_names(file.parent, copies, Access.NONE, seals=True)
    policy.limit_names(store, _STORE_FILES, Access.NONE, seals=True)
    for path in (file, state_dir(config), config.cache_dir, store / "downloads", *_key_files(config)):
        policy.seal(path, Access.NONE)
    others = (file, models, home())  # a folder that holds one of these has the user's own things too
    for folder in (store, config.mcp.directory) if config.mcp.enabled else (store,):
        if not any(Path(os.path.realpath(p)).is_relative_to(os.path.realpath(folder)) for p in others):
            policy.fix(folder, Access.NONE)
    with suppress(OSError):
        for generated in config.mcp.directory.glob("*/servers.json"):
            policy.seal(generated.parent, Access.NONE)

    policy.fix(models, Access.READ)
    policy.limit_names(models, _MODEL_FILES, Access.NONE, seals=True)
    policy.limit_names(models, r".*\.env|\.env\..*", Access.NONE, seals=False)
    with suppress(OSError), os.scandir(models) as entries:
        for entry in entries:
            if entry.is_symlink() and re.fullmatch(_MODEL_FILES, entry.name, re.IGNORECASE):
                policy.seal(Path(entry), Access.NONE)
    for public in _certificates(config):
        policy.seal(public, Access.READ)


def protect_programs(policy: Policy, config: Config) -> None:
    """Whoever could change these would run code outside the sandbox, at the next start or login."""
    for folder in SYSTEM_FOLDERS:
        policy.fix(folder, Access.READ)
    for folder in map(Path, (sys.prefix, sys.base_prefix, *os.get_exec_path())):
        if folder.is_absolute():
            policy.fix(folder, Access.READ)
    # The first entry is the working folder under `python -m`.
    for folder in (*map(Path, filter(None, sys.path[1:])), Path(sys.executable), config.file.parent / "bin"):
        if os.path.exists(folder):
            policy.seal(folder.absolute(), Access.READ)
    for program in filter(None, (config.llama.binary_path, config.kobold.binary_path)):
        policy.seal(program, Access.READ)
        policy.limit_names(program.parent, r".*\.so(\.\d+)*", Access.READ, seals=True)
    policy.limit_names(home(), r"\..*", Access.READ, seals=False)


def protect_devices(policy: Policy) -> None:
    """Root could read any file straight from its disk."""
    with suppress(OSError):
        for folder in (Path("/dev"), Path("/dev/mapper")):
            for device in folder.iterdir():
                is_raw = stat.S_ISBLK(device.lstat().st_mode) or device.name in ("mem", "kmem", "port")
                if is_raw and os.access(device, os.R_OK):
                    policy.seal(device, Access.NONE)


def container_sockets() -> list[Path]:
    """An engine for containers runs anything that it is asked to, outside the sandbox."""
    names = ("docker.sock", "podman/podman.sock", "containerd/containerd.sock")
    return _usable([folder / name for folder in _runtime_folders() for name in names])


def service_manager_sockets() -> list[Path]:
    """So does systemd, which obeys root by any of these, and another user by that user's own."""
    system, own = _runtime_folders()
    sockets = [own / "systemd/private", own / "bus"]
    return _usable(
        sockets + [system / "systemd/private", system / "dbus/system_bus_socket"] * (os.getuid() == 0)
    )


def _runtime_folders() -> tuple[Path, Path]:
    return Path("/run"), Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}")


def _usable(paths: list[Path]) -> list[Path]:
    return [path for path in paths if os.access(path, os.W_OK)]


def _key_files(config: Config) -> Iterator[Path]:
    """Only those that exist are named from guesses, as each one keeps new files out of its folder."""
    yield from config.store_key_files
    for tls in filter(None, (config.server.tls, config.cluster.tls)):
        yield from filter(None, [tls.key_file])
    if config.ca_file:
        yield config.ca_file.parent
    for name, value in os.environ.items():
        if name.startswith(PREFIXES) and name.endswith(("_TOKEN_FILE", "_URL_FILE")) and value:
            yield Path(value).absolute()
    guesses = [Path("/etc/hostler/environment")]  # where the systemd unit has its variables
    if url := config.cluster.store_url:
        guesses += [Path(unquote(name)) for name in re.findall(r"[?&](?:passfile|sslkey)=([^&]+)", url)]
        guesses += [Path(os.environ.get("PGPASSFILE") or home() / ".pgpass"), home() / ".postgresql"]
    yield from (path.absolute() for path in guesses if os.access(path, os.R_OK))


def _certificates(config: Config) -> Iterator[Path]:
    server, cluster = config.server.tls or ServerTls(), config.cluster.tls or Tls()
    return filter(None, (config.ca_file, server.cert_file, cluster.cert_file, cluster.ca_file))
