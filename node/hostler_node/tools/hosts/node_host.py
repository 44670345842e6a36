"""Tools whose servers the node runs itself. They start at first use and outlive model swaps."""

import asyncio
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from hostler_common.config import Limits
from hostler_common.errors import BackendFailed
from hostler_common.tasks import Tasks, wait_for_event
from hostler_node.models.model import Model
from hostler_node.system.processes import Launcher
from hostler_node.tools.hosts.base import tool_list_errors, tool_timed_out
from hostler_node.tools.tool_list import ToolList
from hostler_node.wire.results import ToolResult

if TYPE_CHECKING:
    from hostler_node.tools.client.connection import ServerConnection


class NodeHost:
    def __init__(self, launcher: Launcher, limits: Limits, on_change: Callable[[], None]) -> None:
        self._launcher = launcher
        self._limits = limits
        self._on_change = on_change
        self._tasks = Tasks()
        self._connections: dict[str, ServerConnection] = {}
        self._starting: asyncio.Task[None] | None = None
        self._tool_list = ToolList({})

    async def tool_list(self, model: Model) -> ToolList:
        if self._starting is None:
            self._starting = self._tasks.spawn(self._start(model))
        if not self._starting.done():
            await asyncio.shield(self._starting)
        if self._connections and not self._tool_list.sources:
            causes = "; ".join(f"{name}: {error}" for name, error in self.errors().items())
            raise BackendFailed(f"none of the MCP servers of {model.name} is running: {causes}")
        return self._tool_list

    async def call(
        self, model: Model, name: str, arguments: msgspec.Raw, check: Callable[[ToolList], None]
    ) -> ToolResult:
        tool_list = await self.tool_list(model)
        check(tool_list)
        try:
            async with asyncio.timeout(self._limits.tool_timeout):
                return await self._connections[tool_list.owners[name]].call(tool_list.tools[name], arguments)
        except TimeoutError:
            raise tool_timed_out(name, self._limits.tool_timeout) from None

    def errors(self) -> dict[str, str]:
        failed = {
            name: connection.error for name, connection in self._connections.items() if connection.error
        }
        return failed | tool_list_errors(self._tool_list)

    def output(self) -> list[str]:
        return [
            f"[{name}] {line}" for name, server in self._connections.items() for line in server.output.lines
        ]

    async def close(self) -> None:
        await self._tasks.close()

    async def _start(self, model: Model) -> None:
        if not model.settings.mcp_servers:
            return
        # The SDK takes a second and 40 MB to import, which only nodes that host tools should pay.
        module = await asyncio.to_thread(importlib.import_module, "hostler_node.tools.client.connection")
        for name in model.settings.servers:
            self._connections[name] = module.ServerConnection(
                model, name, self._launcher, self._limits, self._relist
            )
            self._tasks.spawn(self._connections[name].run())
        await asyncio.gather(*map(self._await_first_try, self._connections.values()))

    async def _await_first_try(self, connection: "ServerConnection") -> None:
        seconds = self._limits.tool_start_timeout
        if not await wait_for_event(connection.tried, seconds):
            connection.report(f"has not answered after {seconds:g} s; its tools will be listed once it does")

    def _relist(self) -> None:
        sources = {
            name: server.tools for name, server in self._connections.items() if server.tools is not None
        }
        if sources != self._tool_list.sources:
            self._tool_list = ToolList(sources)
        self._on_change()
