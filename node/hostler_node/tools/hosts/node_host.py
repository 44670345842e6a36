"""Tools whose servers the node runs itself. They need no GPU, and outlive model swaps."""

import asyncio
import importlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from hostler_common import exact_json
from hostler_common.config.settings import Limits
from hostler_common.errors import Unavailable
from hostler_common.rpc.route_pb2 import Trailer
from hostler_common.tasks import Changes, Tasks
from hostler_mcp.definition import OAuthClient, ServerConfig, Severity
from hostler_mcp.npx import NpxStarts
from hostler_node.models.model import Model, backend_hosts_tools
from hostler_node.system.processes import Launcher
from hostler_node.tools.hosts.base import errors_by_place, tool_list_errors, tool_timed_out
from hostler_node.tools.tool_list import Tool, ToolCall, ToolList
from hostler_node.wire.results import ToolResult, relayed_result, text_result

if TYPE_CHECKING:
    from hostler_node.tools.client.connection import ServerConnection

log = logging.getLogger("hostler.node")


@dataclass(eq=False)
class _Server:
    connection: "ServerConnection"
    task: asyncio.Task[None]

    def can_run(self, definition: ServerConfig) -> bool:
        return not self.connection.is_outdated and self.connection.definition.is_started_like(definition)


class NodeHost:
    """Owns a connection to each of the shared servers in one file, which is a model's or a toolset's.

    An edit replaces only the servers that must be started differently, and so does an outdated sandbox.
    Each of those takes no new call, and stops once its running calls have ended.
    """

    def __init__(
        self,
        model: Model,
        launcher: Launcher,
        npx_starts: NpxStarts,
        limits: Limits,
        on_change: Callable[[], None],
    ) -> None:
        self.model = model
        self._launcher = launcher
        self._npx_starts = npx_starts
        self._limits = limits
        self._on_change = on_change
        self._tasks = Tasks()
        self._changes = Changes()
        self._servers: dict[str, _Server] = {}
        self._connection_class: type[ServerConnection] | None = None  # known from first use on
        self._first_start: asyncio.Task[None] | None = None
        self._unmatched: dict[str, str] = {}
        self._oauth_urls: set[str] = set()  # These servers have shown that they ask for OAuth.
        self.known_tools = ToolList({})
        self.personal: Mapping[str, ServerConfig] = {}  # It is replaced, and never changed.
        self._find_personal()

    async def tool_list(self, trailer: Trailer) -> ToolList:
        """Waits until every server has had its first try, so that the list is whole."""
        await self.start(trailer)
        for server in self._servers.values():
            server.connection.want()
        await self._changes.wait_until(self._all_tried)
        return self.known_tools

    async def call(self, call: ToolCall, trailer: Trailer) -> ToolResult:
        self.known_tools.check(call)
        connection = self._servers[self.known_tools.owners[call.name]].connection
        return await call_tool(connection, self.known_tools.tools[call.name], call, trailer, self._limits)

    def adopt(self, model: Model) -> bool:
        if backend_hosts_tools(model):
            return False
        if model is not self.model:
            self.model = model
            self._find_personal()
        if self._connection_class is not None:
            self._match_definitions(self._connection_class)
        return True

    def note_oauth(self, url: str) -> None:
        """Makes a server personal, as it has asked for OAuth."""
        if url not in self._oauth_urls and self._connection_class is not None:
            self._oauth_urls.add(url)
            self._find_personal()
            self._match_definitions(self._connection_class)

    @property
    def has_untried_urls(self) -> bool:
        return not self.is_started and any(
            each.may_ask_for_oauth and name not in self.personal
            for name, each in self.model.tools.servers.items()
        )

    @property
    def runs_servers(self) -> bool:
        return bool(self._servers)

    @property
    def is_started(self) -> bool:
        """Whether each server has had its first try."""
        return not self.model.tools.servers or (self._connection_class is not None and self._all_tried())

    @property
    def connections(self) -> "dict[str, ServerConnection]":
        return {name: server.connection for name, server in self._servers.items()}

    def errors(self) -> dict[str, str]:
        errors = {name: server.connection.error for name, server in self._servers.items()}
        failing = {name: error for name, error in errors.items() if error}
        return failing | self._unmatched | tool_list_errors(self.known_tools)

    def left_out(self) -> dict[str, str]:
        """Returns why each server that its file keeps from running is left out."""
        return errors_by_place(f for f in self.model.tools.findings if f.severity is not Severity.WARNING)

    def output(self) -> list[str]:
        return [
            f"[{name}] {line}"
            for name, server in self._servers.items()
            for line in server.connection.output.lines
        ]

    async def close(self) -> None:
        await self._tasks.close()

    def begin_starting(self) -> None:
        if self._first_start is None and self.model.tools.servers:
            self._first_start = self._tasks.spawn(self._start())

    async def start(self, trailer: Trailer) -> None:
        """Waits only for the first start, so that a running server's tool waits for no later edit."""
        self.begin_starting()
        if self._first_start is not None and not self._first_start.done():
            began = time.monotonic()
            await asyncio.shield(self._first_start)
            trailer.load_seconds += time.monotonic() - began
            if self._connection_class is None:
                raise Unavailable("the node could not load its MCP client; its log has the cause")

    async def _start(self) -> None:
        # The SDK takes a second and 40 MB to import, which only nodes that host tools should pay.
        try:
            module = await asyncio.to_thread(importlib.import_module, "hostler_node.tools.client.connection")
        except (OSError, ImportError) as error:  # as when descriptors have run out
            log.error("cannot load the MCP client, and will try again: %s", error)
            self._first_start = None
            return
        self._connection_class = module.ServerConnection
        self._match_definitions(module.ServerConnection)
        await self._changes.wait_until(self._all_tried)  # so that a clash of names shows before any call

    def _find_personal(self) -> None:
        servers = {
            name: replace(each, is_personal=True, oauth=OAuthClient(), may_ask_for_oauth=False)
            if each.may_ask_for_oauth and each.url in self._oauth_urls
            else each
            for name, each in self.model.tools.servers.items()
        }
        self.personal = {name: each for name, each in sorted(servers.items()) if each.is_personal}

    def _match_definitions(self, connection_class: "type[ServerConnection]") -> None:
        model, replaced, self._servers = self.model, self._servers, {}
        for name, definition in sorted(model.tools.servers.items()):
            if name in self.personal:
                continue
            old = replaced.get(name)
            if old is not None and old.can_run(definition):
                old.connection.definition = definition
                old.connection.output.redactor = model.redactor
                self._servers[name] = replaced.pop(name)
            else:
                connection = connection_class(
                    model, name, self._launcher, self._npx_starts, self._limits, self._follow_servers
                )
                self._servers[name] = _Server(connection, self._tasks.spawn(self._run(connection, old)))
        for server in replaced.values():
            self._tasks.spawn(self._stop_when_idle(server))
        self._relist()

    async def _run(self, connection: "ServerConnection", replaces: _Server | None) -> None:
        # The old process may hold a port or a lock. But a long call on it must not keep the new one waiting.
        if replaces is not None and replaces.connection.is_idle:
            await asyncio.wait([replaces.task], timeout=self._limits.tool_start_timeout)
        del replaces  # It would otherwise stay in memory, with its tools, for as long as this server runs.
        await connection.run()

    async def _stop_when_idle(self, server: _Server) -> None:
        await server.connection.until_idle()
        server.task.cancel()

    def _all_tried(self) -> bool:
        return all(server.connection.is_tried for server in self._servers.values())

    def _follow_servers(self) -> None:
        for connection in self.connections.values():
            if connection.asks_for_oauth:
                self.note_oauth(connection.definition.url)
        if self._connection_class and any(each.is_outdated for each in self.connections.values()):
            self._match_definitions(self._connection_class)
        else:
            self._relist()

    def _relist(self) -> None:
        sources, self._unmatched = {}, {}
        for name, connection in self.connections.items():
            tools, definition = connection.tools, connection.definition
            if tools is None:
                continue
            if not definition.changes_tools:  # as most do not, and then the lists compare by identity
                sources[name] = tools
                continue
            sources[name] = as_offered(tools, definition)
            if unmatched := ", ".join(definition.unmatched_filters(filter(None, map(_name, tools)))):
                remedy = "use the server's own names, in which case counts"
                self._unmatched[f"{name} filters"] = f"it has no tool named {unmatched}; {remedy}"
        if sources != self.known_tools.sources:
            self.known_tools = ToolList(sources)
        self._changes.notify()
        self._on_change()


