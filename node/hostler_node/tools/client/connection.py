"""Keeps one MCP server running and its tool list current."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import mcp_types
import msgspec
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from hostler_common.config import Limits
from hostler_common.errors import BackendFailed, Phase, QueueFull, RpcError, StaleModel, Unavailable
from hostler_common.tasks import Tasks, race, wait_for_event
from hostler_node.models.model import Model
from hostler_node.system.lines import Output
from hostler_node.system.processes import Launcher
from hostler_node.system.silence import TICK_SECONDS
from hostler_node.tools.client.http import http_streams
from hostler_node.tools.client.liveness import Health, Liveness
from hostler_node.tools.client.session import Arguments, McpSession, open_session
from hostler_node.tools.client.stdio import stdio_streams
from hostler_node.tools.tool_list import REFRESH_SECONDS
from hostler_node.wire import exact_json
from hostler_node.wire.results import ToolResult, relayed_error, relayed_result

log = logging.getLogger("hostler.node")

HANDSHAKE_SECONDS = 120  # room for `npx` or `uvx` to download a server
MAX_BACKOFF_SECONDS = 30
STABLE_SECONDS = 10
MIN_RELIST_SECONDS = 0.2  # however often a server says that its tools have changed


class ServerConnection:
    """Owns one server's process and session for as long as `run` runs. NodeHost calls it."""

    def __init__(
        self, model: Model, name: str, launcher: Launcher, limits: Limits, on_change: Callable[[], None]
    ) -> None:
        self.name = name
        self._label = f"{model.name}: MCP server {name}"
        self.definition = model.tools.servers[name]
        self._launcher = launcher
        self._limits = limits
        self._on_change = on_change
        self._session: McpSession | None = None
        self._liveness = Liveness(limits)
        self._connected = asyncio.Event()
        self._stale = asyncio.Event()
        self._ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.tools: list[Any] | None = None  # the last whole list, kept through a restart
        self.error = ""
        self.is_tried = False  # the first attempt has an outcome, or has run out of time
        self.output = Output(model.redactor)

    async def run(self) -> None:
        timer = asyncio.get_running_loop().call_later(self._limits.tool_start_timeout, self._report_if_silent)
        try:
            await self._keep_connected()
        finally:
            timer.cancel()

    async def call(self, tool: Mapping[str, Any], raw: msgspec.Raw) -> ToolResult:
        try:
            arguments: Arguments = msgspec.json.decode(raw) if self.definition.url else raw
        except ValueError as error:
            raise RpcError(RpcError.INVALID_PARAMS, f"the arguments cannot be read: {error}") from error
        if self._session is None:
            await wait_for_event(self._connected, self._limits.tool_start_timeout)
        if (session := self._session) is None:
            raise Unavailable(f"{self._label} is restarting: {self.error}")
        liveness = self._liveness
        if not liveness.has_room_for(len(raw)):
            raise QueueFull(f"{self._label} has yet to read the calls before this one; retry shortly")
        position = liveness.sending(len(raw))
        liveness.awaited_calls.add(position)
        try:
            result = await self._call(session, tool, arguments)
        finally:
            liveness.awaited_calls.discard(position)
        liveness.answered(position)
        return result

    async def _call(self, session: McpSession, tool: Mapping[str, Any], arguments: Arguments) -> ToolResult:
        try:
            result = await session.call_tool(tool, arguments)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            if session is self._session:
                self._disconnect()
                self._end("the connection was lost")
            if isinstance(error, SessionNotFoundError):  # the server refused the call unread
                raise StaleModel(f"{self._label} has forgotten its session; send the call again") from error
            raise BackendFailed(
                f"{self._label} stopped during the call; it is restarting", phase=Phase.RUNNING
            ) from error
        except MCPError as error:
            if error.code == mcp_types.PARSE_ERROR:  # how both transports report an unusable reply
                raise BackendFailed(
                    self.output.redactor.text(f"{self._label}: {error}")[:500], phase=Phase.RUNNING
                ) from error
            return relayed_error(error.error.model_dump(exclude_none=True), self.output.redactor)
        result.pop("resultType", None)  # the master adds it for the clients that know it
        return relayed_result(exact_json.encode(result), self.output.redactor)

    def _report_if_silent(self) -> None:
        if not self.is_tried:
            seconds = self._limits.tool_start_timeout
            self._report(f"has not answered after {seconds:g} s; its tools will be listed once it does")

    async def _keep_connected(self) -> None:
        failures = 0
        while True:
            began = time.monotonic()
            self._ended = asyncio.get_running_loop().create_future()
            cause = ""
            try:
                # In a task of its own: the SDK may turn a cancellation into an error, and we would reconnect.
                await race(self._connect())
            except Exception as error:
                cause = _describe(error)
            self._report(self._ended.result() if self._ended.done() else cause)
            failures = 0 if time.monotonic() - began > STABLE_SECONDS else failures + 1
            await asyncio.sleep(min(0.05 * 2 ** min(failures, 10), MAX_BACKOFF_SECONDS))

    def _report(self, error: str) -> None:
        error = self.output.redactor.text(error)[:500]
        if error and error != self.error:
            log.warning("%s: %s", self._label, error)
        self.error = error
        self.is_tried = True
        self._on_change()

    async def _connect(self) -> None:
        definition, limit = self.definition, self._limits.control_bytes
        self._ended.add_done_callback(lambda _: self._disconnect())
        transport = (
            http_streams(definition, limit)
            if definition.url
            else stdio_streams(definition, self._launcher, self.output, limit, self._ended)
        )
        tasks = Tasks()
        async with (
            transport as streams,
            asyncio.timeout(HANDSHAKE_SECONDS) as deadline,
            open_session(streams, self._stale.set) as session,
        ):
            try:
                self.tools = await session.list_tools()
                deadline.reschedule(None)
                self._session, self._liveness = session, Liveness(self._limits)
                self._connected.set()
                self._report("")
                tasks.spawn(session.subscribe(self._stale.set))
                tasks.spawn(self._follow_tools(session))
                tasks.spawn(self._watch())
                await asyncio.shield(self._ended)
            finally:
                self._disconnect()
                await tasks.close()

    async def _follow_tools(self, session: McpSession) -> None:
        while True:
            await wait_for_event(self._stale, REFRESH_SECONDS)
            self._stale.clear()
            # A server busy with a long call may not answer, which is no reason to restart it.
            with suppress(TimeoutError):
                position, error_text = self._liveness.sending(), ""
                try:
                    async with asyncio.timeout(self._limits.tool_timeout):
                        self.tools = await session.list_tools()
                except (ConnectionClosedError, SessionNotFoundError):
                    if self.definition.url:
                        self._end("the connection was lost")
                    return
                except (MCPError, BackendFailed) as error:
                    error_text = _describe(error)
                self._liveness.answered(position)
                self._report(error_text)
            await asyncio.sleep(MIN_RELIST_SECONDS)

    async def _watch(self) -> None:
        """A listing is the probe, because some servers ignore `ping`, and modern ones have none."""
        health = Health.FINE
        while health is not Health.HUNG:
            await asyncio.sleep(TICK_SECONDS)
            earlier, health = health, self._liveness.tick()
            if health is not Health.FINE:
                self._stale.set()
            if health is Health.SILENT and earlier is not health:
                self._report("has stopped answering; it is restarted unless it is only busy with a long call")
        self._end("had stopped answering, and is being restarted")

    def _end(self, cause: str) -> None:
        if not self._ended.done():
            self._ended.set_result(cause)

    def _disconnect(self) -> None:
        self._session = None
        self._connected.clear()


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return f"did not answer within {HANDSHAKE_SECONDS} s"
    return str(error) or type(error).__name__
