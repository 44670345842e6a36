"""llama.cpp's llama-server, and the mapping of its `/tools` to MCP."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from hostler_common import exact_json
from hostler_common.apis import infill, openai
from hostler_common.apis.base import ApiRoute, Task
from hostler_common.config.settings import Config
from hostler_common.errors import BackendFailed, ConfigError, Problem, UnknownTool
from hostler_common.spec.engine_flags import LLAMA_CPP
from hostler_common.spec.flags import Flag, Flags, Meaning
from hostler_common.spec.gguf import Header, Purpose, header_of
from hostler_common.spec.model_spec import EngineSpec, ModelSpec, Weights, is_url
from hostler_common.tasks import in_daemon_thread
from hostler_common.text import well_formed
from hostler_mcp.definition import ServerConfig
from hostler_node.devices.listed import DeviceLister
from hostler_node.engines import answers
from hostler_node.engines.base import FillVariables
from hostler_node.engines.dialect import LLAMA_SERVER
from hostler_node.engines.endpoint import Endpoint
from hostler_node.engines.estimate import Estimate
from hostler_node.engines.gguf.backend import GgufBackend, device_changes, is_told_to_rerank
from hostler_node.engines.gguf.options import with_options
from hostler_node.engines.llama_cpp import result_relay
from hostler_node.engines.llama_cpp.caching import Caching, help_of, overridden_flags
from hostler_node.engines.llama_cpp.estimate import estimate_ggufs
from hostler_node.engines.llama_cpp.flags import chat_flags, draft_type_flags, server_flags
from hostler_node.engines.llama_cpp.truncation import cut_to_fit
from hostler_node.engines.prompt_caches import SingleOwnerCache
from hostler_node.engines.slots import ask_for_slots
from hostler_node.engines.tokenizers import LlamaTokenizer
from hostler_node.engines.tool_hosting import USE_NODE, ToolHosting
from hostler_node.models.card import ModelCard
from hostler_node.models.model import EngineModel
from hostler_node.sandbox.sandbox import EngineNeeds
from hostler_node.wire.results import ToolResult, relayed_result, text_result

_USE_NODE = f"{USE_NODE} in the model's .kcpps"


class _ToolReply(msgspec.Struct):
    plain_text_response: str | None = None
    error: Any = None


class _PackedReply(msgspec.Struct):
    result: msgspec.Raw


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

    def command(self, server: ServerConfig) -> list[str]:
        return result_relay.relayed_command(super().command(server))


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
    apis = (*GgufBackend.apis, infill.API)
    dialect = LLAMA_SERVER
    tokenizer_type = LlamaTokenizer

    _caching: Caching | None = None

    async def start(self) -> None:
        launch, spec = self.launch, with_options(self.launch.spec, **device_changes(self.launch))
        program = await asyncio.to_thread(self.find_program, launch.config)
        help_text = await in_daemon_thread(lambda: help_of(program, launch.config))
        embedder = await asyncio.to_thread(header_of, spec.weights.embedder)
        commands = server_flags(spec, help_text, embedder)
        if spec.weights.model and spec.weights.draft:
            draft = await asyncio.to_thread(header_of, spec.weights.draft)
            commands[0] += draft_type_flags(draft, self.all_flags(spec, launch.config), help_text)
        if launch.is_reserved_in_bytes and "--fit" in help_text:
            # It would keep 1 GB free by moving layers to the CPU in silence, and we would learn a false peak.
            commands = [[*flags, "--fit", "off"] for flags in commands]
        if spec.servers:
            if "--ctx-size" in help_text and "--mcp-servers-config" not in help_text:
                raise self._too_old(program)
            commands[0] += ["--mcp-servers-config", str(launch.servers_file)]
        given = Flags([*LLAMA_CPP.parse(commands[0]), *self.all_flags(spec, launch.config)])
        if spec.weights.model and "/props" in help_text:
            self._caching = await asyncio.to_thread(Caching, launch, program, help_text, given)
        for flags in commands:
            await self._start_server(program, flags, takes_socket=".sock" in help_text)
        if "/props" in help_text:
            self.adopt_slots(await ask_for_slots(self.endpoints[0], given))
        if self._caching and self.slot_layout:
            self.prompt_cache = await self._caching.open(self.endpoints[0], self.slot_layout)
        elif spec.weights.model:
            self.prompt_cache = SingleOwnerCache(spec.name)

    async def _start_server(self, program: Path, flags: list[str], *, takes_socket: bool) -> None:
        options = self.launch.config.llama
        arguments = (*(() if self.processes else self.launch.spec.args), *options.extra_args)
        with_arguments = replace(self.launch, spec=replace(self.launch.spec, args=arguments))
        arguments = device_changes(with_arguments).get("args", arguments)
        if self._caching and not self.processes:
            arguments = (*arguments, *self._caching.flags)
        process = await self._new_process(takes_socket=takes_socket)
        address = [str(process.socket)] if process.socket else ["127.0.0.1", "--port", str(process.port)]
        listener = ["--host", *address, "--alias", self.launch.spec.name]
        env = {"LLAMA_API_KEY": process.key}
        if options.data_dir:
            env["LLAMA_CACHE"] = str(options.data_dir)
        command = [str(program), *listener, *flags, *self._last_arguments(arguments)]
        try:
            await self._start_process(process, command, env, "/health")
        except BackendFailed as error:
            if any("invalid argument: --mcp-servers-config" in line for line in process.output.lines):
                raise self._too_old(program) from error
            raise

    @classmethod
    def unused_settings(cls, spec: ModelSpec, config: Config) -> Iterator[Problem]:
        yield from overridden_flags(spec, cls.all_flags(spec, config))

    @classmethod
    def saves_conversations(cls, spec: EngineSpec) -> bool:
        return bool(spec.weights.model)

    @classmethod
    def problems(cls, spec: ModelSpec, config: Config) -> Iterator[Problem]:
        yield from super().problems(spec, config)
        for name, locations in spec.weights.locations().items():
            if name in ("draft", "adapters", "chat_template") and any(map(is_url, locations)):
                yield spec.origin.problem(
                    name, "llama-server cannot fetch this from a URL; download it and give its path"
                )

    @classmethod
    def prepare(cls, spec: ModelSpec, fill: FillVariables) -> ModelSpec:
        """Gives back two flags that do less than their keys, so that a pasted line runs as it did."""
        spec, before = super().prepare(spec, fill), spec.origin.before_flags
        if before.get("slots") == 0 and spec.slots > 1:  # The key also makes the slots share the context.
            spec = replace(spec, args=("--parallel", str(spec.slots), *spec.args))
        if "context" in before and not spec.weights.model:  # The key also sizes an embedder's batch.
            spec = replace(
                spec, context=before["context"], args=("--ctx-size", str(spec.context), *spec.args)
            )
        return spec

    @classmethod
    def device_lister(cls, config: Config) -> DeviceLister | None:
        with suppress(ConfigError):
            return DeviceLister(cls.program, [str(cls.find_program(config)), "--list-devices"])
        return None

    @classmethod
    def estimate(cls, model: EngineModel, config: Config, *, on_gpu: bool) -> Estimate:
        spec, help_text = model.backend, ""
        with suppress(ConfigError, OSError):
            help_text = help_of(cls.find_program(config), config)
        generated = server_flags(spec, help_text, header_of(spec.weights.embedder))
        generated[0] += spec.args
        variables = LLAMA_CPP.from_variables(spec.env)
        commands = [
            Flags([*variables, *LLAMA_CPP.parse([*words, *config.llama.extra_args])]) for words in generated
        ]
        # No flag shows how a build sizes its logits. Builds with this one were seen to need less.
        return estimate_ggufs(
            commands, config.models.config_dir, on_gpu=on_gpu, has_all_logits="--load-mode" not in help_text
        )

    @classmethod
    def answer_flags(cls, spec: EngineSpec, config: Config) -> list[Flag]:
        # The files and the context that the keys give are in the identity.
        chat = LLAMA_CPP.parse(chat_flags(spec, "") if spec.weights.model else [])
        from_keys = [flag for flag in chat if flag.meaning is Meaning.OTHER and "lora" not in flag.name]
        if spec.options.embeddingsmaxctx > 0 and spec.weights.embedder:
            from_keys.append(Flag("--embeddingsmaxctx", (str(spec.options.embeddingsmaxctx),)))
        return answers.of_known_engine([*from_keys, *cls.all_flags(spec, config)])

    @classmethod
    def card(cls, spec: EngineSpec, config: Config) -> ModelCard:
        header = header_of(spec.weights.model or spec.weights.embedder)
        card, flags = cls._card(header, spec, config), cls.all_flags(spec, config)
        context, slots = card.context or card.trained_context, flags.number("--parallel") or 0
        if slots > 1 and not flags.has("--kv-unified"):  # Each slot then has only its part.
            context //= slots
        return replace(card, context=context, serves=_serves(spec.weights, header, flags))

    async def with_shorter_inputs(self, body: bytes, error: bytes) -> bytes | None:
        limit = self.launch.config.limits.inference_bytes
        return await cut_to_fit(self.endpoint_for(openai.EMBEDDINGS), body, error, limit)

    def _too_old(self, program: Path) -> BackendFailed:
        return BackendFailed(f"{program} is too old for --mcp-servers-config; upgrade it, or {_USE_NODE}")

    @classmethod
    def slots(cls, spec: EngineSpec, config: Config) -> int | None:
        """Builds differ in their default."""
        given = cls.node_flags(spec, config).number("--parallel")
        slots = spec.slots if given is None else given
        return slots if slots > 0 and spec.weights.model else None

    @classmethod
    def takes_slot(cls, spec: EngineSpec, route: ApiRoute) -> bool:
        """Counts only the first process's slots. Beside a text model, embeddings have a second one."""
        has_own_process = route.task is Task.EMBEDDING and bool(spec.weights.model)
        return super().takes_slot(spec, route) and not has_own_process

    def sandbox_needs(self) -> EngineNeeds:
        downloads = any(map(is_url, self.launch.spec.mentions()))
        writes = [
            *filter(None, [self.launch.config.llama.data_dir]),
            *(self._caching.writes if self._caching else ()),
        ]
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
        if text and text.startswith(result_relay.MARK):
            return self._unpacked(text.removeprefix(result_relay.MARK))
        if text == "":
            lost = "llama-server gave no text, and drops images, sounds, resources and structured results"
            return text_result(f"{name} has run, but {lost}; {_USE_NODE}", is_error=True)
        return text_result(body.decode(errors="replace") if text is None else text)

    def _unpacked(self, text: str) -> ToolResult:
        reply: _PackedReply = self._decode(200, well_formed(text.encode()), _PackedReply)
        return relayed_result(bytes(reply.result), self.endpoints[0].redactor)


def _as_mcp(name: Any, function: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": name,
        "description": function.get("description", ""),
        "inputSchema": function.get("parameters"),
    }


def _serves(weights: Weights, header: Header | None, flags: Flags) -> dict[Task, bool]:
    """`header` is that of its first process's weights."""
    purpose = header.purpose if header else None
    reranks = is_told_to_rerank(flags) or (purpose is Purpose.RERANK and not weights.model)
    embeds = flags.has("--embeddings")
    embeds |= bool(weights.embedder) and (bool(weights.model) or purpose is not Purpose.RERANK)
    serves = {Task.EMBEDDING: embeds}
    if weights.model or purpose is not Purpose.COMPLETION:  # A chat model that embeds can chat too.
        serves[Task.COMPLETION] = bool(weights.model) and not (header and header.cannot_generate)
    if reranks or header:
        serves[Task.RERANK] = reranks
    return serves
