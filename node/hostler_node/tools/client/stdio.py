"""Carries the MCP SDK's messages to a child process, with our own limits on sizes and time."""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
import mcp_types
from mcp.shared.dispatcher import coerce_request_id
from mcp.shared.exceptions import MCPError
from mcp.shared.message import SessionMessage

from hostler_common import exact_json
from hostler_common.json_depth import is_too_deep
from hostler_common.lines import LineReader
from hostler_common.tasks import Tasks
from hostler_common.text import well_formed
from hostler_mcp.definition import ServerConfig
from hostler_mcp.errors import ConnectionLost
from hostler_mcp.http import Streams, too_large
from hostler_mcp.session import translated
from hostler_node.sandbox.child_folder import ChildFolder
from hostler_node.sandbox.sandbox import Confinement
from hostler_node.system import keeper
from hostler_node.system.output import Output
from hostler_node.system.pacing import LoopShare
from hostler_node.system.processes import Launcher

MAX_UNREAD_BODIES = 8  # calls are refused at half of this, so only our replies to the server reach it
MAX_UNHANDLED_MESSAGES = 64
# The SDK's work on a request or a notification is done later, in a task, so it cannot be measured here.
MESSAGE_SECONDS = 0.0003

_Reply = mcp_types.JSONRPCResponse | mcp_types.JSONRPCError
_ID_AT_START = re.compile(rb'\s*\{\s*(?:"jsonrpc"\s*:\s*"2\.0"\s*,\s*)?"id"\s*:\s*(\d+)')
_ID_AT_END = re.compile(rb'"id"\s*:\s*(\d+)\s*(?:,\s*"jsonrpc"\s*:\s*"2\.0"\s*)?\}\s*\Z')


def _as_line(message: dict[str, Any]) -> bytes:
    # Arguments are the client's own bytes, in which a line break can only be spacing.
    return exact_json.encode(message).replace(b"\n", b" ").replace(b"\r", b" ") + b"\n"


def _from_line(line: bytes) -> mcp_types.JSONRPCMessage:
    if not is_too_deep(line):
        with suppress(ValueError):
            message = exact_json.decode(well_formed(line))
            # The SDK reads a server's own requests and notifications, and takes no Decimal for a number.
            if not (isinstance(message, dict) and "method" in message):
                return mcp_types.jsonrpc_message_adapter.validate_python(message, by_name=False)
    # This parser rounds, but it bounds the depth and accepts the NaN that Python servers write.
    return mcp_types.jsonrpc_message_adapter.validate_json(well_formed(line), by_name=False)


class PlainStdio:
    """The shortcut for one process. It writes a call's line, and takes its reply out of those that come."""

    def __init__(self) -> None:
        self.write: Callable[[bytes], None] | None = None  # set while the process runs
        self._waiting: dict[object, asyncio.Future[_Reply | None]] = {}

    @property
    def is_open(self) -> bool:
        return self.write is not None

    async def call(self, request: dict[str, Any]) -> dict[str, Any]:
        assert self.write is not None
        outcome = self._waiting[request["id"]] = asyncio.get_running_loop().create_future()
        try:
            self.write(_as_line(request))
            reply = await outcome
        finally:
            del self._waiting[request["id"]]
        if reply is None:
            raise ConnectionLost("the connection was lost")
        if isinstance(reply, mcp_types.JSONRPCError):
            raise translated(MCPError.from_error_data(reply.error))
        result: dict[str, Any] = reply.result
        return result

    def take(self, reply: _Reply) -> bool:
        """Returns whether it was for one of our calls."""
        outcome = None if reply.id is None else self._waiting.get(coerce_request_id(reply.id))
        if outcome is not None and not outcome.done():
            outcome.set_result(reply)
        return outcome is not None

    def close(self) -> None:
        self.write = None
        for outcome in self._waiting.values():
            if not outcome.done():
                outcome.set_result(None)


@asynccontextmanager
async def stdio_streams(
    definition: ServerConfig,
    launcher: Launcher,
    confine: Callable[[Path], Confinement],
    output: Output,
    limit: int,
    ended: asyncio.Future[str],
    shortcut: PlainStdio,
    on_outdated: Callable[[], None],
) -> AsyncIterator[Streams]:
    """Starts a server, and yields the SDK's streams to it. `confine` takes its temporary folder.

    The SDK's own stdio client reads lines of any length, and would own the process in our place.
    """
    deliver, incoming = anyio.create_memory_object_stream[SessionMessage](math.inf)
    outgoing, collect = anyio.create_memory_object_stream[SessionMessage](math.inf)
    chatter, share = output.splitter(), LoopShare()

    def on_message(message: mcp_types.JSONRPCMessage) -> None:
        if isinstance(message, mcp_types.JSONRPCNotification) and message.method == "notifications/message":
            return
        if isinstance(message, _Reply) and shortcut.take(message):
            return
        is_reply = isinstance(message, _Reply)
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

    def write(lines: bytes) -> None:
        if child.write(lines) > MAX_UNREAD_BODIES * limit and not ended.done():
            ended.set_result("had stopped reading, and is being restarted")

    async def write_for_sdk() -> None:
        async for item in collect:
            write(_as_line(item.message.model_dump(by_alias=True, exclude_unset=True)))

    async def watch() -> None:
        how = await child.wait()
        if not ended.done():
            ended.set_result(f"{how}: {launcher.sandbox.with_denial_hint(output.tail())}")
        deliver.close()
        shortcut.close()

    async def watch_sandbox() -> None:
        await launcher.monitor.until_outdated([confinement])
        on_outdated()

    command = [definition.command, *definition.args]
    stdout = LineReader(limit, on_line, on_overlong)
    output.begin_process()
    async with AsyncExitStack() as stack:
        for stream in (deliver, incoming, outgoing, collect):
            stack.enter_context(stream)
        folder, tasks = await asyncio.to_thread(ChildFolder), Tasks()
        stack.push_async_callback(folder.remove)
        await folder.make()
        confinement = await asyncio.to_thread(confine, folder.path)
        child = await launcher.start(
            command,
            definition.env,
            confinement,
            stdout,
            output.splitter(),
            cwd=definition.cwd,
            first_step=keeper.CLOSE_STDIN,
            share=share,
        )
        stack.push_async_callback(child.stop)
        stack.push_async_callback(tasks.close)
        stack.callback(shortcut.close)
        shortcut.write = write
        tasks.spawn(write_for_sdk())
        tasks.spawn(watch())
        tasks.spawn(watch_sandbox())
        yield incoming, outgoing
