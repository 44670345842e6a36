"""Carries the MCP SDK's messages to one server, with our own limits on processes and sizes."""

import asyncio
import math
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
import mcp_types
import msgspec
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from hostler_common.json_depth import is_too_deep
from hostler_common.tasks import Tasks
from hostler_node.models.mcp_servers import Definition
from hostler_node.system.lines import LineSplitter, Output
from hostler_node.system.processes import Launcher
from hostler_node.wire import exact_json

Streams = tuple[Any, Any]

_ID_AT_START = re.compile(rb'\s*\{\s*(?:"jsonrpc"\s*:\s*"2\.0"\s*,\s*)?"id"\s*:\s*(\d+)')
_ID_AT_END = re.compile(rb'"id"\s*:\s*(\d+)\s*(?:,\s*"jsonrpc"\s*:\s*"2\.0"\s*)?\}\s*\Z')


def _too_large(limit: int) -> str:
    return f"the result is over limits.max_control_body_mb ({limit} bytes)"


def _as_line(message: mcp_types.JSONRPCMessage) -> bytes:
    # Arguments are the client's own bytes, in which a line break can only be spacing.
    encoded = exact_json.encode(message.model_dump(by_alias=True, exclude_unset=True))
    return encoded.replace(b"\n", b" ").replace(b"\r", b" ") + b"\n"


def _from_line(line: bytes) -> mcp_types.JSONRPCMessage:
    if not is_too_deep(line):
        with suppress(msgspec.DecodeError):
            return mcp_types.jsonrpc_message_adapter.validate_python(exact_json.decode(line), by_name=False)
    # This parser rounds, but it bounds the depth and accepts the NaN that Python servers write.
    return mcp_types.jsonrpc_message_adapter.validate_json(line, by_name=False)


@asynccontextmanager
async def stdio_streams(
    definition: Definition, launcher: Launcher, output: Output, limit: int, ended: asyncio.Future[str]
) -> AsyncIterator[Streams]:
    """The SDK's own stdio client reads lines of any length, and would own the process in our place."""
    deliver, incoming = anyio.create_memory_object_stream[SessionMessage](math.inf)
    outgoing, collect = anyio.create_memory_object_stream[SessionMessage](math.inf)
    chatter = output.splitter()

    def on_message(message: mcp_types.JSONRPCMessage) -> None:
        with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            deliver.send_nowait(SessionMessage(message))

    def on_line(line: bytes) -> None:
        try:
            on_message(_from_line(line))
        except ValueError:
            if not fail_request(line, line, "the server's reply is not valid JSON-RPC"):
                chatter.feed(line + b"\n")

    def fail_request(start: bytes, end: bytes, message: str) -> bool:
        if found := _ID_AT_START.match(start) or _ID_AT_END.search(end[-256:]):
            error = mcp_types.ErrorData(code=mcp_types.PARSE_ERROR, message=message)
            on_message(mcp_types.JSONRPCError(jsonrpc="2.0", id=int(found[1]), error=error))
        return found is not None

    def on_overlong(start: bytes, end: bytes) -> None:
        fail_request(start, end, _too_large(limit))

    async def write() -> None:
        async for item in collect:
            waiting = [collect.receive_nowait() for _ in range(collect.statistics().current_buffer_used)]
            child.write(b"".join(_as_line(one.message) for one in (item, *waiting)))

    async def watch() -> None:
        how = await child.wait()
        if not ended.done():
            ended.set_result(f"{how}: {output.tail()}")
        deliver.close()

    command = [definition.command or "", *(definition.args or [])]
    stdout = LineSplitter(limit, on_line, on_overlong)
    with deliver, incoming, outgoing, collect:
        child = await launcher.start(command, definition.env or {}, stdout, output.splitter(), definition.cwd)
        tasks = Tasks()
        try:
            tasks.spawn(write())
            tasks.spawn(watch())
            yield incoming, outgoing
        finally:
            await tasks.close()
            await child.stop()


class _BoundedBody(httpx2.AsyncByteStream):
    def __init__(self, body: Any, limit: int) -> None:
        self._body = body
        self._limit = limit

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._body:
            size += len(chunk)
            if size > self._limit:
                raise httpx2.StreamError(_too_large(self._limit))
            yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()


@asynccontextmanager
async def http_streams(definition: Definition, limit: int) -> AsyncIterator[Streams]:
    async def bound(response: httpx2.Response) -> None:
        if not response.headers.get("content-type", "").startswith("text/event-stream"):
            response.stream = _BoundedBody(response.stream, limit)

    client = await asyncio.to_thread(  # loading the certificates blocks
        httpx2.AsyncClient,
        headers={"Accept-Encoding": "identity", **(definition.headers or {})},
        timeout=httpx2.Timeout(10, read=None, pool=None),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64),
        event_hooks={"response": [bound]},
    )
    connect = streamable_http_client(
        definition.url or "", http_client=client, max_sse_event_size=limit, keep_open_on_network_error=True
    )
    async with client, connect as streams:
        yield streams
