"""The live servers behind `serve` and `eval --config`, as one FastMCP provider."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import mcp_types
from fastmcp.exceptions import ToolError
from fastmcp.server.providers import Provider
from fastmcp.tools import Tool, ToolResult
from mcp.client.stdio import StdioServerParameters, stdio_client
from pydantic import Field, ValidationError
from pydantic.json_schema import SkipJsonSchema

from hostler_mcp.definition import ServerConfig
from hostler_mcp.errors import ConnectionLost, NotReceived, ServerError, cannot_relay
from hostler_mcp.handshake import connect
from hostler_mcp.http import Streams, http_streams
from hostler_mcp.npx import NpxStarts
from hostler_mcp.redaction import Redactor
from hostler_mcp.session import McpSession
from mcp_tool_router._names import public_names

LISTING_SECONDS = 10  # how long the first listing waits for slow servers
CONNECT_SECONDS = 120
CALL_SECONDS = 300
REFRESH_SECONDS = 5
MAX_BACKOFF_SECONDS = 30
MAX_HTTP_RESULT_BYTES = 256 * 1024 * 1024


class _Upstream:
    """Keeps one server connected for as long as `run` runs. Unlike a node's, it judges no hangs."""

    def __init__(self, config: ServerConfig, npx_starts: NpxStarts, on_change: Callable[[], None]) -> None:
        self.config = config
        self.tools: list[mcp_types.Tool] = []
        self.error = ""
        self.tried = asyncio.Event()
        self._npx_starts = npx_starts
        self._on_change = on_change
        self._redactor = Redactor(config.secrets())
        self._listed: list[Any] | None = None
        self._session: McpSession | None = None
        self._connected = asyncio.Event()
        self._stale = asyncio.Event()

    async def run(self) -> None:
        delay = 0.1
        while True:
            try:
                async with (
                    self._npx_starts.turn(self.config) as note_running,
                    asyncio.timeout(CONNECT_SECONDS) as deadline,
                    connect(self.config, self._open_streams, self._stale.set) as session,
                ):
                    note_running()
                    deadline.reschedule(None)
                    while not session.is_dead:
                        await self._relist(session)
                        delay = 0.1
                        with suppress(TimeoutError):
                            async with asyncio.timeout(REFRESH_SECONDS):
                                await self._stale.wait()
            except Exception as error:
                if (task := asyncio.current_task()) and task.cancelling():  # the SDK has made an error of it
                    raise asyncio.CancelledError from error
                self.complain(str(error) or type(error).__name__)
            self._disconnect()
            await asyncio.sleep(delay)
            delay = min(delay * 2, MAX_BACKOFF_SECONDS)

    def complain(self, cause: str) -> None:
        cause = self._redactor.text(cause).partition("\n")[0]
        if cause != self.error:
            self._warn(cause)
        self.error = cause
        self.tried.set()

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        try:
            try:
                raw = await self._send(name, arguments)
            except NotReceived:
                raw = await self._send(name, arguments)
            if reason := cannot_relay(raw.get("resultType")):
                raise ServerError(f"{name} cannot be called through this proxy: {reason}")
            raw = self._redactor.json(raw) if raw.get("isError") else raw
            result = mcp_types.CallToolResult.model_validate({"content": [], **raw})
        except (ServerError, TimeoutError, ValidationError) as error:
            cause = str(error) or f"did not answer within {CALL_SECONDS} s"
            raise ToolError(self._redactor.text(f"server {self.config.name!r}: {cause}")) from None
        return ToolResult(
            content=result.content, structured_content=result.structured_content, is_error=result.is_error
        )

    async def _send(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._connected.wait(), LISTING_SECONDS)
        if (session := self._session) is None:
            raise ServerError(f"is not running: {self.error}")
        schema = next((tool.input_schema for tool in self.tools if tool.name == name), None)
        try:
            async with asyncio.timeout(CALL_SECONDS):
                params = {"name": name, "arguments": arguments}
                return await session.request("tools/call", params, input_schema=schema)
        finally:
            if session.is_dead and session is self._session:
                self._disconnect()
                self._stale.set()

    async def _relist(self, session: McpSession) -> None:
        self._stale.clear()
        async with asyncio.timeout(CALL_SECONDS):
            listed = await session.list_tools()
        if session.is_dead:
            raise ConnectionLost("the connection was lost")
        if listed != self._listed:
            self._listed, self.tools = listed, self._offered(listed)
            self._on_change()
        self._session, self.error = session, ""
        self._connected.set()
        self.tried.set()

    def _offered(self, listed: list[Any]) -> list[mcp_types.Tool]:
        tools = {}
        for position, fields in enumerate(listed):
            try:
                tool = mcp_types.Tool.model_validate(fields)
            except ValidationError:
                self._warn(f"the tool at position {position} is malformed, and is left out")
            else:
                tools[tool.name] = tool
        if unmatched := self.config.unmatched_filters(tools):
            self._warn(f"includeTools or excludeTools names tools that it lacks: {', '.join(unmatched)}")
        return [tool for name, tool in tools.items() if self.config.offers(name)]

    def _warn(self, text: str) -> None:
        print(f"warning: server {self.config.name!r}: {text}", file=sys.stderr)

    def _disconnect(self) -> None:
        self._session = None
        self._connected.clear()

    def _open_streams(self, transport: str) -> AbstractAsyncContextManager[Streams]:
        config = self.config
        if transport != "stdio":
            return http_streams(config, transport, MAX_HTTP_RESULT_BYTES, lambda _: self._stale.set())
        program = StdioServerParameters(
            command=config.command, args=config.args, env=config.env, cwd=config.cwd
        )
        return stdio_client(program, sys.stderr)


