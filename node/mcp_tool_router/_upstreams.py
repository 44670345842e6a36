"""The live servers behind `serve` and `eval --config`, as one FastMCP provider."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import mcp_types
from fastmcp.exceptions import ToolError
from fastmcp.server.providers import Provider
from fastmcp.tools import Tool, ToolResult
from mcp.client.stdio import StdioServerParameters, stdio_client
from pydantic import Field, ValidationError
from pydantic.json_schema import SkipJsonSchema

from hostler_common.tasks import Changes, Tasks
from hostler_mcp.definition import ServerConfig
from hostler_mcp.errors import ServerError, cannot_relay
from hostler_mcp.http import Streams, http_streams
from hostler_mcp.npx import NpxStarts
from hostler_mcp.redaction import Redactor
from hostler_mcp.supervisor import Supervisor
from mcp_tool_router._names import public_names

LISTING_SECONDS = 10  # how long the first listing waits for slow servers
CALL_SECONDS = 300
MAX_HTTP_RESULT_BYTES = 256 * 1024 * 1024


@dataclass
class _Timeouts:
    tool_start_timeout: float = LISTING_SECONDS
    tool_timeout: float = CALL_SECONDS


class _Upstream(Supervisor):
    """One server behind the proxy. Its process writes to our stderr, and so do our warnings."""

    refresh_seconds = 5

    def __init__(self, config: ServerConfig, npx_starts: NpxStarts, on_change: Callable[[], None]) -> None:
        super().__init__(config, npx_starts, _Timeouts(), on_change)
        self.offered: list[mcp_types.Tool] = []
        self._checked: list[Any] | None = None
        self._redactor = Redactor(config.secrets())

    @property
    def redactor(self) -> Redactor:
        return self._redactor

    def check_tools(self) -> bool:
        """Brings `offered` up to date, and returns whether the server's list had changed."""
        if self.tools is None or self.tools == self._checked:
            return False
        self._checked, self.offered = self.tools, self._offered(self.tools)
        return True

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        schema = next((tool.input_schema for tool in self.offered if tool.name == name), None)
        params = {"name": name, "arguments": arguments}
        try:
            async with asyncio.timeout(CALL_SECONDS):
                raw = await self.send(
                    lambda session: session.request("tools/call", params, input_schema=schema)
                )
            if reason := cannot_relay(raw.get("resultType")):
                raise ServerError(f"{name} cannot be called through this proxy: {reason}")
            raw = self._redactor.json(raw) if raw.get("isError") else raw
            result = mcp_types.CallToolResult.model_validate({"content": [], **raw})
        except (ServerError, TimeoutError, ValidationError) as error:
            cause = str(error) or f"did not answer within {CALL_SECONDS} s"
            raise ToolError(self._redactor.text(f"server {self.definition.name!r}: {cause}")) from None
        return ToolResult(
            content=result.content, structured_content=result.structured_content, is_error=result.is_error
        )

    def _offered(self, listed: list[Any]) -> list[mcp_types.Tool]:
        tools = {}
        for position, fields in enumerate(listed):
            try:
                tool = mcp_types.Tool.model_validate(fields)
            except ValidationError:
                self._warn(f"the tool at position {position} is malformed, and is left out")
            else:
                tools[tool.name] = tool
        if unmatched := self.definition.unmatched_filters(tools):
            self._warn(f"includeTools or excludeTools names tools that it lacks: {', '.join(unmatched)}")
        return [tool for name, tool in tools.items() if self.definition.offers(name)]

    def _warn(self, text: str) -> None:
        first_line = text.partition("\n")[0]
        print(f"warning: server {self.definition.name!r}: {first_line}", file=sys.stderr)

    def _streams(self, transport: str) -> AbstractAsyncContextManager[Streams]:
        config = self.definition
        if transport != "stdio":
            return http_streams(config, transport, MAX_HTTP_RESULT_BYTES, self._end)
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

    def __init__(
        self, servers: Sequence[ServerConfig], on_tools: Callable[[Sequence[Tool]], None] = lambda _: None
    ) -> None:
        """`on_tools` is given the catalog once every server has been tried, and after each change."""
        super().__init__()
        self._on_tools = on_tools
        self._announced: list[Tool] | None = None
        self._servers = servers
        self._upstreams: list[_Upstream] = []
        self._tools: list[Tool] = []
        self._changes = Changes()

    @property
    def failed(self) -> list[str]:
        return [upstream.definition.name for upstream in self._upstreams if upstream.error]

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        npx_starts, tasks = NpxStarts(), Tasks()
        self._upstreams = [_Upstream(server, npx_starts, self._follow) for server in self._servers]
        for upstream in self._upstreams:
            tasks.keep_running(upstream.run)
        try:
            yield
        finally:
            await tasks.close()

    async def _list_tools(self) -> Sequence[Tool]:
        await self._changes.wait_until(lambda: all(upstream.is_tried for upstream in self._upstreams))
        return self._tools

    def _follow(self) -> None:
        if sum(upstream.check_tools() for upstream in self._upstreams):
            self._rename()
        if self._announced is not self._tools and all(upstream.is_tried for upstream in self._upstreams):
            self._announced = self._tools
            self._on_tools(self._tools)
        self._changes.notify()

    def _rename(self) -> None:
        offered = [(upstream, tool) for upstream in self._upstreams for tool in upstream.offered]
        names = public_names([(up.definition.name, up.definition.prefix + tool.name) for up, tool in offered])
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
            raise OSError(f"cannot list the tools of {', '.join(upstreams.failed)}; fix or disable each")
        return [tool.to_mcp_tool() for tool in tools]
