"""KoboldCpp: its private launch file, and its `/mcp`."""

import asyncio
import json
import re
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import psutil

from hostler_common.api_paths import EMBEDDING_PATHS
from hostler_common.config import Config
from hostler_common.errors import BackendFailed, Phase
from hostler_node.engines.backend_process import BackendProcess
from hostler_node.engines.base import Backend, Launch, flag_number
from hostler_node.models.model import EngineSpec
from hostler_node.system.child import is_running
from hostler_node.system.private_files import make_private_dir, state_dir, write_private
from hostler_node.wire import exact_json
from hostler_node.wire.results import ToolResult, relayed_error, relayed_result, unknown_tool

# The only sign that every server's tools are in the list.
TOOLS_LOADED_LINE = "Completed load of MCP json file"
TOOL_SECONDS = 180  # KoboldCpp's own limit, which cannot be changed

# Settings that would open a tunnel, a browser or a port, or take the process out of our hands.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(
        ("launch", "showgui", "remotetunnel", "admin", "routermode", "autoswapmode", "singleinstance"), False
    ),
    **dict.fromkeys(("cli", "foreground", "nomodel"), False),
    **dict.fromkeys(("hordekey", "hordeworkername", "hordemodelname", "prompt", "onready", "admindir"), ""),
    **dict.fromkeys(("baseconfig", "analyze", "unpack", "exportconfig", "exporttemplate"), ""),
    **dict.fromkeys(("ssl", "adminpassword", "benchmark", "hordeconfig", "config"), None),
    "rpcmode": "disabled",
    "skiplauncher": True,
    "quiet": True,
    "host": "127.0.0.1",
}


def launch_settings(launch: Launch, port: int) -> dict[str, Any]:
    """The model's settings plus its overlay."""
    spec, options = launch.spec, launch.config.kobold
    base = dict(spec.passthrough)
    parsed = spec.settings.model_dump(exclude_unset=True)
    # Parsed values have absolute paths and real types. The cache type keeps the form that the file gave it.
    base |= {key: parsed[key] for key in parsed.keys() & base.keys() - {"quantkv"}}
    if isinstance(base.get("jinja_kwargs"), dict):
        base["jinja_kwargs"] = json.dumps(base["jinja_kwargs"])
    if spec.settings.model_param:
        base |= {"model_param": spec.settings.model_param, "model": []}
    changes = launch.device_changes
    if "usecuda" in changes:
        base.pop("usecublas", None)
    if options.multiuser:
        base["multiuser"] = options.multiuser
    base["downloaddir"] = base.get("downloaddir") or str(_download_dir(launch))
    mcpfile = str(launch.servers_file) if spec.servers else ""
    return {**base, **changes, **_NEUTRAL, "port": port, "port_param": port, "mcpfile": mcpfile}


def _extra_args(spec: EngineSpec, config: Config) -> list[str]:
    return [*spec.settings.router_extra_args, *config.kobold.extra_args]


def _download_dir(launch: Launch) -> Path:
    return launch.config.kobold.data_dir or launch.config.cluster.store_dir / "downloads"


class _RpcReply(msgspec.Struct):
    jsonrpc: str = ""
    result: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    error: dict[str, Any] | None = None


class KoboldCpp(Backend):
    program = "koboldcpp"
    section = "kobold"
    can_cancel_tools = False
    streams_usage_unasked = False
    callers_mistakes = re.compile(rb'"type": ?"bad_input"')

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._tools_loaded = asyncio.Event()
        self._tool_processes: list[psutil.Process] = []
        self._ids = count(1)
        self._file: Path | None = None

    async def start(self) -> None:
        launch = self.launch
        program = await asyncio.to_thread(self.find_program, launch.config)
        process = BackendProcess(self.program, launch.redactor, self._watch_output)
        self._file = state_dir(launch.config) / f"launch-{process.port}.kcpps"
        await asyncio.to_thread(self._write_launch_file, self._file, process.port)
        command = [
            str(program),
            "--config",
            str(self._file),
            "--host",
            "127.0.0.1",
            "--port",
            str(process.port),
        ]
        if launch.spec.servers:
            command += ["--mcpfile", str(launch.servers_file)]
        command += ["--skiplauncher", "--quiet", *_extra_args(launch.spec, launch.config)]
        env = {"KCPP_PASSWORD": process.key, "PYTHONUNBUFFERED": "1"}
        await self._start_process(process, command, env, "/api/extra/version")

    async def stop(self) -> None:
        await super().stop()
        if self._file is not None:
            await asyncio.to_thread(self._file.unlink, missing_ok=True)

    def _write_launch_file(self, file: Path, port: int) -> None:
        make_private_dir(file.parent)
        _download_dir(self.launch).mkdir(parents=True, exist_ok=True)
        write_private(file, json.dumps(launch_settings(self.launch, port)).encode())

    def _watch_output(self, line: str) -> None:
        if line.lstrip().startswith(TOOLS_LOADED_LINE):
            self._tools_loaded.set()

    @classmethod
    def lacks(cls, spec: EngineSpec, path: str) -> str | None:
        if path in EMBEDDING_PATHS and not spec.settings.embeddingsmodel:
            return "KoboldCpp would answer with empty vectors; set embeddingsmodel in the model's .kcpps"
        return None

    @classmethod
    def slots(cls, spec: EngineSpec, config: Config) -> int:
        given = flag_number(_extra_args(spec, config), "--parallelrequests")
        return max(spec.settings.parallelrequests if given is None else given, 1)

    @classmethod
    def max_running(cls, spec: EngineSpec, config: Config) -> int | None:
        """With `multiuser` at 0 it has no queue, and would refuse the allowance."""
        given = flag_number(_extra_args(spec, config), "--multiuser")
        multiuser = config.kobold.multiuser or spec.passthrough.get("multiuser") if given is None else given
        return cls.slots(spec, config) if multiuser == 0 else super().max_running(spec, config)

    async def list_tools(self) -> tuple[list[Any], dict[str, str]]:
        await self._tools_loaded.wait()
        child = self.processes[0].child
        if child is not None and not self._tool_processes:
            self._tool_processes = await asyncio.to_thread(child.descendants)
        status, body = await self._rpc("tools/list", {})
        try:
            tools = list(exact_json.decode(body)["result"]["tools"])
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise self._unexpected(status, body) from error
        # The list does not say whose each tool is, so only an empty one shows which servers were skipped.
        skipped = "KoboldCpp lists none of its tools, so it has none or failed to start"
        return tools, {} if tools else dict.fromkeys(self.launch.spec.servers, skipped)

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
            raise unknown_tool(name)
        # All else is a "Parse error". KoboldCpp never restarts a crashed server, so we restart KoboldCpp.
        has_stdio = any(server.command for server in self.launch.spec.servers.values())
        if has_stdio and not (self._tool_processes and all(map(is_running, self._tool_processes))):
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
