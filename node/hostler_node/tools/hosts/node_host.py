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
from hostler_node.tools.hosts.host import listing_errors, tool_timed_out
from hostler_node.tools.listing import Listing
from hostler_node.wire.results import ToolResult

if TYPE_CHECKING:
    from hostler_node.tools.client.connection import Connection


class NodeHost:
    def __init__(self, launcher: Launcher, limits: Limits, on_change: Callable[[], None]) -> None:
        self._launcher = launcher
        self._limits = limits
        self._on_change = on_change
        self._tasks = Tasks()
        self._connections: dict[str, Connection] = {}
        self._starting: asyncio.Task[None] | None = None
        self._listing = Listing({})

    async def listing(self, model: Model) -> Listing:
        if self._starting is None:
            self._starting = self._tasks.spawn(self._start(model))
        if not self._starting.done():
            await asyncio.shield(self._starting)
        if self._connections and not self._listing.sources:
            causes = "; ".join(f"{name}: {error}" for name, error in self.errors().items())
            raise BackendFailed(f"none of the MCP servers of {model.name} is running: {causes}")
        return self._listing

    async def call(
        self, model: Model, name: str, arguments: msgspec.Raw, check: Callable[[Listing], None]
    ) -> ToolResult:
        listing = await self.listing(model)
        check(listing)
        try:
            async with asyncio.timeout(self._limits.tool_timeout):
                return await self._connections[listing.owners[name]].call(listing.tools[name], arguments)
        except TimeoutError:
            raise tool_timed_out(name, self._limits.tool_timeout) from None

    def errors(self) -> dict[str, str]:
        failed = {
            name: connection.error for name, connection in self._connections.items() if connection.error
        }
        return failed | listing_errors(self._listing)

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
            self._connections[name] = module.Connection(
                model, name, self._launcher, self._limits, self._relist
            )
            self._tasks.spawn(self._connections[name].run())
        await asyncio.gather(*map(self._await_first_try, self._connections.values()))

    async def _await_first_try(self, connection: "Connection") -> None:
        seconds = self._limits.tool_start_timeout
        if not await wait_for_event(connection.tried, seconds):
            connection.report(f"has not answered after {seconds:g} s; its tools will be listed once it does")

    def _relist(self) -> None:
        sources = {
            name: server.tools for name, server in self._connections.items() if server.tools is not None
        }
        if sources != self._listing.sources:
            self._listing = Listing(sources)
        self._on_change()
