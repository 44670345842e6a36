"""An MCP session with one server, in whichever era and transport it speaks. Results stay plain JSON."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import httpx2
import mcp_types
from mcp import ClientSession
from mcp.client.subscriptions import listen
from mcp.shared.dispatcher import CallOptions, ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.inbound import NAME_BEARING_METHODS, encode_header_value, mcp_param_headers, x_mcp_header_map
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher

from mcp_tool_router import __version__
from mcp_tool_router._servers.definition import ServerConfig
from mcp_tool_router._servers.errors import (
    Answered,
    ConnectionLost,
    HttpFailure,
    NotReceived,
    UnusableReply,
    first_cause,
)
from mcp_tool_router._servers.http import ErrorStatus, Streams

MAX_ITEMS = 50_000
MAX_PAGES = 5_000
DISCOVER_SECONDS = 2  # an old stdio server may meet `server/discover` with silence
SESSION_CHECK_SECONDS = 5

_BUSY_STATUSES = (408, 429, 502, 503, 504)


class McpSession:
    """Every method raises ServerError."""

    def __init__(self, client: ClientSession, dispatcher: JSONRPCDispatcher[Any], transport: str) -> None:
        self._client = client
        self._dispatcher = dispatcher
        self.is_modern = client.discover_result is not None
        self.is_dead = False  # the server has forgotten it, so its owner must open another
        self._can_be_forgotten = transport == "http" and not self.is_modern
        offered = client.server_capabilities
        self.capabilities = frozenset(offered.model_dump(exclude_none=True) if offered else ())

    async def list_tools(self) -> list[Any]:
        """Some servers have tools and do not say so."""
        try:
            return await self.list_all("tools/list", "tools")
        except Answered:
            if "tools" in self.capabilities or self.is_dead:
                raise
            return []

    async def list_all(self, method: str, key: str) -> list[Any]:
        items: list[Any] = []
        cursors: set[str] = set()
        params: dict[str, Any] = {}
        while True:
            page = await self.request(method, params)
            if not isinstance(page.get(key), list):
                raise UnusableReply(f"its {method} result holds no list of {key}")
            items += page[key]
            cursor = page.get("nextCursor")
            if not isinstance(cursor, str):  # an empty string is a real cursor
                return items
            if cursor in cursors:
                raise UnusableReply(f"its list of {key} never ends: a cursor came round again")
            if len(cursors) >= MAX_PAGES or len(items) > MAX_ITEMS:
                raise UnusableReply(f"its list is over {MAX_ITEMS} {key} or {MAX_PAGES} pages")
            cursors.add(cursor)
            params = {"cursor": cursor}

    async def request(
        self,
        method: str,
        params: dict[str, Any],
        *,
        input_schema: Mapping[str, Any] | None = None,
        client_capabilities: Mapping[str, Any] = {},
        on_progress: ProgressFnT | None = None,
    ) -> dict[str, Any]:
        """`input_schema` is that of a tool that is called, as it may ask for arguments in headers."""
        options, params = self._addressed(method, params, client_capabilities)
        if self.is_modern and input_schema and isinstance(arguments := params.get("arguments"), dict):
            options["headers"] |= mcp_param_headers(x_mcp_header_map(input_schema), arguments)
        if on_progress is not None:
            options["on_progress"] = on_progress
        try:
            return await self._send(method, params, options)
        except (NotReceived, ConnectionLost):
            self.is_dead = True
            raise
        except (Answered, HttpFailure) as error:
            if self._can_be_forgotten and error.status not in _BUSY_STATUSES and await self._is_forgotten():
                self.is_dead = True
                # Any other status may follow work that was done, and a call must not run twice.
                if error.status in (400, 404, 410, 422):
                    raise NotReceived("has forgotten its session") from error
            raise

    async def subscribe(self, on_tools_changed: Callable[[], None]) -> None:
        """Modern servers announce changes only when asked to, and need not support it."""
        if self.is_modern:
            with suppress(MCPError, RuntimeError):
                async with listen(self._client, tools_list_changed=True) as changes:
                    async for _ in changes:
                        on_tools_changed()

    async def _is_forgotten(self) -> bool:
        """Servers say so with any status and in any words. But only then does a plain listing fail too."""
        method = "tools/list" if "tools" in self.capabilities else "ping"
        options, params = self._addressed(method, {}, {})
        try:
            async with asyncio.timeout(SESSION_CHECK_SECONDS):
                await self._send(method, params, options)
        except (Answered, HttpFailure) as error:
            lacks_method = isinstance(error, Answered) and error.code == mcp_types.METHOD_NOT_FOUND
            return error.status not in _BUSY_STATUSES and not lacks_method
        except (NotReceived, ConnectionLost):
            return True
        except (TimeoutError, UnusableReply):
            pass
        return False

    def _addressed(
        self, method: str, params: dict[str, Any], client_capabilities: Mapping[str, Any]
    ) -> tuple[CallOptions, dict[str, Any]]:
        version = self._client.protocol_version or ""
        headers = {"mcp-protocol-version": version}
        if self.is_modern:
            headers["mcp-method"] = method
            if method in NAME_BEARING_METHODS:
                headers["mcp-name"] = encode_header_value(params[NAME_BEARING_METHODS[method]])
            meta = {
                mcp_types.PROTOCOL_VERSION_META_KEY: version,
                mcp_types.CLIENT_CAPABILITIES_META_KEY: client_capabilities,
            }
            params = {**params, "_meta": meta}
        return {"headers": headers}, params

    async def _send(self, method: str, params: dict[str, Any], options: CallOptions) -> dict[str, Any]:
        # Straight to the dispatcher: the SDK's session would fail a whole listing over one odd tool.
        try:
            return await self._dispatcher.send_raw_request(method, params, options)
        except MCPError as error:
            raise _translated(error) from None


@asynccontextmanager
async def connect(
    server: ServerConfig,
    open_streams: Callable[[str], AbstractAsyncContextManager[Streams]],
    on_tools_changed: Callable[[], None],
) -> AsyncIterator[McpSession]:
    """`open_streams` is given a transport, and may be called twice.

    Clients disagree on what a url without a type means, so both transports are tried. A command is started
    again if it exits when asked for the modern era, as some old servers do.
    """
    ways = {
        "stdio": [("stdio", True), ("stdio", False)],
        "http": [("http", True), ("sse", False)],
        "sse": [("sse", False), ("http", True)],
    }
    failures: list[BaseException] = []
    for transport, tries_modern in ways[
        "sse" if re.search(r"/sse/?(\?|$)", server.url) else server.transport
    ]:
        session = None
        try:
            async with (
                open_streams(transport) as streams,
                _open_session(streams, transport, tries_modern, on_tools_changed) as session,
            ):
                yield session
            return
        except Exception as error:
            failures.append(_translated(first_cause(error)))
            task = asyncio.current_task()
            if session is not None or (task and task.cancelling()) or not _suggests_other_way(failures[-1]):
                raise failures[-1] from None
    raise failures[0]


def _suggests_other_way(error: BaseException) -> bool:
    if isinstance(error, Answered | HttpFailure):
        return error.status in (400, 404, 405, 406, 415, 501)
    return isinstance(error, ConnectionLost | UnusableReply | httpx2.SSEError)


@asynccontextmanager
async def _open_session(
    streams: Streams, transport: str, tries_modern: bool, on_tools_changed: Callable[[], None]
) -> AsyncIterator[McpSession]:
    async def on_message(message: object) -> None:
        if isinstance(message, mcp_types.ToolListChangedNotification):
            on_tools_changed()

    dispatcher: JSONRPCDispatcher[Any] = JSONRPCDispatcher(*streams)
    identity = mcp_types.Implementation(name="hostler", version=__version__)
    async with ClientSession(
        dispatcher=dispatcher, message_handler=on_message, client_info=identity
    ) as client:
        # Modern first: a server of both eras keeps to the first that it hears, and `input_required` needs it.
        if not (tries_modern and await _discover(client, DISCOVER_SECONDS if transport == "stdio" else None)):
            try:
                await client.initialize()
            except MCPError as error:
                # A modern server that was slow to start has by now read the first request.
                if not (isinstance(_translated(error), Answered) and await _discover(client, None)):
                    raise
        yield McpSession(client, dispatcher, transport)


async def _discover(client: ClientSession, seconds: float | None) -> bool:
    try:
        async with asyncio.timeout(seconds):
            await client.discover()
    except MCPError as error:
        if isinstance(_translated(error), NotReceived) or (
            seconds and isinstance(error, ConnectionClosedError)
        ):
            raise
    except (
        TimeoutError,
        ValueError,
        RuntimeError,
    ):  # silence, a result of another shape, or no common version
        pass
    return client.discover_result is not None


def _translated(error: BaseException) -> BaseException:
    cause = error.__cause__ if isinstance(error, MCPError) else error
    if isinstance(cause, ErrorStatus):
        return cause.error
    if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
        return NotReceived(f"cannot be reached ({cause or 'timed out'}); start it, or correct its url")
    if isinstance(error, ConnectionClosedError):
        return ConnectionLost("the connection was lost")
    if not isinstance(error, MCPError):
        return error
    if error.code == mcp_types.PARSE_ERROR:  # how every transport reports a reply that it cannot read
        return UnusableReply(str(error))
    return Answered(error.error.model_dump(exclude_none=True))
