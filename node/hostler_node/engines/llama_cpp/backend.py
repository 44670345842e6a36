"""llama.cpp's llama-server, and the mapping of its `/tools` to MCP."""

import asyncio
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec

from hostler_common import exact_json
from hostler_common.apis import openai
from hostler_common.apis.base import ApiRoute, Task
from hostler_common.config.settings import Config
from hostler_common.errors import BackendFailed, ConfigError, Problem, RequestError, UnknownTool
from hostler_common.spec.model_spec import EngineSpec, ModelSpec, Weights, is_url
from hostler_common.tasks import in_daemon_thread
from hostler_node.devices.listed import DeviceLister
from hostler_node.engines.base import SLOT_ALLOWANCE
from hostler_node.engines.dialect import ANY_OBJECT, LLAMA_SAMPLING, Dialect
from hostler_node.engines.endpoint import PROBE_SECONDS, Endpoint
from hostler_node.engines.estimate import Estimate
from hostler_node.engines.gguf.backend import EMBEDS, RERANKS, GgufBackend, device_changes
from hostler_node.engines.gguf.card import read_card
from hostler_node.engines.gguf.options import with_options
from hostler_node.engines.llama_cpp.estimate import estimate_ggufs
from hostler_node.engines.llama_cpp.flags import server_flags
from hostler_node.engines.llama_cpp.truncation import cut_to_fit
from hostler_node.engines.tool_hosting import USE_NODE, ToolHosting
from hostler_node.models.arguments import flag_number
from hostler_node.models.card import ModelCard
from hostler_node.models.gguf import Header, Purpose, header_of
from hostler_node.models.model import EngineModel
from hostler_node.sandbox.sandbox import EngineNeeds
from hostler_node.system.processes import output_of
from hostler_node.wire.results import ToolResult, text_result

HELP_SECONDS = 60  # without its help, a build would be given the wrong flags


_USE_NODE = f"{USE_NODE} in the model's .kcpps"


class _ToolReply(msgspec.Struct):
    plain_text_response: str | None = None
    error: Any = None


class _Properties(msgspec.Struct):
    total_slots: Annotated[int, msgspec.Meta(ge=1)]


class _Reserved(msgspec.Struct):
    """Arguments that llama-server silently removes."""

    cwd: Any = msgspec.UNSET
    runtime: Any = msgspec.UNSET
    resp_type: Any = msgspec.UNSET


class _Hosting(ToolHosting):
    takes_urls = False

    def defaults(self, config: Config) -> dict[str, Any]:
        # llama-server would give up at 30 s. With one second more, our timeout fires first.
        return {"timeout_ms": round(config.limits.tool_timeout * 1000) + 1000}


