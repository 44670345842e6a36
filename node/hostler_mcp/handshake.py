"""Finds the transport and the era that an MCP server speaks, and opens a session."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import httpx2
import mcp_types
from mcp import ClientSession
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import MCPError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp_types.version import LATEST_MODERN_VERSION

from hostler_common import __version__
from hostler_mcp.definition import ServerConfig
from hostler_mcp.errors import (
    Answered,
    ConnectionLost,
    HttpFailure,
    NotReceived,
    UnusableReply,
    first_cause,
)
from hostler_mcp.http import Streams
from hostler_mcp.session import McpSession, modern_meta, translated

DISCOVER_SECONDS = 2  # an old stdio server may meet `server/discover` with silence
PROBE_SECONDS = 5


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
    first = "sse" if re.search(r"/sse/?(\?|$)", server.url) else server.transport
    for transport, tries_modern in ways[first]:
        session = None
        try:
            async with (
                open_streams(transport) as streams,
                _open_session(streams, transport, tries_modern, on_tools_changed) as session,
            ):
                yield session
            return
        except Exception as error:
            failures.append(translated(first_cause(error)))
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
        # Modern first, as `input_required` needs it, and a process keeps to the first era that it hears.
        if tries_modern and transport == "stdio":
            await _discover(client, DISCOVER_SECONDS)
        elif tries_modern and await _lists_as_modern(dispatcher):
            await _discover(client, None)
        if client.discover_result is None:
            try:
                await client.initialize()
            except MCPError as error:
                # A modern server that was slow to start has by now read the first request.
                if not (isinstance(translated(error), Answered) and await _discover(client, None)):
                    raise
        yield McpSession(client, dispatcher, transport)


async def _lists_as_modern(dispatcher: JSONRPCDispatcher[Any]) -> bool:
    """Asks with a method that every era has. An unknown one crashes a stateless Python SDK 1.9.0."""
    options: CallOptions = {
        "headers": {"mcp-protocol-version": LATEST_MODERN_VERSION, "mcp-method": "tools/list"},
        "timeout": PROBE_SECONDS,
        "cancel_on_abandon": False,
    }
    try:
        params = {"_meta": modern_meta(LATEST_MODERN_VERSION, {})}
        return "resultType" in await dispatcher.send_raw_request("tools/list", params, options)
    except MCPError as error:
        if isinstance(translated(error), NotReceived):
            raise
        return False


async def _discover(client: ClientSession, seconds: float | None) -> bool:
    try:
        async with asyncio.timeout(seconds):
            await client.discover()
    except MCPError as error:
        if isinstance(translated(error), NotReceived | ConnectionLost):
            raise
    except (TimeoutError, ValueError, RuntimeError):
        pass  # silence, a result of another shape, or no version in common
    return client.discover_result is not None
