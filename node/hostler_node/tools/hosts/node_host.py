"""Tools whose servers the node runs itself. They start at first use and outlive model swaps."""

import asyncio
import importlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hostler_common.config import Limits
from hostler_common.errors import BackendFailed, Blame, Phase, Unavailable
from hostler_common.route_pb2 import Trailer
from hostler_common.tasks import Changes, Tasks
from hostler_node.models.model import Model
from hostler_node.system.processes import Launcher
from hostler_node.tools.hosts.base import tool_list_errors, tool_timed_out
from hostler_node.tools.tool_list import ToolCall, ToolList
from hostler_node.wire.results import ToolResult

if TYPE_CHECKING:
    from hostler_node.tools.client.connection import ServerConnection

log = logging.getLogger("hostler.node")


@dataclass(eq=False)
class _Server:
    connection: "ServerConnection"
    task: asyncio.Task[None]
    calls: int = 0


class NodeHost:
    """Owns a connection to each of one model's servers.

    An edit replaces only the servers whose definitions changed. Each of those takes no new call, and
    stops once its running calls have ended.
    """

    def __init__(
        self, model: Model, launcher: Launcher, limits: Limits, on_change: Callable[[], None]
    ) -> None:
        self._model = model
        self._launcher = launcher
        self._limits = limits
        self._on_change = on_change
        self._tasks = Tasks()
        self._changes = Changes()
        self._servers: dict[str, _Server] = {}
        self._connection_class: type[ServerConnection] | None = None  # known from first use on
        self._first_start: asyncio.Task[None] | None = None
        self._tool_list = ToolList({})

    async def tool_list(self, trailer: Trailer) -> ToolList:
        """Waits until every server has had its first try, so that the list is whole."""
        await self._start_once(trailer)
        await self._changes.wait_until(self._all_tried)
        if self._servers and not self._tool_list.sources:
            causes = "; ".join(f"{name}: {error}" for name, error in self.errors().items())
            raise BackendFailed(
                f"none of the MCP servers of {self._model.name} is running: {causes}",
                phase=Phase.LOADING,
                blame=Blame.MODEL,
            )
        return self._tool_list

    async def call(self, call: ToolCall, trailer: Trailer) -> ToolResult:
        await self._start_once(trailer)
        if call.name not in self._tool_list.tools:  # a running server's tool waits for no other server
            await self.tool_list(trailer)
        self._tool_list.check(call)
        trailer.tool = call.name
        server = self._servers[self._tool_list.owners[call.name]]
        server.calls += 1
        try:
            async with asyncio.timeout(self._limits.tool_timeout):
                return await server.connection.call(self._tool_list.tools[call.name], call.arguments)
        except TimeoutError:
            raise tool_timed_out(call.name, self._limits.tool_timeout) from None
        finally:
            server.calls -= 1
            if not server.calls:
                self._changes.notify()

    def adopt(self, model: Model) -> bool:
        if model.engine.servers:
            return False
        self._model = model
        if self._connection_class is not None:
            self._match_definitions(self._connection_class)
        return True

    @property
    def runs_servers(self) -> bool:
        return bool(self._servers)

    def errors(self) -> dict[str, str]:
        errors = {name: server.connection.error for name, server in self._servers.items()}
        return {name: error for name, error in errors.items() if error} | tool_list_errors(self._tool_list)

    def output(self) -> list[str]:
        return [
            f"[{name}] {line}"
            for name, server in self._servers.items()
            for line in server.connection.output.lines
        ]

    async def close(self) -> None:
        await self._tasks.close()

    async def _start_once(self, trailer: Trailer) -> None:
        if self._first_start is None and self._model.tools.servers:
            self._first_start = self._tasks.spawn(self._start())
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

    def _match_definitions(self, connection_class: "type[ServerConnection]") -> None:
        model, replaced, self._servers = self._model, self._servers, {}
        for name, definition in sorted(model.tools.servers.items()):
            old = replaced.get(name)
            if old is not None and old.connection.definition == definition:
                old.connection.output.redactor = model.redactor
                self._servers[name] = replaced.pop(name)
            else:
                connection = connection_class(model, name, self._launcher, self._limits, self._relist)
                self._servers[name] = _Server(connection, self._tasks.spawn(self._run(connection, old)))
        for server in replaced.values():
            self._tasks.spawn(self._stop_when_idle(server))
        self._relist()

    async def _run(self, connection: "ServerConnection", replaces: _Server | None) -> None:
        # The old process may hold a port or a lock. But a long call on it must not keep the new one waiting.
        if replaces is not None and not replaces.calls:
            await asyncio.wait([replaces.task], timeout=self._limits.tool_start_timeout)
        await connection.run()

    async def _stop_when_idle(self, server: _Server) -> None:
        await self._changes.wait_until(lambda: not server.calls)
        server.task.cancel()

    def _all_tried(self) -> bool:
        return all(server.connection.is_tried for server in self._servers.values())

    def _relist(self) -> None:
        lists = {name: server.connection.tools for name, server in self._servers.items()}
        sources = {name: tools for name, tools in lists.items() if tools is not None}
        if sources != self._tool_list.sources:
            self._tool_list = ToolList(sources)
        self._changes.notify()
        self._on_change()