class LlamaServer(GgufBackend):
    program = "llama-server"
    section = "llama"
    tool_hosting = _Hosting()
    can_cancel_tools = True
    streams_usage_unasked = True  # It sends `timings`, which asking would move to an event that is hidden.
    callers_mistakes = re.compile(
        rb"input is not supported|too large to process|\[json\.exception\.|Jinja Exception"
        rb"|Failed to (load image|parse (messages|tools|tool call arguments))"
        rb"|logits computation|elements must be a string"
    )

    dialect = Dialect(
        LLAMA_SAMPLING,
        raw_format="json_schema",
        json_mode={"type": "json_object", "schema": ANY_OBJECT},  # or older builds allow any value
    )

    _help_texts: ClassVar[dict[tuple[Path, int], str]] = {}

    async def start(self) -> None:
        launch, spec = self.launch, with_options(self.launch.spec, **device_changes(self.launch))
        program = await asyncio.to_thread(self.find_program, launch.config)
        help_text = await in_daemon_thread(lambda: self._help_text(program, launch.config))
        embedder = await asyncio.to_thread(header_of, spec.weights.embedder)
        commands = server_flags(spec, help_text, embedder)
        if launch.is_reserved_in_bytes and "--fit" in help_text:
            # It would keep 1 GB free by moving layers to the CPU in silence, and we would learn a false peak.
            commands = [[*flags, "--fit", "off"] for flags in commands]
        if spec.servers:
            if "--ctx-size" in help_text and "--mcp-servers-config" not in help_text:
                raise self._too_old(program)
            commands[0] += ["--mcp-servers-config", str(launch.servers_file)]
        for flags in commands:
            await self._start_server(program, spec, flags, takes_socket=".sock" in help_text)
        if "/props" in help_text:
            await self._ask_for_slots()

    async def _ask_for_slots(self) -> None:
        """Asks for the number of slots, so that requests wait in our queue, where keys take turns."""
        with suppress(RequestError, TimeoutError, ValueError):
            async with asyncio.timeout(PROBE_SECONDS):
                _, body = await self.endpoints[0].fetch("GET", "/props", None, 1024 * 1024)
            slots = msgspec.json.decode(body, type=_Properties).total_slots
            self.reported_max_running = slots + SLOT_ALLOWANCE

    async def _start_server(
        self, program: Path, spec: EngineSpec, flags: list[str], *, takes_socket: bool
    ) -> None:
        options = self.launch.config.llama
        own_args = () if self.processes else spec.args
        process = await self._new_process(takes_socket=takes_socket)
        address = [str(process.socket)] if process.socket else ["127.0.0.1", "--port", str(process.port)]
        listener = ["--host", *address, "--alias", spec.name]
        env = {"LLAMA_API_KEY": process.key}
        if options.data_dir:
            env["LLAMA_CACHE"] = str(options.data_dir)
        command = [str(program), *listener, *flags, *self._last_arguments([*own_args, *options.extra_args])]
        try:
            await self._start_process(process, command, env, "/health")
        except BackendFailed as error:
            if any("invalid argument: --mcp-servers-config" in line for line in process.output.lines):
                raise self._too_old(program) from error
            raise

    @classmethod
    def _help_text(cls, program: Path, config: Config) -> str:
        """Returns the program's `--help`, which is cached until the program changes. It blocks."""
        key = (program, program.stat().st_mtime_ns)
        if not cls._help_texts.get(key):
            cls._help_texts[key] = output_of([str(program), "--help"], config, seconds=HELP_SECONDS)
        return cls._help_texts[key]

    @classmethod
    def problems(cls, spec: ModelSpec) -> Iterator[Problem]:
        for name, locations in spec.weights.locations().items():
            if name in ("draft", "adapters", "chat_template") and any(map(is_url, locations)):
                yield spec.origin.problem(
                    name, "llama-server cannot fetch this from a URL; download it and give its path"
                )

    @classmethod
    def device_lister(cls, config: Config) -> DeviceLister | None:
        with suppress(ConfigError):
            return DeviceLister(cls.program, [str(cls.find_program(config)), "--list-devices"])
        return None

    @classmethod
    def estimate(cls, model: EngineModel, config: Config, *, on_gpu: bool) -> Estimate:
        spec, help_text = model.backend, ""
        with suppress(ConfigError, OSError):
            help_text = cls._help_text(cls.find_program(config), config)
        commands = server_flags(spec, help_text, header_of(spec.weights.embedder))
        commands[0] += spec.args
        commands = [[*flags, *config.llama.extra_args] for flags in commands]
        # No flag shows how a build sizes its logits. Builds with this one were seen to need less.
        return estimate_ggufs(
            commands, config.models.config_dir, on_gpu=on_gpu, has_all_logits="--load-mode" not in help_text
        )

    @classmethod
    def card(cls, spec: EngineSpec, config: Config) -> ModelCard:
        header = header_of(spec.weights.model or spec.weights.embedder)
        arguments = [*cls.arguments(spec, config), *spec.env]
        card = read_card(header, spec, arguments, config.models.config_dir)
        return replace(
            card,
            context=card.context or card.trained_context,
            serves=_serves(spec.weights, header, arguments),
        )

    async def with_shorter_inputs(self, body: bytes, error: bytes) -> bytes | None:
        limit = self.launch.config.limits.inference_bytes
        return await cut_to_fit(self.endpoint_for(openai.EMBEDDINGS), body, error, limit)

    def _too_old(self, program: Path) -> BackendFailed:
        return BackendFailed(f"{program} is too old for --mcp-servers-config; upgrade it, or {_USE_NODE}")

    @classmethod
    def slots(cls, spec: EngineSpec, config: Config) -> int | None:
        """Builds differ in their default."""
        given = flag_number(cls.arguments(spec, config), "--parallel", "-np")
        slots = spec.slots if given is None else given
        return slots if slots > 0 and spec.weights.model else None

    @classmethod
    def takes_slot(cls, spec: EngineSpec, route: ApiRoute) -> bool:
        """Counts only the first process's slots. Beside a text model, embeddings have a second one."""
        has_own_process = route.task is Task.EMBEDDING and bool(spec.weights.model)
        return super().takes_slot(spec, route) and not has_own_process

    def sandbox_needs(self) -> EngineNeeds:
        downloads = any(map(is_url, self.launch.spec.mentions()))
        writes = [*filter(None, [self.launch.config.llama.data_dir])]
        return replace(
            self.launch.needs, writes=writes, caches=("llama.cpp", "huggingface") if downloads else ()
        )

    def endpoint_for(self, route: ApiRoute) -> Endpoint:
        return self.endpoints[-1 if route.task is Task.EMBEDDING else 0]

    async def list_tools(self) -> tuple[list[Any], dict[str, str]]:
        status, body = await self._fetch_tools_json("GET", "/tools", None)
        try:
            # Entries of another type are llama-server's own shell and file tools.
            entries = [entry for entry in exact_json.decode(body) if entry.get("type", "mcp") == "mcp"]
            tools = [_as_mcp(entry["tool"], entry["definition"]["function"]) for entry in entries]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self._unexpected(status, body) from error
        dropped = (
            f"llama-server lists none of its tools, so it failed or took over 10 s to start; or {_USE_NODE}"
        )
        servers = self.launch.spec.servers
        return tools, {
            name: dropped
            for name in servers
            if not any(str(tool["name"]).startswith(f"{name}_") for tool in tools)
        }

    async def call_tool(self, name: str, arguments: msgspec.Raw) -> ToolResult:
        headers = {}
        reserved = msgspec.json.decode(arguments, type=_Reserved)
        for key in reserved.__struct_fields__:
            value = getattr(reserved, key)
            if (
                key == "cwd"
                and isinstance(value, str)
                and re.fullmatch(r"[!-$&-~]([ -$&-~]*[!-$&-~])?", value)
            ):
                headers["x-tool-cwd"] = value  # llama-server puts this one back
            elif value is not msgspec.UNSET:
                return text_result(f"llama-server would drop the argument {key}; {_USE_NODE}", is_error=True)
        endpoint = self.endpoints[0]
        request = msgspec.json.encode({"tool": name, "params": arguments})
        status, body = await self._fetch_tools_json("POST", "/tools", request, headers)
        if status == 404:
            raise UnknownTool(name)
        reply: _ToolReply = self._decode(status, body, _ToolReply)
        if reply.error is not None or status != 200:
            cause = reply.error if isinstance(reply.error, str) else body.decode(errors="replace")
            return text_result(endpoint.redactor.text(cause), is_error=True)
        text = reply.plain_text_response
        return text_result(body.decode(errors="replace") if text is None else text)


def _as_mcp(name: Any, function: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": name,
        "description": function.get("description", ""),
        "inputSchema": function.get("parameters"),
    }


def _serves(weights: Weights, header: Header | None, arguments: Sequence[str]) -> dict[Task, bool]:
    """`header` is that of its first process's weights, and `arguments` has its variables' names too."""
    purpose = header.purpose if header else None
    reranks = not RERANKS.isdisjoint(arguments) or (purpose is Purpose.RERANK and not weights.model)
    embeds = not EMBEDS.isdisjoint(arguments)
    embeds |= bool(weights.embedder) and (bool(weights.model) or purpose is not Purpose.RERANK)
    serves = {Task.EMBEDDING: embeds}
    if weights.model or purpose is not Purpose.COMPLETION:  # A chat model that embeds can chat too.
        serves[Task.COMPLETION] = bool(weights.model) and not (header and header.cannot_generate)
    if reranks or header:
        serves[Task.RERANK] = reranks
    return serves
