"""Carries the MCP SDK's messages to a child process, with our own limits on sizes and time."""

import asyncio
import math
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
import mcp_types
import msgspec
from mcp.shared.message import SessionMessage

from hostler_common.json_depth import is_too_deep
from hostler_common.tasks import Tasks
from hostler_node.system import keeper
from hostler_node.system.lines import LineSplitter, Output
from hostler_node.system.pacing import LoopShare
from hostler_node.system.processes import Launcher
from hostler_node.wire import exact_json
from mcp_tool_router._servers.definition import ServerConfig
from mcp_tool_router._servers.http import Streams, too_large
from mcp_tool_router._servers.text import well_formed

MAX_UNREAD_BODIES = 8  # calls are refused at half of this, so only our replies to the server reach it
MAX_UNHANDLED_MESSAGES = 64
# The SDK's work on a request or a notification is done later, in a task, so it cannot be measured here.
MESSAGE_SECONDS = 0.0003

_ID_AT_START = re.compile(rb'\s*\{\s*(?:"jsonrpc"\s*:\s*"2\.0"\s*,\s*)?"id"\s*:\s*(\d+)')
_ID_AT_END = re.compile(rb'"id"\s*:\s*(\d+)\s*(?:,\s*"jsonrpc"\s*:\s*"2\.0"\s*)?\}\s*\Z')


def _as_line(message: mcp_types.JSONRPCMessage) -> bytes:
    # Arguments are the client's own bytes, in which a line break can only be spacing.
    encoded = exact_json.encode(message.model_dump(by_alias=True, exclude_unset=True))
    return encoded.replace(b"\n", b" ").replace(b"\r", b" ") + b"\n"


def _from_line(line: bytes) -> mcp_types.JSONRPCMessage:
    line = well_formed(line)
    if not is_too_deep(line):
        with suppress(msgspec.DecodeError):
            return mcp_types.jsonrpc_message_adapter.validate_python(exact_json.decode(line), by_name=False)
    # This parser rounds, but it bounds the depth and accepts the NaN that Python servers write.
    return mcp_types.jsonrpc_message_adapter.validate_json(line, by_name=False)


@asynccontextmanager
async def stdio_streams(
    definition: ServerConfig, launcher: Launcher, output: Output, limit: int, ended: asyncio.Future[str]
) -> AsyncIterator[Streams]:
    """The SDK's own stdio client reads lines of any length, and would own the process in our place."""
    deliver, incoming = anyio.create_memory_object_stream[SessionMessage](math.inf)
    outgoing, collect = anyio.create_memory_object_stream[SessionMessage](math.inf)
    chatter, share = output.splitter(), LoopShare()

    def on_message(message: mcp_types.JSONRPCMessage) -> None:
        if isinstance(message, mcp_types.JSONRPCNotification) and message.method == "notifications/message":
            return
        is_reply = isinstance(message, mcp_types.JSONRPCResponse | mcp_types.JSONRPCError)
        if not is_reply or deliver.statistics().current_buffer_used > MAX_UNHANDLED_MESSAGES:
            share.spend(MESSAGE_SECONDS)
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
        fail_request(start, end, too_large(limit))

    async def write() -> None:
        async for item in collect:
            waiting = [collect.receive_nowait() for _ in range(collect.statistics().current_buffer_used)]
            unread = child.write(b"".join(_as_line(one.message) for one in (item, *waiting)))
            if unread > MAX_UNREAD_BODIES * limit and not ended.done():
                ended.set_result("had stopped reading, and is being restarted")

    async def watch() -> None:
        how = await child.wait()
        if not ended.done():
            ended.set_result(f"{how}: {output.tail()}")
        deliver.close()

    command = [definition.command, *definition.args]
    stdout = LineSplitter(limit, on_line, on_overlong)
    with deliver, incoming, outgoing, collect:
        child = await launcher.start(
            command,
            definition.env,
            stdout,
            output.splitter(),
            cwd=definition.cwd,
            first_step=keeper.CLOSE_STDIN,
            share=share,
        )
        tasks = Tasks()
        try:
            tasks.spawn(write())
            tasks.spawn(watch())
            yield incoming, outgoing
        finally:
            await tasks.close()
            await child.stop()
