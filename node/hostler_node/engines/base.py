"""What the rest of the node knows of a backend."""

import asyncio
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from hostler_common.api_paths import TOKEN_COUNT_PATHS
from hostler_common.config import Config, Program
from hostler_common.errors import BackendFailed, ConfigError, Problem
from hostler_node.engines.backend_process import BackendProcess
from hostler_node.engines.devices import device_environment, renumbered
from hostler_node.engines.endpoint import Endpoint
from hostler_node.models.model import EngineSpec
from hostler_node.system.processes import Launcher
from hostler_node.wire.results import ToolResult
from mcp_tool_router._servers.redaction import Redactor
from mcp_tool_router._servers.text import well_formed

HEALTH_POLL_SECONDS = 0.05  # neither engine announces that it is ready
SLOT_ALLOWANCE = 1  # waits inside the backend, so that a slot that frees is never idle


@dataclass(frozen=True)
class Launch:
    """All that one start of a backend needs."""

    spec: EngineSpec
    redactor: Redactor
    config: Config
    launcher: Launcher
    servers_file: Path
    devices: Sequence[int] | None  # None leaves the choice of GPUs to the model's own settings

    @property
    def device_changes(self) -> dict[str, Any]:
        return {} if self.devices is None else renumbered(self.spec.settings, len(self.devices))

    @property
    def environment(self) -> dict[str, str]:
        return {**self.spec.env, **({} if self.devices is None else device_environment(self.devices))}


def flag_number(arguments: Sequence[str], *flags: str) -> int | None:
    """The last whole number that the arguments give to any of these flags."""
    found = re.findall(rf"(?:^|\s)(?:{'|'.join(flags)})[=\s]+(-?\d{{1,9}})(?!\S)", " ".join(arguments))
    return int(found[-1]) if found else None


class Backend(ABC):
    """One run of an engine, for one model. It owns its processes and endpoints, and the runner owns it."""

    program: ClassVar[str]
    section: ClassVar[str]  # of the router's YAML
    can_cancel_tools: ClassVar[bool]
    streams_usage_unasked: ClassVar[bool]  # without `stream_options.include_usage`
    callers_mistakes: ClassVar[re.Pattern[bytes]]  # found in the body of a 500 that the request caused

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.processes: list[BackendProcess] = []
        self.endpoints: list[Endpoint] = []
        self.needs_restart = False
        self.reported_max_running: int | None = None  # `start` sets it, if the engine tells its slots

    @abstractmethod
    async def start(self) -> None:
        """Returns once the model is ready. `stop` must follow, whatever happens."""

    @classmethod
    @abstractmethod
    def lacks(cls, spec: EngineSpec, path: str) -> str | None:
        """Why a path cannot work, where that is known without loading."""

    @classmethod
    @abstractmethod
    def slots(cls, spec: EngineSpec, config: Config) -> int | None:
        """The requests that it runs at once, or None if its settings do not say."""

    @classmethod
    def takes_slot(cls, spec: EngineSpec, path: str) -> bool:
        return path not in TOKEN_COUNT_PATHS

    @classmethod
    def max_running(cls, spec: EngineSpec, config: Config) -> int | None:
        slots = cls.slots(spec, config)
        return None if slots is None else slots + SLOT_ALLOWANCE

    @abstractmethod
    async def list_tools(self) -> tuple[list[Any], dict[str, str]]:
        """The whole list as MCP tools, and what is wrong with any server, by name."""

    @abstractmethod
    async def call_tool(self, name: str, arguments: msgspec.Raw) -> ToolResult: ...

    def endpoint_for(self, path: str) -> Endpoint:
        return self.endpoints[0]

    async def wait(self) -> str:
        """Returns when any of its processes ends, saying how."""
        waits = [asyncio.ensure_future(process.wait()) for process in self.processes]
        try:
            ended, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            return ended.pop().result()
        finally:
            for wait in waits:
                wait.cancel()

    async def stop(self) -> None:
        try:
            await asyncio.gather(*(process.stop() for process in self.processes))
        finally:
            await asyncio.gather(*(endpoint.close() for endpoint in self.endpoints))

    def output(self) -> list[str]:
        return [line for process in self.processes for line in process.output.lines]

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

    async def _start_process(
        self, process: BackendProcess, command: Sequence[str], env: Mapping[str, str], health_path: str
    ) -> None:
        """Starts it, gives it an endpoint, and returns once `health_path` answers 200."""
        url = f"http://127.0.0.1:{process.port}"
        endpoint = Endpoint(self.program, url, health_path, process.key, process.output.redactor)
        self.processes.append(process)
        self.endpoints.append(endpoint)
        environment, hosts_tools = {**self.launch.environment, **env}, bool(self.launch.spec.servers)
        await process.start(self.launch.launcher, command, environment, hosts_tools=hosts_tools)
        while not await process.exits_within(HEALTH_POLL_SECONDS):
            if await endpoint.is_healthy():
                return
        raise BackendFailed(f"could not start: {await process.wait()}")

    async def _fetch_tools_json(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str] = {}
    ) -> tuple[int, bytes]:
        limit = self.launch.config.limits.control_bytes
        status, reply = await self.endpoints[0].fetch(method, path, body, limit, headers)
        return status, well_formed(reply)

    def _decode(self, status: int, body: bytes, kind: Any) -> Any:
        try:
            return msgspec.json.decode(body, type=kind)
        except (ValueError, RecursionError) as error:
            raise self._unexpected(status, body) from error

    def _unexpected(self, status: int, body: bytes) -> BackendFailed:
        return self.endpoints[0].unexpected(status, body)
