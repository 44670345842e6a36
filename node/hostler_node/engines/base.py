"""What the rest of the node knows of a backend."""

import asyncio
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from hostler_common.config import Config, Program
from hostler_common.errors import BackendFailed, ConfigError, Problem
from hostler_node.engines.devices import device_environment, renumbered
from hostler_node.engines.server import Server
from hostler_node.models.model import Model
from hostler_node.system.processes import Launcher
from hostler_node.wire.results import ToolResult


@dataclass(frozen=True)
class Launch:
    model: Model
    config: Config
    launcher: Launcher
    servers_file: Path
    devices: Sequence[int] | None  # None leaves the choice of GPUs to the model's own settings

    @property
    def device_changes(self) -> dict[str, Any]:
        return {} if self.devices is None else renumbered(self.model.settings, len(self.devices))

    @property
    def environment(self) -> dict[str, str]:
        return {} if self.devices is None else device_environment(self.devices)


class Backend(ABC):
    program: ClassVar[str]
    section: ClassVar[str]  # of the router's YAML
    can_cancel_tools: ClassVar[bool]

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.servers: list[Server] = []
        self.needs_restart = False

    @abstractmethod
    async def start(self) -> None:
        """Returns once the model is ready. `stop` must follow, whatever happens."""

    @classmethod
    @abstractmethod
    def lacks(cls, model: Model, path: str) -> str | None:
        """Why a path cannot work, where that is known without loading."""

    @abstractmethod
    async def list_tools(self) -> tuple[list[Any], dict[str, str]]:
        """The whole list as MCP tools, and what is wrong with any server, by name."""

    @abstractmethod
    async def call_tool(self, name: str, arguments: msgspec.Raw) -> ToolResult: ...

    def server_for(self, path: str) -> Server:
        return self.servers[0]

    async def wait(self) -> str:
        """Returns when any of its processes ends, saying how."""
        waits = [asyncio.ensure_future(server.wait()) for server in self.servers]
        try:
            ended, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            return ended.pop().result()
        finally:
            for wait in waits:
                wait.cancel()

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop() for server in self.servers))

    @classmethod
    def find_program(cls, config: Config) -> Path:
        """Raises ConfigError."""
        options: Program = getattr(config, cls.section)
        beside_config = config.file.parent / "bin" / cls.section / cls.program
        wanted = options.binary_path or shutil.which(cls.program) or beside_config
        if found := shutil.which(os.fspath(wanted)):
            return Path(found).absolute()
        missing = (
            f"{wanted} is not an executable file" if options.binary_path else f"{cls.program} is not on PATH"
        )
        message = f"{missing}; install {cls.program} and give its path here"
        raise ConfigError([Problem(str(config.file), f"{cls.section}.binary_path", message)])

    def _decode(self, status: int, body: bytes, kind: Any) -> Any:
        try:
            return msgspec.json.decode(body, type=kind)
        except (ValueError, RecursionError) as error:
            raise self._unexpected(status, body) from error

    def _unexpected(self, status: int, body: bytes) -> BackendFailed:
        return self.servers[0].unexpected(status, body)
