"""The seam for engines: all that the rest of the node knows of one."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import aiohttp
import msgspec

from hostler_common.apis import openai
from hostler_common.apis.base import Api, ApiRoute
from hostler_common.config.settings import Config
from hostler_common.errors import BackendFailed, Problem, RequestError, UnknownTool
from hostler_common.spec.flags import Flag
from hostler_common.spec.model_spec import EngineSpec, ModelSpec
from hostler_common.spec.shards import shards
from hostler_common.tasks import race
from hostler_node.devices.listed import DeviceLister
from hostler_node.engines import answers
from hostler_node.engines.backend_process import BackendProcess
from hostler_node.engines.dialect import LLAMA_SERVER, Dialect
from hostler_node.engines.endpoint import Endpoint
from hostler_node.engines.estimate import Estimate
from hostler_node.engines.launch import Launch
from hostler_node.engines.prompt_caches import PromptCache
from hostler_node.engines.slots import SlotLayout
from hostler_node.engines.tokenizers import LlamaTokenizer, Tokenizer
from hostler_node.engines.tool_hosting import ToolHosting
from hostler_node.models.card import ModelCard
from hostler_node.models.model import EngineModel
from hostler_node.sandbox.child_folder import ChildFolder
from hostler_node.sandbox.sandbox import EngineNeeds
from hostler_node.wire.results import ToolResult

HEALTH_POLL_SECONDS = 0.02  # no engine announces that it is ready

# As llama.cpp and its GPU runtimes, PyTorch, vLLM and SGLang say it.
_OUT_OF_MEMORY = re.compile(
    r"out of (device )?memory|OutOf(Device)?Memory|(failed|unable) to allocate .*buffer"
    r"|No available memory for the cache|larger than the available KV|less than desired GPU memory"
    r"|Not enough memory|leave no GPU memory",
    re.IGNORECASE,
)

KeepLoaded = Callable[[], Callable[[], None]]  # It takes a further lease, and returns its release.


FillVariables = Callable[[str, str], str]  # It is given a text and the text's key. It raises EntryError.


class BackendRequest(NamedTuple):
    route: ApiRoute
    body: bytes
    own_fields: Mapping[str, Any]  # The engine has had these set in the body.
    wants_running_counts: bool = False
    hints: tuple[str, ...] = ()  # These members of the body are left out if the engine refuses them.
    may_be_cut: bool = True  # The client's API allows an engine to cut a prompt that is too long.


class Backend(ABC):
    """One run of an engine, for one model. It owns its processes and endpoints, and the runner owns it.

    The class is the engine, and the only seam to it. Its class methods answer questions about a model that
    is not loaded, and those that read files are called off the event loop.
    """

    program: ClassVar[str]  # Messages name it so.
    apis: Collection[Api] = (openai.API,)  # The relay passes these on.
    possible_apis: ClassVar[Collection[Api]] = ()  # `start` adds these to `apis`, if the server has them.
    dialect: Dialect  # `start` replaces it, if it recognises the server.
    tokenizer_type: type[Tokenizer] = Tokenizer
    tool_hosting: ClassVar[ToolHosting] = ToolHosting()
    callers_mistakes: ClassVar[re.Pattern[bytes]]  # It matches the body of a 500 that the request caused.
    streams_usage_unasked: ClassVar[bool] = False  # It needs no `stream_options.include_usage`.
    reports_running_usage: ClassVar[bool] = False  # It has `stream_options.continuous_usage_stats`.
    needs_model_name: ClassVar[bool] = False  # Every request's body must name the model.
    can_cancel_tools: ClassVar[bool] = False
    is_external: ClassVar[bool] = False  # Someone else runs it, so a start is only a probe.
    can_spill: ClassVar[bool] = False  # It can spill to RAM, and so can also be split unevenly.
    fills_its_reservation: ClassVar[bool] = False  # What it used then says nothing of what it needs.

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.processes: list[BackendProcess] = []
        self.endpoints: list[Endpoint] = []
        self.needs_restart = False
        self.prompt_cache = PromptCache()  # `start` replaces it, if it can keep owners' prompts apart.
        self.slot_layout: SlotLayout | None = None  # `start` sets it, if the engine tells its slots.
        self.reported_card: ModelCard | None = None  # `start` sets it, if the server describes its model.
        self.reported_context = 0  # `start` sets it, if the server tells how many tokens a request may take.

    @property
    def reported_slots(self) -> int | None:
        return self.slot_layout.slots if self.slot_layout else None

    def adopt_slots(self, layout: SlotLayout | None) -> None:
        """Takes in what a llama-server has told of itself."""
        if layout is not None:
            self.slot_layout, self.reported_context = layout, layout.slot_context
            self.dialect = replace(LLAMA_SERVER, prefill={} if layout.continues_replies else None)
            self.tokenizer_type = LlamaTokenizer

    @cached_property
    def tokenizer(self) -> Tokenizer:
        name, limit = self.model_name(self.launch.spec), self.launch.config.limits.inference_bytes
        return self.tokenizer_type(self.endpoints[0], name, limit)

    @classmethod
    def native_apis(cls, spec: EngineSpec) -> Collection[Api]:
        """Returns the APIs that this model's server is known to serve whole, which are not translated."""
        return ()

    @classmethod
    def config_flags(cls, spec: ModelSpec) -> tuple[Flag, ...]:
        """Returns the flags in the engine's own config file, if `args` names one. Raises ConfigError."""
        return ()

    @classmethod
    def answer_flags(cls, spec: EngineSpec, config: Config) -> list[Flag]:
        """Returns the flags that can change the model's answers, however they reach the engine."""
        return answers.of_known_engine(spec.flags)

    @classmethod
    def problems(cls, spec: ModelSpec, config: Config) -> Iterator[Problem]:
        """Yields each setting that this engine cannot run with."""
        yield from ()

    @classmethod
    def unused_settings(cls, spec: ModelSpec, config: Config) -> Iterator[Problem]:
        """Yields each setting that does nothing on this engine."""
        yield from ()

    @classmethod
    def saves_conversations(cls, spec: EngineSpec) -> bool:
        """Returns whether a conversation's cache can outlast the backend."""
        return False

    @classmethod
    def missing_program(cls, spec: ModelSpec, config: Config) -> Problem | None:
        """Returns the problem, if the engine is not installed on this host."""
        return None

    @classmethod
    def missing_command(cls, model: EngineModel, config: Config) -> Problem | None:
        """Returns the problem, if a program that the model's own file names is missing."""
        return None

    @classmethod
    def device_lister(cls, config: Config) -> DeviceLister | None:
        """Returns a command that prints this host's GPUs, if the engine has one and is installed."""
        return None

    @classmethod
    @abstractmethod
    def locate(cls, spec: ModelSpec) -> str:
        """Returns where `weights.model` is now: an absolute path, a URL or a hub name. Raises ValueError."""

    @classmethod
    def weight_files(cls, path: Path) -> list[Path]:
        """Returns the files to fingerprint for one location of the weights. Raises ValueError for none."""
        return shards(path)

    @classmethod
    @abstractmethod
    def prepare(cls, spec: ModelSpec, fill: FillVariables) -> ModelSpec:
        """Returns the spec as it is run, with `options` in the engine's own type. Raises EntryError."""

    @classmethod
    @abstractmethod
    def weights_digest(cls, spec: ModelSpec, fingerprints: Mapping[str, list[str]]) -> str:
        """Returns what identifies the weights. Stores hold it, so its method can never change."""

    @classmethod
    @abstractmethod
    def card(cls, spec: EngineSpec, config: Config) -> ModelCard:
        """Returns what is known of the model before it is loaded."""

    @classmethod
    def estimate(cls, model: EngineModel, config: Config, *, on_gpu: bool) -> Estimate:
        return Estimate()

    @classmethod
    def uses_gpu(cls, spec: EngineSpec) -> bool:
        return not spec.placement.cpu_only

    @classmethod
    def slots(cls, spec: EngineSpec, config: Config) -> int | None:
        """Returns how many requests it runs at once, or None if its settings do not say."""
        return spec.slots or None

    @classmethod
    def takes_slot(cls, spec: EngineSpec, route: ApiRoute) -> bool:
        return route.task is not None

    @classmethod
    def model_name(cls, spec: EngineSpec) -> str:
        """Returns the name that the engine knows the model by."""
        return spec.name

    @classmethod
    def own_fields(cls, route: ApiRoute, body: bytes) -> dict[str, Any]:
        """Returns the fields that it needs set in a request. Raises BadRequest for an unusable one."""
        return {}

    @abstractmethod
    async def start(self) -> None:
        """Returns once the model is ready. `stop` must follow, whatever happens."""

    async def sleep(self) -> None:
        """Moves the weights to RAM, and frees the GPUs. Raises RequestError, and `stop` must then follow."""
        raise BackendFailed(f"{self.program} cannot sleep")

    async def wake(self) -> None:
        """Returns once the model is ready again. Raises as `sleep` does."""
        raise BackendFailed(f"{self.program} cannot sleep")

    def sandbox_needs(self) -> EngineNeeds:
        """Returns what its processes may reach, beyond what their commands and variables name."""
        return self.launch.needs

    def endpoint_for(self, route: ApiRoute) -> Endpoint:
        return self.endpoints[0]

    def without_admin_fields(self, body: bytes) -> bytes:
        """Removes what would let a key that is not an admin's steer the server."""
        return body

    async def send(
        self, request: BackendRequest, headers: Mapping[str, str], keep: KeepLoaded
    ) -> aiohttp.ClientResponse:
        """Sends it as `Endpoint.open` does. `keep` is for work that goes on after the caller has left."""
        return await self.endpoint_for(request.route).open("POST", request.route.path, request.body, headers)

    async def with_shorter_inputs(self, body: bytes, error: bytes) -> bytes | None:
        """Returns an embedding request that fits, if `error` says that this one was too long."""
        return None

    async def context_to_cut_at(self) -> int:
        """Returns the context of an engine that cuts prompts, or 0 if that is unknown."""
        return 0

    def own_fault(self, status: int, body: bytes) -> RequestError | None:
        """Returns our own error for a status that is about the model's file, and not about the request."""
        return None

    async def list_tools(self) -> tuple[list[Any], dict[str, str]]:
        """Returns the MCP tools that it hosts itself, and the error of each server that has one."""
        return [], {}

    async def call_tool(self, name: str, arguments: msgspec.Raw) -> ToolResult:
        raise UnknownTool(name)

    async def wait(self) -> str:
        """Returns when any of its processes ends, saying how."""
        how: str = await race(*(process.wait() for process in self.processes))
        return how

    async def stop(self) -> None:
        try:
            await self.prompt_cache.close()
            await asyncio.gather(*(process.stop() for process in self.processes))
        finally:
            await asyncio.gather(*(endpoint.close() for endpoint in self.endpoints))

    def output(self) -> list[str]:
        return [line for process in self.processes for line in process.output.lines]

    def keep_output_private(self) -> None:
        """Hides its output from status, as it is about to be sent a request that the output may quote."""
        for process in self.processes:
            process.output.is_private = True

    def pids(self) -> list[int]:
        """Returns the IDs of all its processes. It blocks."""
        return [pid for process in self.processes if process.child for pid in process.child.pids()]

    def ran_out_of_memory(self) -> bool:
        """Returns whether the output of a failed start says that memory ran out."""
        return any(map(_OUT_OF_MEMORY.search, self.output()))

    async def _new_process(
        self,
        *,
        takes_socket: bool = False,
        on_line: Callable[[str], None] = lambda line: None,
        parent_folder: Path | None = None,
        key: str = "",
    ) -> BackendProcess:
        """Returns a process that has its private folder, and is not started yet. `key` is random if empty."""
        folder = await asyncio.to_thread(ChildFolder, parent_folder)
        process = BackendProcess(
            self.program, self.launch, folder, takes_socket=takes_socket, on_line=on_line, key=key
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
    ) -> None:
        """Starts it, gives it an endpoint, and returns once `health_path` answers 200."""
        url, redactor = f"http://127.0.0.1:{process.port}", process.output.redactor
        endpoint = Endpoint(self.program, url, health_path, process.key, redactor, process.socket)
        self.endpoints.append(endpoint)
        await process.start(command, {**self.launch.environment, **env}, self.sandbox_needs())
        while not await process.exits_within(HEALTH_POLL_SECONDS):
            with suppress(RequestError):
                return await endpoint.check_health()
        raise BackendFailed(f"could not start: {await process.wait()}")
