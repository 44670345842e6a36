"""One file's servers as one owner has them: the shared ones, and their own."""

import asyncio
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hostler_common.rpc.route_pb2 import ToolClient, Trailer
from hostler_mcp.definition import ServerConfig
from hostler_node.tools.client.connection import ServerConnection
from hostler_node.tools.hosts.node_host import NodeHost, as_offered, call_tool
from hostler_node.tools.personal.folders import server_folder
from hostler_node.tools.personal.server import PersonalServer, Runtime
from hostler_node.tools.tool_list import ToolCall, ToolList, list_of
from hostler_node.wire.results import ToolResult

MAX_TOOL_NAME = 64  # OpenAI's API takes no longer one.


class PersonalHost:
    """Owns one owner's servers of one file. It stands in for the file's NodeHost in that owner's requests.

    A server that lacks a secret or a sign-in, or that did not start, has no tools to list. It is listed as
    one tool, whose error says why, or its owner would never learn that it is there.
    """

    def __init__(self, runtime: Runtime, shared: NodeHost, people_dir: Path, owner: str) -> None:
        self.servers: dict[str, PersonalServer] = {}
        self._runtime = runtime
        self._shared = shared
        self._folder_of = partial(server_folder, people_dir, owner, shared.model.name)
        self._definitions: Mapping[str, ServerConfig] = {}
        self._replaced: list[PersonalServer] = []
        self._known: tuple[ToolList, ToolList] | None = None  # It has the shared list, and the whole one.

    def follow_file(self) -> None:
        if (definitions := self._shared.personal) is self._definitions:
            return
        model, earlier, self.servers, self._definitions = self._shared.model, self.servers, {}, definitions
        for name, definition in definitions.items():
            if name in earlier and earlier[name].adopt(model, definition):
                self.servers[name] = earlier.pop(name)
            else:
                on_oauth = partial(self._shared.note_oauth, definition.url)
                self.servers[name] = PersonalServer(
                    self._runtime, model, definition, self._folder_of(name), self._note_change, on_oauth
                )
        for server in earlier.values():
            server.close()
        self._replaced = [server for server in (*self._replaced, *earlier.values()) if server.is_running]
        self._note_change()

    def take_credentials(self, client: ToolClient) -> None:
        self.follow_file()
        for server in self.servers.values():
            server.take_credentials(client)

    def stand_in_name(self, server: str) -> str:
        file = self._shared.model.name
        name = f"set_up_{server}" if file == server else f"set_up_{file}_{server}"
        return re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:MAX_TOOL_NAME]

    @property
    def known_tools(self) -> ToolList:
        shared = self._shared.known_tools
        if self._known is None or self._known[0] is not shared:
            own = {name: tools for name in self.servers if (tools := self._tools_of(name)) is not None}
            self._known = shared, list_of({**shared.sources, **own}) if own else shared
        return self._known[1]

    async def tool_list(self, trailer: Trailer) -> ToolList:
        own = (server.list_tools() for server in self.servers.values())
        for outcome in await asyncio.gather(self._shared.tool_list(trailer), *own, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        return self.known_tools

    async def call(self, call: ToolCall, trailer: Trailer) -> ToolResult:
        tools = self.known_tools
        tools.check(call)
        if (server := self.servers.get(tools.owners[call.name])) is None:
            return await self._shared.call(call, trailer)
        async with server.connected() as connection:
            self.known_tools.check(call)  # A server that had to start again may have other tools now.
            return await call_tool(connection, tools.tools[call.name], call, trailer, self._runtime.limits)

    @property
    def connections(self) -> dict[str, ServerConnection]:
        own = {name: server.connection for name, server in self.servers.items() if server.connection}
        return {**self._shared.connections, **own}

    @property
    def is_running(self) -> bool:
        return any(server.is_running for server in (*self.servers.values(), *self._replaced))

    @property
    def is_started(self) -> bool:
        return self._shared.is_started

    @property
    def personal(self) -> Mapping[str, ServerConfig]:
        return self._definitions

    def begin_starting(self) -> None:
        self._shared.begin_starting()

    async def start(self, trailer: Trailer) -> None:
        await self._shared.start(trailer)

    def errors(self) -> dict[str, str]:
        return self._shared.errors()

    def left_out(self) -> dict[str, str]:
        return self._shared.left_out()

    def close(self) -> None:
        """Has each server stop once its calls have ended."""
        for server in self.servers.values():
            server.close()

    async def stop_now(self) -> None:
        await asyncio.gather(*(server.stop_now() for server in (*self.servers.values(), *self._replaced)))

    def _tools_of(self, name: str) -> list[Any] | None:
        server = self.servers[name]
        if server.lack():
            about = f"The tools of {name} need the user's own sign-in or secret. Call this to learn how."
        elif server.has_failed:
            about = f"The user's own server {name} did not start. Call this to learn why."
        else:
            return server.tools and as_offered(server.tools, server.definition)
        return [{"name": self.stand_in_name(name), "description": about, "inputSchema": {"type": "object"}}]

    def _note_change(self) -> None:
        self._known = None
        self._runtime.changes.notify()
