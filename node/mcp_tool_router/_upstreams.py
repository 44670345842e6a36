"""The live servers behind `serve` and `eval --config`, as one FastMCP provider."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import mcp_types
from fastmcp import Client
from fastmcp.client.transports import SSETransport, StdioTransport, StreamableHttpTransport
from fastmcp.exceptions import ToolError
from fastmcp.server.providers import Provider
from fastmcp.tools import Tool, ToolResult
from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from mcp_tool_router._client_config import ServerConfig
from mcp_tool_router._names import public_names

LISTING_SECONDS = 10  # how long the first listing waits for slow servers
CONNECT_SECONDS = 120
CALL_SECONDS = 300
REFRESH_SECONDS = 5
MAX_BACKOFF_SECONDS = 30


class _Upstream:
    def __init__(self, config: ServerConfig, on_change: Callable[[], None]) -> None:
        self.config = config
        self.tools: list[mcp_types.Tool] = []
        self.error = ""
        self.tried = asyncio.Event()
        self._on_change = on_change
        self._client: Client[Any] | None = None
        self._connected = asyncio.Event()
        self._stale = asyncio.Event()

    async def run(self) -> None:
        delay = 0.1
        while True:
            try:
                async with Client(
                    self._transport(), message_handler=self._on_message, init_timeout=CONNECT_SECONDS
                ) as client:
                    while True:
                        await self._relist(client)
                        delay = 0.1
                        with suppress(TimeoutError):
                            await asyncio.wait_for(self._stale.wait(), REFRESH_SECONDS)
            except Exception as error:
                self._client = None
                self._connected.clear()
                self.complain(str(error) or type(error).__name__)
            await asyncio.sleep(delay)
            delay = min(delay * 2, MAX_BACKOFF_SECONDS)

    def complain(self, cause: str) -> None:
        cause = self.config.redact(cause).partition("\n")[0]
        if cause != self.error:
            print(f"warning: server {self.config.name!r}: {cause}", file=sys.stderr)
        self.error = cause
        self.tried.set()

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._connected.wait(), LISTING_SECONDS)
        if self._client is None:
            raise ToolError(f"server {self.config.name!r} is not running: {self.error}")
        try:
            result = await self._client.call_tool_mcp(name, arguments, timeout=CALL_SECONDS)
        except Exception as error:
            self._stale.set()  # listing again shows whether the server is still there
            raise ToolError(self.config.redact(f"server {self.config.name!r}: {error}")) from None
        return ToolResult(
            content=result.content, structured_content=result.structured_content, is_error=result.is_error
        )

    async def _relist(self, client: Client[Any]) -> None:
        self._stale.clear()
        async with asyncio.timeout(CALL_SECONDS):
            listed = {tool.name: tool for tool in await client.list_tools() if self.config.offers(tool.name)}
        if list(listed.values()) != self.tools:
            self.tools = list(listed.values())
            self._on_change()
        self._client, self.error = client, ""
        self._connected.set()
        self.tried.set()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, mcp_types.ToolListChangedNotification):
            self._stale.set()

    def _transport(self) -> Any:
        config = self.config
        if config.transport == "stdio":
            return StdioTransport(
                config.command, config.args, env=config.env, cwd=config.cwd, keep_alive=False
            )
        return (SSETransport if config.transport == "sse" else StreamableHttpTransport)(
            config.url, headers=config.headers
        )


class _RemoteTool(Tool):
    call: SkipJsonSchema[Callable[[str, dict[str, Any]], Awaitable[ToolResult]]] = Field(exclude=True)
    remote_name: str = Field(exclude=True)

    async def run(self, arguments: dict[str, Any]) -> ToolResult:
        return await self.call(self.remote_name, arguments)


class Upstreams(Provider):
    """One broken server costs only its own tools, and is tried again in the background."""

    def __init__(self, servers: Sequence[ServerConfig]) -> None:
        super().__init__()
        self._upstreams = [_Upstream(server, self._rename) for server in servers]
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
        names = public_names([(upstream.config.name, tool.name) for upstream, tool in offered])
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
