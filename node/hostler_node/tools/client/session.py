"""An MCP session with one server, in whichever era it speaks. Results stay plain JSON."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import mcp_types
import msgspec
from mcp import ClientSession
from mcp.client.subscriptions import listen
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.inbound import encode_header_value, mcp_param_headers, x_mcp_header_map
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher

from hostler_common import __version__
from hostler_common.errors import BackendFailed

MAX_TOOLS = 50_000
MAX_PAGES = 5_000

Streams = tuple[Any, Any]  # the SDK reads from the first, and writes to the second
Arguments = msgspec.Raw | dict[str, Any]  # stdio takes a client's bytes; the SDK's HTTP needs values


def too_large(limit: int) -> str:
    return f"the result is over limits.max_control_body_mb ({limit} bytes)"


class McpSession:
    def __init__(self, client: ClientSession, dispatcher: JSONRPCDispatcher[Any], *, modern: bool) -> None:
        self._client = client
        self._dispatcher = dispatcher
        self._modern = modern

    async def list_tools(self) -> list[Any]:
        tools: list[Any] = []
        cursors: set[str] = set()
        params: dict[str, Any] = {}
        while True:
            page = await self._request("tools/list", params)
            if not isinstance(page.get("tools"), list):
                raise BackendFailed("its tools/list result holds no list of tools")
            tools += page["tools"]
            cursor = page.get("nextCursor")
            if not isinstance(cursor, str):  # an empty string is a real cursor
                return tools
            if cursor in cursors:
                raise BackendFailed("its tool list never ends: a cursor came round again")
            if len(cursors) >= MAX_PAGES or len(tools) > MAX_TOOLS:
                raise BackendFailed(f"its tool list is over {MAX_TOOLS} tools or {MAX_PAGES} pages")
            cursors.add(cursor)
            params = {"cursor": cursor}

    async def call_tool(self, tool: Mapping[str, Any], arguments: Arguments) -> dict[str, Any]:
        headers = {}
        if self._modern and isinstance(arguments, dict):
            headers = mcp_param_headers(x_mcp_header_map(tool["inputSchema"]), arguments)
            headers["mcp-name"] = encode_header_value(tool["name"])
        return await self._request("tools/call", {"name": tool["name"], "arguments": arguments}, headers)

    async def subscribe(self, on_tools_changed: Callable[[], None]) -> None:
        """Modern servers announce changes only when asked to, and need not support it."""
        if self._modern:
            with suppress(MCPError, RuntimeError):
                async with listen(self._client, tools_list_changed=True) as changes:
                    async for _ in changes:
                        on_tools_changed()

    async def _request(
        self, method: str, params: dict[str, Any], headers: Mapping[str, str] = {}
    ) -> dict[str, Any]:
        # Straight to the dispatcher: the session would fail a whole listing over one odd tool.
        version = self._client.protocol_version or ""
        options: CallOptions = {"headers": {"mcp-protocol-version": version, **headers}}
        if self._modern:
            options["headers"]["mcp-method"] = method
            meta = {mcp_types.PROTOCOL_VERSION_META_KEY: version, mcp_types.CLIENT_CAPABILITIES_META_KEY: {}}
            params = {**params, "_meta": meta}
        return await self._dispatcher.send_raw_request(method, params, options)


@asynccontextmanager
async def open_session(streams: Streams, on_tools_changed: Callable[[], None]) -> AsyncIterator[McpSession]:
    async def on_message(message: object) -> None:
        if isinstance(message, mcp_types.ToolListChangedNotification):
            on_tools_changed()

    dispatcher: JSONRPCDispatcher[Any] = JSONRPCDispatcher(*streams)
    identity = mcp_types.Implementation(name="hostler", version=__version__)
    async with ClientSession(
        dispatcher=dispatcher, message_handler=on_message, client_info=identity
    ) as client:
        # Legacy first: an old server may meet `server/discover` with silence, but a new one always answers.
        modern = False
        try:
            await client.initialize()
        except ConnectionClosedError:
            raise
        except MCPError:
            await client.discover()
            modern = True
        yield McpSession(client, dispatcher, modern=modern)
