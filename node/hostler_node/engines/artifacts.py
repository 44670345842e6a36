"""The generated MCP files: each model's `servers.json`, and KoboldCpp's overlay. It blocks."""

import json
import logging
import os
import stat
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostler_common.config.private_files import make_private_dir, state_dir, write_private, write_private_json
from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError, Problem
from hostler_mcp.definition import ServerConfig
from hostler_node.engines.registry import ENGINES
from hostler_node.engines.tool_hosting import ToolHosting
from hostler_node.models.model import EngineModel, Model
from hostler_node.models.scan import Scan
from hostler_node.sandbox.hosted_server import confined_command

log = logging.getLogger("hostler.node")

OVERLAY_FOLDER = ".router-mcp"


class Artifacts:
    """Owns the generated files, and deletes no others. The watcher and the runner call it from threads."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._overlays = config.models.config_dir / OVERLAY_FOLDER
        self._lock = threading.Lock()
        self._in_step: dict[str, Model | None] = {}  # by name, what its files were last matched to
        # Remembered on disk, so that a model deleted while we were down leaves no secrets behind.
        self._record = state_dir(config) / "generated.json"
        try:
            self._generated = {
                name for name in json.loads(self._record.read_bytes()) if Path(name).name == name
            }
        except (OSError, ValueError, TypeError):
            self._generated = set()

    def servers_file(self, name: str) -> Path:
        return self._config.mcp.directory / name / "servers.json"

    def reconcile(self, scan: Scan) -> dict[str, list[Problem]]:
        """Matches the files of each model that has changed. Returns the problems, by model."""
        wanted = {name: model for name, model in scan.models.items() if has_artifacts(model)}
        earlier, self._in_step = self._in_step, {}
        with self._lock:
            for name in {*self._generated, *scan.models, *scan.broken} - wanted.keys():
                if name not in earlier or name in self._generated:
                    self._remove(self.servers_file(name))
                    self._remove(self._overlays / f"{name}.kcpps")
                self._in_step[name] = None
            self._remember(set(wanted))
        problems = {}
        for name, model in wanted.items():
            try:
                if earlier.get(name) is not model:
                    self.write(model)
                self._in_step[name] = model
            except ConfigError as error:
                problems[name] = error.problems
        return problems

    def write(self, model: Model) -> None:
        if problems := self.obstacles(model):
            raise ConfigError(problems)
        servers, overlay = self.servers_file(model.name), self._overlays / f"{model.name}.kcpps"
        with self._lock:
            try:
                _write(servers, {"mcpServers": self._definitions(model)})
            except OSError as error:
                message = f"cannot write {servers} ({error.strerror}); choose a writable folder with room"
                raise ConfigError([Problem(str(self._config.file), "mcp.directory", message)]) from error
            if (settings := self._overlay(model)) is None:
                self._remove(overlay)
                return
            try:
                _write(overlay, settings)
            except OSError as error:
                log.warning(
                    "skipping the overlay %s (%s); the model runs without it", overlay, error.strerror
                )

    def obstacles(self, model: Model) -> list[Problem]:
        """Returns what stands in the way of this model's files, and writes nothing."""
        folder = self.servers_file(model.name).parent
        paths = [folder, self.servers_file(model.name)]
        if self._overlay(model):
            paths.append(self._overlays)
        messages = [f"{path} is a symbolic link; remove it" for path in paths if os.path.islink(path)]
        with suppress(OSError):
            if folder.exists() and not _has_exact_name(folder):
                messages.append(
                    f"{folder} collides with another name on this case-insensitive disk; rename one"
                )
        return [Problem(str(model.file), "mcp_enabled", message) for message in messages]

    def _definitions(self, model: Model) -> dict[str, Any]:
        if (hosting := _hosting(model)) is None:
            # Nothing reads the file, so the values of variables stay off the disk.
            return dict(model.tools.written)
        return {
            name: hosting.defaults(self._config)
            | model.tools.written[name]
            | _filled_in(server, hosting, is_confined=self._config.mcp.sandbox)
            for name, server in model.tools.servers.items()
        }

    def _overlay(self, model: Model) -> dict[str, Any] | None:
        hosting = _hosting(model)
        return hosting.overlay(self.servers_file(model.name)) if hosting else None

    def _remove(self, file: Path) -> None:
        """Deletes our one file, and its folder only if that leaves it empty."""
        folder = file.parent
        with suppress(OSError):
            exact = file.exists() and _has_exact_name(folder) and _has_exact_name(file)
            if exact and not folder.is_symlink() and not file.is_symlink():
                file.unlink()
                folder.rmdir()

    def _remember(self, names: set[str]) -> None:
        if names != self._generated:
            self._generated = names
            with suppress(OSError):
                write_private_json(self._record, sorted(names))


def has_artifacts(model: Model) -> bool:
    return model.tools.enabled and not model.tools.toolset_digest


def _filled_in(server: ServerConfig, hosting: ToolHosting, *, is_confined: bool) -> dict[str, Any]:
    fields = {key: getattr(server, key) for key in ("env", "cwd", "url", "headers")}
    if server.command:
        command = hosting.command(server)
        fields["command"], *fields["args"] = (
            confined_command(server.name, command) if is_confined else command
        )
    return {key: value for key, value in fields.items() if value}


def _hosting(model: Model) -> ToolHosting | None:
    if isinstance(model, EngineModel) and model.tools.host == "backend":
        return ENGINES[model.backend.engine].tool_hosting
    return None


def _has_exact_name(path: Path) -> bool:
    """Returns False if a case-insensitive disk has the file under another spelling."""
    return not path.with_name(path.name.swapcase()).exists() or path.name in os.listdir(path.parent)


def _write(file: Path, content: dict[str, Any]) -> None:
    """Writes a file unless it is already right, so that a full or read-only disk then does not matter."""
    data = json.dumps(content, sort_keys=True, separators=(",", ":")).encode()
    with suppress(OSError):
        status = file.lstat()
        is_private = os.name == "nt" or not (status.st_mode | file.parent.stat().st_mode) & 0o077
        if (
            stat.S_ISREG(status.st_mode)
            and is_private
            and status.st_size == len(data)
            and file.read_bytes() == data
        ):
            return
    make_private_dir(file.parent)
    write_private(file, data)