async def call_tool(
    connection: "ServerConnection", tool: Tool, call: ToolCall, trailer: Trailer, limits: Limits
) -> ToolResult:
    if isinstance(tool.get("execution"), dict) and tool["execution"].get("taskSupport") == "required":
        return _cannot_be_called(call.name, "it runs only as a task, which needs a session")
    params = {"name": call.name.removeprefix(connection.definition.prefix), "arguments": call.arguments}
    trailer.tool = call.name
    try:
        async with asyncio.timeout(limits.tool_timeout):
            result = await connection.request(
                "tools/call", params, call.context, size=len(call.arguments), input_schema=tool["inputSchema"]
            )
    except TimeoutError:
        raise tool_timed_out(call.name, limits.tool_timeout) from None
    if reason := call.context.prepare_result(result):
        return _cannot_be_called(call.name, reason)
    return relayed_result(exact_json.encode(result), connection.output.redactor)


def _name(tool: Any) -> str:
    name = tool.get("name") if isinstance(tool, dict) else None
    return name if isinstance(name, str) and name.strip() else ""


def as_offered(tools: list[Any], definition: ServerConfig) -> list[Any]:
    """Applies a server's filters and prefix. A tool without a name is kept, for the tool list to report."""
    return [
        {**tool, "name": definition.prefix + _name(tool)} if definition.prefix and _name(tool) else tool
        for tool in tools
        if not _name(tool) or definition.offers(_name(tool))
    ]


def _cannot_be_called(name: str, reason: str) -> ToolResult:
    return text_result(f"{name} cannot be called through Hostler: {reason}", is_error=True)