class _RemoteTool(Tool):
    call: SkipJsonSchema[Callable[[str, dict[str, Any]], Awaitable[ToolResult]]] = Field(exclude=True)
    remote_name: str = Field(exclude=True)

    async def run(self, arguments: dict[str, Any]) -> ToolResult:
        return await self.call(self.remote_name, arguments)


class Upstreams(Provider):
    """One broken server costs only its own tools, and is tried again in the background."""

    def __init__(self, servers: Sequence[ServerConfig]) -> None:
        super().__init__()
        npx_starts = NpxStarts()
        self._upstreams = [_Upstream(server, npx_starts, self._rename) for server in servers]
        self._tools: list[Tool] = []
        self._listed = asyncio.Event()

    @property
    def failed(self) -> list[str]:
        return [upstream.config.name for upstream in self._upstreams if upstream.error]

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        tasks = [
            asyncio.create_task(job)
            for job in (self._await_first_tries(), *(u.run() for u in self._upstreams))
        ]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _list_tools(self) -> Sequence[Tool]:
        await self._listed.wait()
        return self._tools

    async def _await_first_tries(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(LISTING_SECONDS):
                for upstream in self._upstreams:
                    await upstream.tried.wait()
        for upstream in self._upstreams:
            if not upstream.tried.is_set():
                upstream.complain(
                    f"has not answered after {LISTING_SECONDS} s; its tools are added when it does"
                )
        self._listed.set()

    def _rename(self) -> None:
        offered = [(upstream, tool) for upstream in self._upstreams for tool in upstream.tools]
        names = public_names([(up.config.name, up.config.prefix + tool.name) for up, tool in offered])
        self._tools = [
            _RemoteTool(
                name=name,
                title=tool.title,
                description=tool.description,
                parameters=tool.input_schema,
                output_schema=tool.output_schema,
                annotations=tool.annotations,
                icons=tool.icons,
                meta=tool.meta,
                call=upstream.call,
                remote_name=tool.name,
            )
            for name, (upstream, tool) in zip(names, offered, strict=True)
        ]


async def fetch_tools(servers: Sequence[ServerConfig]) -> list[mcp_types.Tool]:
    """Figures for part of a catalog would mislead, so every server must answer."""
    upstreams = Upstreams(servers)
    async with upstreams.lifespan():
        tools = await upstreams.list_tools()
        if upstreams.failed:
            raise OSError(f"cannot list the tools of {', '.join(upstreams.failed)}; mend or disable each")
        return [tool.to_mcp_tool() for tool in tools]
