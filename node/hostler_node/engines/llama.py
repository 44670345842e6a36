"""llama.cpp's llama-server, and the mapping of its `/tools` to MCP."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec

from hostler_common import exact_json
from hostler_common.api_paths import EMBEDDING_PATHS, EMBEDDINGS, KOBOLD_PATHS
from hostler_common.config.settings import Config
from hostler_common.errors import BackendFailed, ConfigError, Refusal
from hostler_common.tasks import in_daemon_thread
from hostler_node.engines.base import SLOT_ALLOWANCE
from hostler_node.engines.built_in import BuiltIn
from hostler_node.engines.dialect import ANY_OBJECT, LLAMA_SAMPLING, Dialect
from hostler_node.engines.endpoint import PROBE_SECONDS, Endpoint
from hostler_node.engines.estimate import Estimate, estimate_ggufs
from hostler_node.engines.llama_flags import server_flags
from hostler_node.engines.llama_truncation import cut_to_fit
from hostler_node.models.arguments import flag_number
from hostler_node.models.card import Card
from hostler_node.models.gguf import header_of
from hostler_node.models.kcpps import is_url
from hostler_node.models.model import EngineSpec, Model
from hostler_node.system.processes import output_of
from hostler_node.wire.results import ToolResult, text_result, unknown_tool

HELP_SECONDS = 60  # without its help, a build would be given the wrong flags
USE_NODE = 'set "router_mcp_host": "node" in the model\'s .kcpps'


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


class LlamaServer(BuiltIn):
    program = "llama-server"
    section = "llama"
    can_cancel_tools = True
    streams_usage_unasked = (
        True  # as `timings`, which asking would move to an event that the client never gets
    )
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
        launch, spec = self.launch, self.launch.spec
        program = await asyncio.to_thread(self.find_program, launch.config)
        help_text = await in_daemon_thread(lambda: self._help_text(program, launch.config))
        embedder = await asyncio.to_thread(header_of, spec.settings.embeddingsmodel)
        commands = server_flags(launch.settings, help_text, embedder)
        if launch.is_reserved_in_bytes and "--fit" in help_text:
            # It would keep 1 GB free by moving layers to the CPU in silence, and we would learn a false peak.
            commands = [[*flags, "--fit", "off"] for flags in commands]
        if spec.servers:
            if "--ctx-size" in help_text and "--mcp-servers-config" not in help_text:
                raise self._too_old(program)
            commands[0] += ["--mcp-servers-config", str(launch.servers_file)]
        for flags in commands:
            await self._start_server(program, flags, takes_socket=".sock" in help_text)
        if "/props" in help_text:
            await self._ask_for_slots()

    async def _ask_for_slots(self) -> None:
        """Without a number, every request would wait inside the backend, where keys cannot take turns."""
        with suppress(Refusal, TimeoutError, ValueError):
            async with asyncio.timeout(PROBE_SECONDS):
                _, body = await self.endpoints[0].fetch("GET", "/props", None, 1024 * 1024)
            slots = msgspec.json.decode(body, type=_Properties).total_slots
            self.reported_max_running = slots + SLOT_ALLOWANCE

    async def _start_server(self, program: Path, flags: list[str], *, takes_socket: bool) -> None:
        spec, options = self.launch.spec, self.launch.config.llama
        own_args = [] if self.processes else self.launch.settings.router_extra_args
        process = await self._new_process(takes_socket=takes_socket)
        address = [str(process.socket)] if process.socket else ["127.0.0.1", "--port", str(process.port)]
        listener = ["--host", *address, "--alias", spec.name]
        env = {"LLAMA_API_KEY": process.key}
        if options.data_dir:
            env["LLAMA_CACHE"] = str(options.data_dir)
        command = [str(program), *listener, *flags, *self._last_arguments([*own_args, *options.extra_args])]
        try:
            await self._start_process(process, command, env, "/health", [*filter(None, [options.data_dir])])
        except BackendFailed as error:
            if "invalid argument: --mcp-servers-config" in str(error):
                raise self._too_old(program) from error
            raise

    @classmethod
    def _help_text(cls, program: Path, config: Config) -> str:
        """Blocking."""
        key = (program, program.stat().st_mtime_ns)
        if not cls._help_texts.get(key):
            cls._help_texts[key] = output_of([str(program), "--help"], config, seconds=HELP_SECONDS)
        return cls._help_texts[key]

    @classmethod
    def estimate(cls, model: Model, config: Config, *, on_gpu: bool) -> Estimate:
        settings, help_text = model.engine.settings, ""
        with suppress(ConfigError, OSError):
            help_text = cls._help_text(cls.find_program(config), config)
        commands = server_flags(settings, help_text, header_of(settings.embeddingsmodel))
        commands[0] += settings.router_extra_args
        commands = [[*flags, *config.llama.extra_args] for flags in commands]
        # No flag shows how a build sizes its logits. Builds with this one were seen to need less.
        return estimate_ggufs(
            commands, config.models.config_dir, on_gpu=on_gpu, has_all_logits="--load-mode" not in help_text
        )

    @classmethod
    def card(cls, model: Model) -> Card:
        return replace(model.card, context=model.card.context or model.card.trained_context)

    async def with_shorter_inputs(self, body: bytes, error: bytes) -> bytes | None:
        limit = self.launch.config.limits.inference_bytes
        return await cut_to_fit(self.endpoint_for(EMBEDDINGS), body, error, limit)

    def _too_old(self, program: Path) -> BackendFailed:
        return BackendFailed(f"{program} is too old for --mcp-servers-config; upgrade it, or {USE_NODE}")

    @classmethod
    def lacks(cls, spec: EngineSpec, path: str) -> str | None:
        if path in KOBOLD_PATHS:
            return "llama-server has no KoboldCpp routes; use /v1/completions or /v1/chat/completions"
        return None

    @classmethod
    def slots(cls, spec: EngineSpec, config: Config) -> int | None:
        """Builds differ in their default."""
        given = flag_number([*spec.settings.router_extra_args, *config.llama.extra_args], "--parallel", "-np")
        slots = spec.settings.parallelrequests if given is None else given
        return slots if slots > 0 and spec.settings.model_param else None

    @classmethod
    def takes_slot(cls, spec: EngineSpec, path: str) -> bool:
        """The slots are the first process's. Beside a text model, embeddings have a second one."""
        has_own_process = path in EMBEDDING_PATHS and bool(spec.settings.model_param)
        return super().takes_slot(spec, path) and not has_own_process

    def caches(self) -> Sequence[str]:
        return ("llama.cpp", "huggingface") if any(map(is_url, self.launch.spec.mentions())) else ()

    def endpoint_for(self, path: str) -> Endpoint:
        return self.endpoints[-1 if path in EMBEDDING_PATHS else 0]

    async def list_tools(self) -> tuple[list[Any], dict[str, str]]:
        status, body = await self._fetch_tools_json("GET", "/tools", None)
        try:
            # Entries of another type are llama-server's own shell and file tools.
            entries = [entry for entry in exact_json.decode(body) if entry.get("type", "mcp") == "mcp"]
            tools = [_as_mcp(entry["tool"], entry["definition"]["function"]) for entry in entries]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self._unexpected(status, body) from error
        dropped = (
            f"llama-server lists none of its tools, so it failed or took over 10 s to start; or {USE_NODE}"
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
                return text_result(f"llama-server would drop the argument {key}; {USE_NODE}", is_error=True)
        endpoint = self.endpoints[0]
        request = msgspec.json.encode({"tool": name, "params": arguments})
        status, body = await self._fetch_tools_json("POST", "/tools", request, headers)
        if status == 404:
            raise unknown_tool(name)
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
