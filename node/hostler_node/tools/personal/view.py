"""All that one model serves to one owner, where some of its servers are personal."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from typing import Any

from hostler_common.apis.mcp import METHODS
from hostler_common.config.settings import Limits
from hostler_common.errors import BackendFailed, RequestError, SetupNeeded, Unavailable, UnknownTool
from hostler_common.rpc.route_pb2 import Trailer
from hostler_common.tasks import Changes
from hostler_node.tools.client_context import ClientContext
from hostler_node.tools.hosts.model_tools import COLD_START_PATIENCE, ModelTools
from hostler_node.tools.personal.host import PersonalHost
from hostler_node.tools.personal.server import PersonalServer
from hostler_node.tools.tool_list import ToolCall, ToolList
from hostler_node.wire.results import ToolResult, text_result


class PersonalTools(ModelTools):
    """Its listings and its errors are the owner's alone, and reach neither status nor learning."""

    def __init__(
        self, shared: ModelTools, own: Mapping[str, PersonalHost], limits: Limits, changes: Changes
    ) -> None:
        """`own` replaces those of the shared hosts that have personal servers."""
        super().__init__(shared.name, {**shared.hosts, **own}, shared.missing, limits, changes, lambda: None)
        self.shared = shared
        self.own = own

    def subjects(self) -> dict[str, ToolList]:
        return self.shared.subjects()

    def require_accepted_tokens(self) -> None:
        if lacks := [lack for each in self._servers() if each.has_refused_token and (lack := each.lack())]:
            raise SetupNeeded("an MCP server has refused its owner's token", lacks=lacks)

    async def tool_list(self, trailer: Trailer) -> ToolList:
        tools = await super().tool_list(trailer)
        stand_ins = sum(server.has_failed or bool(server.lack()) for server in self._servers())
        if (
            len(tools.sources) <= stand_ins
        ):  # There is still nothing to use, so a slow install is worth the wait.
            seconds = COLD_START_PATIENCE * self._limits.tool_start_timeout
            await self._changes.wait_until(lambda: not self._starting(), seconds)
            tools = self.known_tools()
        failed = sum(server.has_failed and not server.lack() for server in self._servers())
        if len(tools.sources) <= failed and (error := self._why_incomplete()):
            raise error
        return tools

    async def call(self, call: ToolCall, trailer: Trailer) -> ToolResult:
        try:
            return await super().call(call, trailer)
        except UnknownTool:
            for host in self.own.values():
                for name, server in host.servers.items():
                    if call.name == host.stand_in_name(name) and server.tools is not None:
                        return text_result(
                            f"{name} is set up. List the tools again, or reconnect, to use it."
                        )
            if error := self._why_incomplete():  # The tool may be one of those that could not be listed.
                raise error from None
            raise

    async def answer(
        self, method: str, body: bytes, context: ClientContext, *, modern: bool
    ) -> dict[str, Any]:
        async with AsyncExitStack() as running:
            for server in self._servers():
                if METHODS[method].capability in server.capabilities:
                    with suppress(SetupNeeded, BackendFailed):  # The other servers still answer.
                        await running.enter_async_context(server.connected())
            return await super().answer(method, body, context, modern=modern)

    def _servers(self) -> list[PersonalServer]:
        return [server for host in self.own.values() for server in host.servers.values()]

    def _why_incomplete(self) -> RequestError | None:
        """A start comes first, as it ends by itself, and an owner may never set up every server."""
        unlisted = [server for server in self._servers() if server.tools is None]
        for server in unlisted:
            if not server.why_unusable():
                return Unavailable(f"your own MCP server {server.definition.name} is still starting; retry")
        if lacks := [lack for server in self._servers() if (lack := server.lack())]:
            return SetupNeeded("some MCP servers are not set up", lacks=lacks)
        return unlisted[0].why_unusable() if unlisted else None
