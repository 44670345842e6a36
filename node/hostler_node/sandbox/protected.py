"""Keeps children from Hostler's own files, and from whatever would run outside the sandbox. It blocks."""

import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path

from hostler_common.config.router_files import RouterFiles
from hostler_node.sandbox.landlock import FileAccess
from hostler_node.sandbox.policy import SandboxPolicy

SYSTEM_FOLDERS = [
    Path("/", name) for name in "bin boot etc lib lib64 proc run sbin sys usr var/spool".split()
]

# Each covers an editor's backups and swap files too.
_MODEL_FILES = r".*\.(kcpps|kcppt|model\.ya?ml).*|.*mcp.*\.json.*|claude_desktop_config.*|\.router-mcp|\.git"
_STORE_FILES = r"hostler\.db.*|unsaved-usage-.*|tool-vectors\.db.*"


def home() -> Path:
    return Path(os.path.expanduser("~"))


def protect_routers(policy: SandboxPolicy, routers: list[RouterFiles], records: Path) -> None:
    # A folder that holds one of these has the user's own things too.
    mixed = [home(), *(path for files in routers for path in (files.config, files.models))]
    mixed = [Path(os.path.realpath(path)) for path in mixed]
    policy.seal(records, FileAccess.READ)
    for files in routers:
        _protect_secrets(policy, files)
        _protect_models(policy, files.models)
        _protect_engines(policy, files)
        for folder in map(os.path.realpath, filter(None, (files.store, files.generated))):
            if not any(path.is_relative_to(folder) for path in mixed):
                policy.fix(Path(folder), FileAccess.NONE)


def _protect_secrets(policy: SandboxPolicy, files: RouterFiles) -> None:
    copies = rf".*{re.escape(files.config.name)}.*|{re.escape(files.config.stem)}[-_. ].*ya?ml"
    policy.limit_names(files.config.parent, copies, FileAccess.NONE, seals=True)
    policy.limit_names(files.store, _STORE_FILES, FileAccess.NONE, seals=True)
    for path in files.private:
        policy.seal(path, FileAccess.NONE)
    with suppress(OSError):
        for generated in files.generated.glob("*/servers.json") if files.generated else ():
            policy.seal(generated.parent, FileAccess.NONE)
    for public in files.certificates:
        policy.seal(public, FileAccess.READ)


def _protect_models(policy: SandboxPolicy, models: Path) -> None:
    policy.fix(models, FileAccess.READ)
    policy.limit_names(models, _MODEL_FILES, FileAccess.NONE, seals=True)
    policy.limit_names(models, r".*\.env|\.env\..*", FileAccess.NONE, seals=False)
    with suppress(OSError), os.scandir(models) as entries:
        for entry in entries:
            if entry.is_symlink() and re.fullmatch(_MODEL_FILES, entry.name, re.IGNORECASE):
                policy.seal(Path(entry), FileAccess.NONE)


def _protect_engines(policy: SandboxPolicy, files: RouterFiles) -> None:
    if os.path.exists(beside_config := files.config.parent / "bin"):
        policy.seal(beside_config, FileAccess.READ)
    for program in files.programs:
        policy.seal(program, FileAccess.READ)
        policy.limit_names(program.parent, r".*\.so(\.\d+)*", FileAccess.READ, seals=True)


def protect_programs(policy: SandboxPolicy) -> None:
    """Forbids writing to programs, as whoever changed one would run code outside the sandbox later."""
    for folder in SYSTEM_FOLDERS:
        policy.fix(folder, FileAccess.READ)
    for folder in map(Path, (sys.prefix, sys.base_prefix, *os.get_exec_path())):
        if folder.is_absolute():
            policy.fix(folder, FileAccess.READ)
    # The first entry is the working folder under `python -m`.
    for folder in (*map(Path, filter(None, sys.path[1:])), Path(sys.executable)):
        if os.path.exists(folder):
            policy.seal(folder.absolute(), FileAccess.READ)
    policy.limit_names(home(), r"\..*", FileAccess.READ, seals=False)


def protect_devices(policy: SandboxPolicy) -> None:
    """Hides block devices, as root could read any file straight from its disk."""
    with suppress(OSError):
        for folder in (Path("/dev"), Path("/dev/mapper")):
            for device in folder.iterdir():
                is_raw = stat.S_ISBLK(device.lstat().st_mode) or device.name in ("mem", "kmem", "port")
                if is_raw and os.access(device, os.R_OK):
                    policy.seal(device, FileAccess.NONE)


def container_sockets() -> list[Path]:
    """Returns the sockets of container engines, which would run anything outside the sandbox."""
    names = ("docker.sock", "podman/podman.sock", "containerd/containerd.sock")
    return _usable([folder / name for folder in _runtime_folders() for name in names])


def service_manager_sockets() -> list[Path]:
    """Returns systemd's sockets, through which a child could start a process outside its sandbox."""
    system, own = _runtime_folders()
    sockets = [own / "systemd/private", own / "bus"]
    return _usable(
        sockets
        + ([system / "systemd/private", system / "dbus/system_bus_socket"] if os.getuid() == 0 else [])
    )


def _runtime_folders() -> tuple[Path, Path]:
    return Path("/run"), Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}")


def _usable(paths: list[Path]) -> list[Path]:
    return [path for path in paths if os.access(path, os.W_OK)]
