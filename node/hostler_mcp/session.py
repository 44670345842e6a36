"""An MCP session with one server, in whichever era it speaks. Results stay plain JSON."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any, Protocol

import httpx2
import mcp_types
import msgspec
from mcp import ClientSession
from mcp.client.subscriptions import listen
from mcp.shared.dispatcher import CallOptions, ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.inbound import NAME_BEARING_METHODS, encode_header_value, mcp_param_headers, x_mcp_header_map
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher

from hostler_common import exact_json
from hostler_mcp.errors import (
    Answered,
    ConnectionLost,
    HttpFailure,
    NotReceived,
    UnusableReply,
    unreachable,
)
from hostler_mcp.http import ErrorStatus
from hostler_mcp.raw_arguments import placeholder_for

MAX_ITEMS = 50_000
MAX_PAGES = 5_000
SESSION_CHECK_SECONDS = 5
CANCEL_SECONDS = 5

_BUSY_STATUSES = (408, 429, 502, 503, 504)
_FIRST_SHORTCUT_ID = 2**30  # far above the SDK's own, and a number still, as some servers take no other ID


class Shortcut(Protocol):
    """Carries a stdio tool call that wants no progress past the SDK, whose tasks cost more than the call."""

    @property
    def is_open(self) -> bool: ...

    async def call(self, request: dict[str, Any]) -> dict[str, Any]:
        """Sends a JSON-RPC request, and returns its result. Raises ServerError."""


class McpSession:
    """One session with a server. Every method raises ServerError."""

    def __init__(self, client: ClientSession, dispatcher: JSONRPCDispatcher[Any], transport: str) -> None:
        self._client = client
        self._dispatcher = dispatcher
        self._shortcut_ids = count(_FIRST_SHORTCUT_ID)
        self.shortcut: Shortcut | None = None  # its owner may set one
        self.is_modern = client.discover_result is not None
        self.is_dead = False  # the server has forgotten it, so its owner must open another
        self._is_stdio = transport == "stdio"
        self._can_be_forgotten = transport == "http" and not self.is_modern
        offered = client.server_capabilities
        self.capabilities = frozenset(offered.model_dump(exclude_none=True) if offered else ())

    async def list_tools(self) -> list[Any]:
        """Lists the tools, even of a server that does not announce any, as some have them all the same."""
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
        arguments = params.get("arguments")
        if self.is_modern and input_schema and not self._is_stdio:
            options["headers"] |= _mirrored_headers(input_schema, arguments)
        if on_progress is not None:
            options["on_progress"] = on_progress
        try:
            if method == "tools/call" and on_progress is None and self.shortcut and self.shortcut.is_open:
                return await self._take_shortcut(self.shortcut, method, params)
            if isinstance(arguments, msgspec.Raw) and not self._is_stdio:
                with placeholder_for(arguments) as placeholder:
                    return await self._send(method, {**params, "arguments": placeholder}, options)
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
        """Asks a modern server to announce changes to its tools, if it supports that."""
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
            params = {**params, "_meta": modern_meta(version, client_capabilities)}
        return {"headers": headers}, params

    async def _take_shortcut(self, shortcut: Shortcut, method: str, params: dict[str, Any]) -> dict[str, Any]:
        request_id = next(self._shortcut_ids)
        try:
            return await shortcut.call(
                {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
            )
        except asyncio.CancelledError:
            notice = {"requestId": request_id, "reason": "caller cancelled"}
            with suppress(TimeoutError):
                async with asyncio.timeout(CANCEL_SECONDS):
                    await self._dispatcher.notify("notifications/cancelled", notice)
            raise

    async def _send(self, method: str, params: dict[str, Any], options: CallOptions) -> dict[str, Any]:
        # Straight to the dispatcher: the SDK's session would fail a whole listing over one odd tool.
        try:
            return await self._dispatcher.send_raw_request(method, params, options)
        except MCPError as error:
            raise translated(error) from None


def _mirrored_headers(input_schema: Mapping[str, Any], arguments: Any) -> dict[str, str]:
    names = x_mcp_header_map(input_schema)
    if not isinstance(arguments, msgspec.Raw):
        return mcp_param_headers(names, arguments or {})
    values = {}
    for path, name in names.items():
        with suppress(ValueError):  # The server refuses what cannot be read.
            values[name] = msgspec.json.decode(exact_json.scalar_at(arguments, path))
    return mcp_param_headers({(name,): name for name in values}, values)


def modern_meta(version: str, client_capabilities: Mapping[str, Any]) -> dict[str, Any]:
    return {
        mcp_types.PROTOCOL_VERSION_META_KEY: version,
        mcp_types.CLIENT_CAPABILITIES_META_KEY: client_capabilities,
    }


def translated(error: BaseException) -> BaseException:
    cause = error.__cause__ if isinstance(error, MCPError) else error
    if isinstance(cause, ErrorStatus):
        return cause.error
    if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
        return unreachable(str(cause))
    if isinstance(error, ConnectionClosedError):
        return ConnectionLost("the connection was lost")
    if not isinstance(error, MCPError):
        return error
    if error.code == mcp_types.PARSE_ERROR:  # how every transport reports a reply that it cannot read
        return UnusableReply(str(error))
    return Answered(error.error.model_dump(exclude_none=True))
