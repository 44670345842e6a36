"""KoboldCpp: its private launch file, and its `/mcp`."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import psutil

from hostler_common import exact_json
from hostler_common.apis import koboldai
from hostler_common.apis.base import ApiRoute, Task
from hostler_common.config.paths import ON_WINDOWS
from hostler_common.config.settings import Config
from hostler_common.errors import BackendFailed, Phase, UnknownTool
from hostler_common.spec.engine_flags import LLAMA_CPP
from hostler_common.spec.flags import Flag, Flags
from hostler_common.spec.gguf import header_of
from hostler_common.spec.model_spec import EngineSpec
from hostler_common.tasks import wait_for_event
from hostler_mcp.definition import ServerConfig
from hostler_node.engines import answers
from hostler_node.engines.base import Backend, BackendRequest, KeepLoaded
from hostler_node.engines.dialect import ANY_OBJECT, COMMON_SAMPLING, Dialect, schema_format
from hostler_node.engines.estimate import Estimate
from hostler_node.engines.gguf.backend import GgufBackend, device_changes
from hostler_node.engines.koboldcpp import caching, generations
from hostler_node.engines.koboldcpp.flags import answer_keys_as_flags, with_flags
from hostler_node.engines.koboldcpp.launch_file import download_dir, fitted, write_launch_file
from hostler_node.engines.koboldcpp.tool_log import ToolLog
from hostler_node.engines.launch import Launch
from hostler_node.engines.llama_cpp.estimate import estimate_ggufs
from hostler_node.engines.llama_cpp.flags import server_flags
from hostler_node.engines.prompt_caches import PromptCache
from hostler_node.engines.tokenizers import KoboldTokenizer
from hostler_node.engines.tool_hosting import ToolHosting
from hostler_node.models.card import ModelCard
from hostler_node.models.model import EngineModel
from hostler_node.sandbox.sandbox import EngineNeeds
from hostler_node.system.child import is_running
from hostler_node.wire.results import ToolResult, relayed_error, relayed_result

DEFAULT_CONTEXT = 16384
TOOL_SECONDS = 180  # KoboldCpp's own limit, which cannot be changed


def _context(spec: EngineSpec, flags: Flags) -> int:
    given = flags.number("--contextsize") or spec.context
    return DEFAULT_CONTEXT if spec.weights.model and given <= 0 else given


def _own_children(leader: int) -> list[psutil.Process]:
    """Returns KoboldCpp's children, oldest first, with those that have ended.

    A frozen KoboldCpp runs as the child of a copy of itself.
    """
    with suppress(psutil.Error):
        parent = psutil.Process(leader)
        while len(children := parent.children()) == 1 and _is_copy(children[0], parent):
            parent = children[0]
        return sorted(children, key=lambda child: (child.create_time(), child.pid))
    return []


def _is_copy(child: psutil.Process, parent: psutil.Process) -> bool:
    return is_running(child) and child.cmdline() == parent.cmdline()


class _RpcReply(msgspec.Struct):
    jsonrpc: str = ""
    result: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    error: dict[str, Any] | None = None


class _Hosting(ToolHosting):
    def unsupported_keys(self, server: ServerConfig) -> list[str]:
        used = {"type": server.transport == "sse", "cwd": server.cwd and ON_WINDOWS}
        return [*super().unsupported_keys(server), *(key for key, is_used in used.items() if is_used)]

    def command(self, server: ServerConfig) -> list[str]:
        """Runs the server through a shell that changes to `cwd`, which KoboldCpp ignores."""
        shell = ["/bin/sh", "-c", 'cd -- "$0" && exec "$@"', server.cwd] if server.cwd else []
        return [*shell, *super().command(server)]

    def overlay(self, servers_file: Path) -> dict[str, Any]:
        return {"mcpfile": str(servers_file)}


class KoboldCpp(GgufBackend):
    program = "koboldcpp"
    section = "kobold"
    apis = (*Backend.apis, koboldai.API)
    tool_hosting = _Hosting()
    tokenizer_type = KoboldTokenizer
    callers_mistakes = re.compile(rb'"type": ?"bad_input"')
    # It has two of Ollama's routes, but they answer only after generating, and without tools or most options.
    dialect = Dialect(
        COMMON_SAMPLING
        | {"repeat_penalty": "rep_pen", "repeat_last_n": "rep_pen_range", "typical_p": "typical"},
        json_mode=schema_format(ANY_OBJECT),  # its own demands an array
        cuts_prompts=True,
        cuts_for_reply=True,
        prefill={},
        takes_own_fields=True,
        truncation={False: {"truncate": False}},
    )

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._tool_log = ToolLog(launch.spec.servers)
        self._server_errors: dict[str, str] | None = None
        self._generations: generations.Generations | None = None
        self._tool_processes: list[psutil.Process] = []
        self._ids = count(1)

    async def start(self) -> None:
        launch = fitted(self.launch)
        program = await asyncio.to_thread(self.find_program, launch.config)
        parent = launch.spec.env.get("TMPDIR")
        process = await self._new_process(
            on_line=self._tool_log.read, parent_folder=Path(parent) if parent else None
        )
        # A release is frozen by PyInstaller, which ignores PYTHONUNBUFFERED.
        process.on_terminal = bool(launch.spec.servers)
        file = process.folder / "launch.kcpps"
        await asyncio.to_thread(write_launch_file, launch, file, process.port)
        command = [str(program), "--config", str(file), "--host", "127.0.0.1", "--port", str(process.port)]
        if launch.spec.servers:
            command += ["--mcpfile", str(launch.servers_file)]
        arguments = device_changes(launch).get("args", launch.spec.args)
        command += ["--skiplauncher", "--quiet", *self._last_arguments(arguments)]
        command += [caching.NO_CACHE_FLAG] if launch.has_several_owners else []
        env = {"KCPP_PASSWORD": process.key, "PYTHONUNBUFFERED": "1"}
        # A release unpacks itself there, and deletes what other instances unpacked over four hours ago.
        env |= launch.environment | dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(process.folder))
        await self._start_process(process, command, env, "/api/extra/version")
        self._generations = generations.Generations(self.endpoints[0])
        self.prompt_cache = await asyncio.to_thread(self._choose_cache)

    def _choose_cache(self) -> PromptCache:
        """It blocks."""
        spec, config = self.launch.spec, self.launch.config
        flags = self.all_flags(spec, config)
        if spec.options.passthrough.get("nofastforward") or flags.has(caching.NO_CACHE_FLAG):
            return PromptCache()
        is_off = self.launch.has_several_owners
        if not is_off and caching.can_be_overwritten(spec, flags, self.slots(spec, config)):
            return caching.OverwrittenCache(self.endpoints[0])
        return caching.RestartedCache(spec.name, is_off=is_off)

    async def context_to_cut_at(self) -> int:
        return _context(self.launch.spec, self.all_flags(self.launch.spec, self.launch.config))

    async def stop(self) -> None:
        if self._generations is not None:
            await self._generations.close()
        await super().stop()

    @classmethod
    def card(cls, spec: EngineSpec, config: Config) -> ModelCard:
        """Offers tools whatever the template, as KoboldCpp has a prompt of its own for them."""
        weights = spec.weights
        card = cls._card(header_of(weights.model or weights.embedder), spec, config)
        serves = {Task.COMPLETION: bool(weights.model), Task.EMBEDDING: bool(weights.embedder)}
        return replace(card, context=card.context or DEFAULT_CONTEXT, takes_tools=True, serves=serves)

    @classmethod
    def answer_flags(cls, spec: EngineSpec, config: Config) -> list[Flag]:
        return answers.of_known_engine([*answer_keys_as_flags(spec.options), *cls.all_flags(spec, config)])

    def sandbox_needs(self) -> EngineNeeds:
        settings = [
            value for value in self.launch.spec.options.passthrough.values() if isinstance(value, str)
        ]
        return replace(self.launch.needs, settings=settings, writes=[download_dir(self.launch.config)])

    @classmethod
    def own_fields(cls, route: ApiRoute, body: bytes) -> dict[str, Any]:
        return generations.own_fields(route, body)

    async def send(
        self, request: BackendRequest, headers: Mapping[str, str], keep: KeepLoaded
    ) -> aiohttp.ClientResponse:
        assert self._generations is not None
        return await self._generations.send(request, headers, keep)

    @classmethod
    def estimate(cls, model: EngineModel, config: Config, *, on_gpu: bool) -> Estimate:
        """Estimates as for llama.cpp, on which KoboldCpp is built, and whose main flags it takes."""
        spec, flags = model.backend, cls.all_flags(model.backend, config)
        spec = replace(spec, context=_context(spec, flags), options=with_flags(spec.options, flags))
        commands = list(map(LLAMA_CPP.parse, server_flags(spec, "", header_of(spec.weights.embedder))))
        return estimate_ggufs(commands, config.models.config_dir, on_gpu=on_gpu, has_all_logits=True)

    @classmethod
    def slots(cls, spec: EngineSpec, config: Config) -> int:
        given = cls.node_flags(spec, config).number("--parallelrequests")
        return max(spec.slots if given is None else given, 1)

    async def list_tools(self) -> tuple[list[Any], dict[str, str]]:
        if self._server_errors is None:
            await self._await_its_servers()
            child = self.processes[0].child
            assert child is not None
            self._tool_processes = await asyncio.to_thread(
                lambda: list(filter(is_running, child.descendants()))
            )
            still_running = await asyncio.to_thread(lambda: list(map(is_running, _own_children(child.pid))))
            self._server_errors = self.endpoints[0].redactor.json(self._tool_log.failures(still_running))
        tools = await self._listed_tools()
        # The list does not say whose each tool is, so only an empty one shows a server that has none.
        skipped = "KoboldCpp lists none of its tools, so it has none or failed to start"
        without_tools = {} if tools else dict.fromkeys(self.launch.spec.servers, skipped)
        return tools, without_tools | self._server_errors

    async def _await_its_servers(self) -> None:
        """Windows has no terminal to give it, so there a list that has stopped growing must do."""
        seconds, counts = self.launch.config.limits.tool_start_timeout, [0]
        while not await wait_for_event(self._tool_log.is_complete, seconds):
            counts.append(len(await self._listed_tools()) if ON_WINDOWS else 0)
            if counts[-1] == counts[-2] > 0:
                return

    async def _listed_tools(self) -> list[Any]:
        status, body = await self._rpc("tools/list", {})
        try:
            return list(exact_json.decode(body)["result"]["tools"])
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise self._unexpected(status, body) from error

    async def call_tool(self, name: str, arguments: msgspec.Raw) -> ToolResult:
        status, body = await self._rpc("tools/call", {"name": name, "arguments": arguments})
        reply: _RpcReply = self._decode(status, body, _RpcReply)
        redactor = self.endpoints[0].redactor
        if status == 200 and reply.error is not None:
            return relayed_error(reply.error, redactor)
        if status == 200 and reply.result:
            return relayed_result(bytes(reply.result), redactor)
        if reply.error is None:
            raise self._unexpected(status, body)
        if reply.error.get("message") == "Tool not found":
            raise UnknownTool(name)
        # All else is a "Parse error". KoboldCpp never restarts a crashed server, so we restart KoboldCpp.
        has_stdio = any(server.command for server in self.launch.spec.servers.values())
        running = await asyncio.to_thread(lambda: list(map(is_running, self._tool_processes)))
        if has_stdio and not (running and all(running)):
            self.needs_restart = True
            raise BackendFailed(
                f"an MCP server crashed, so {name} failed; the model is restarting", phase=Phase.RUNNING
            )
        raise BackendFailed(
            f"the MCP server of {name} failed or took over {TOOL_SECONDS} s", phase=Phase.RUNNING
        )

    async def _rpc(self, method: str, params: dict[str, Any]) -> tuple[int, bytes]:
        # Ids in replies may be random, so they are never matched.
        request = msgspec.json.encode(
            {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        )
        return await self._fetch_tools_json("POST", "/mcp", request)
