"""What the rest of the node knows of a backend."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import aiohttp
import msgspec

from hostler_common.api_paths import TOKEN_COUNT_PATHS
from hostler_common.config.settings import Config
from hostler_common.errors import BackendFailed, Refusal
from hostler_node.engines.backend_process import BackendProcess
from hostler_node.engines.dialect import Dialect
from hostler_node.engines.endpoint import Endpoint
from hostler_node.engines.estimate import Estimate
from hostler_node.engines.launch import Launch
from hostler_node.models.card import Card
from hostler_node.models.model import EngineSpec, Model
from hostler_node.sandbox.child_folder import ChildFolder
from hostler_node.wire.results import ToolResult, unknown_tool

HEALTH_POLL_SECONDS = 0.05  # no engine announces that it is ready
SLOT_ALLOWANCE = 1  # waits inside the backend, so that a slot that frees is never idle

# As llama.cpp and its GPU runtimes, PyTorch, vLLM and SGLang say it.
_OUT_OF_MEMORY = re.compile(
    r"out of (device )?memory|OutOf(Device)?Memory|(failed|unable) to allocate .*buffer"
    r"|No available memory for the cache|larger than the available KV|less than desired GPU memory"
    r"|Not enough memory|leave no GPU memory",
    re.IGNORECASE,
)

KeepLoaded = Callable[[], Callable[[], None]]  # takes a further hold, and gives what releases it


class Backend(ABC):
    """One run of an engine, for one model. It owns its processes and endpoints, and the runner owns it."""

    program: ClassVar[str]  # as messages name it
    streams_usage_unasked: ClassVar[bool]  # without `stream_options.include_usage`
    callers_mistakes: ClassVar[re.Pattern[bytes]]  # found in the body of a 500 that the request caused
    dialect: ClassVar[Dialect]
    may_be_ollama: ClassVar[bool] = False
    can_cancel_tools: ClassVar[bool] = False
    needs_model_name: ClassVar[bool] = False  # in every request's body
    is_external: ClassVar[bool] = False  # so a start is only a probe
    can_spill: ClassVar[bool] = False  # to RAM; such an engine can also be split unevenly
    fills_its_reservation: ClassVar[bool] = False  # so what it used says nothing of what it needs

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.processes: list[BackendProcess] = []
        self.endpoints: list[Endpoint] = []
        self.needs_restart = False
        self.reported_max_running: int | None = None  # `start` sets it, if the engine tells its slots
        self.ollama_card: Card | None = None  # `start` sets it, if the server is a real Ollama

    @property
    def is_ollama(self) -> bool:
        return self.ollama_card is not None

    @abstractmethod
    async def start(self) -> None:
        """Returns once the model is ready. `stop` must follow, whatever happens."""

    @classmethod
    @abstractmethod
    def slots(cls, spec: EngineSpec, config: Config) -> int | None:
        """The requests that it runs at once, or None if its settings do not say."""

    @classmethod
    def lacks(cls, spec: EngineSpec, path: str) -> str | None:
        """Why a path cannot work, where that is known without loading."""
        return None

    @classmethod
    def program_fault(cls, model: Model, config: Config) -> tuple[str, str] | None:
        """The key and the message, if a program that the model's own file names is missing. Blocking."""
        return None

    @classmethod
    def estimate(cls, model: Model, config: Config, *, on_gpu: bool) -> Estimate:
        """Blocking."""
        return Estimate()

    @classmethod
    def card(cls, model: Model) -> Card:
        """The model's own, with what this engine makes of it."""
        return model.card

    @classmethod
    def model_name(cls, spec: EngineSpec) -> str:
        """What the engine knows the model by."""
        return spec.name

    @classmethod
    def own_fields(cls, path: str, body: bytes) -> dict[str, Any]:
        """The fields that it needs set in a request. Raises BadRequest for one that would break it."""
        return {}

    @classmethod
    def takes_slot(cls, spec: EngineSpec, path: str) -> bool:
        return path not in TOKEN_COUNT_PATHS

    @classmethod
    def max_running(cls, spec: EngineSpec, config: Config) -> int | None:
        slots = cls.slots(spec, config)
        return None if slots is None else slots + SLOT_ALLOWANCE

    def caches(self) -> Sequence[str]:
        """Its folders in the user's cache. They are made for it, as a confined process may be unable to."""
        return ()

    def endpoint_for(self, path: str) -> Endpoint:
        return self.endpoints[0]

    async def send(
        self,
        path: str,
        body: bytes,
        headers: Mapping[str, str],
        own_fields: Mapping[str, Any],
        keep: KeepLoaded,
    ) -> aiohttp.ClientResponse:
        """As `Endpoint.open`. `keep` is for work that goes on after the caller has left."""
        return await self.endpoint_for(path).open("POST", path, body, headers)

    async def with_shorter_inputs(self, body: bytes, error: bytes) -> bytes | None:
        """An embedding request that fits, if `error` says that this one was too long."""
        return None

    def own_fault(self, status: int, body: bytes) -> Refusal | None:
        """For an error status that is about the model's file, and not about the request."""
        return None

    async def list_tools(self) -> tuple[list[Any], dict[str, str]]:
        """The tools that it hosts itself, as MCP has them, and what is wrong with any server, by name."""
        return [], {}

    async def call_tool(self, name: str, arguments: msgspec.Raw) -> ToolResult:
        raise unknown_tool(name)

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

    def keep_output_private(self) -> None:
        """For when it is about to be sent a request, which its output may quote."""
        for process in self.processes:
            process.output.is_private = True

    def pids(self) -> list[int]:
        """Blocking."""
        return [pid for process in self.processes if process.child for pid in process.child.pids()]

    def ran_out_of_memory(self) -> bool:
        """After a failed start."""
        return any(map(_OUT_OF_MEMORY.search, self.output()))

    async def _new_process(
        self,
        *,
        takes_socket: bool = False,
        on_line: Callable[[str], None] = lambda line: None,
        parent_folder: Path | None = None,
    ) -> BackendProcess:
        """It has its private folder, and is not started yet."""
        folder = ChildFolder(parent_folder)
        process = BackendProcess(
            self.program, self.launch, folder, takes_socket=takes_socket, on_line=on_line
        )
        self.processes.append(process)
        await folder.make()
        return process

    async def _start_process(
        self,
        process: BackendProcess,
        command: Sequence[str],
        env: Mapping[str, str],
        health_path: str,
        writes: Sequence[Path] = (),
    ) -> None:
        """Starts it, gives it an endpoint, and returns once `health_path` answers 200.

        `writes` are folders that it needs, beyond those that its command and its variables name.
        """
        url, redactor = f"http://127.0.0.1:{process.port}", process.output.redactor
        endpoint = Endpoint(self.program, url, health_path, process.key, redactor, process.socket)
        self.endpoints.append(endpoint)
        needs = replace(self.launch.needs, writes=writes, caches=self.caches())
        await process.start(command, {**self.launch.environment, **env}, needs)
        while not await process.exits_within(HEALTH_POLL_SECONDS):
            with suppress(Refusal):
                return await endpoint.check_health()
        raise BackendFailed(f"could not start: {await process.wait()}")
