"""Sends a tool call over Streamable HTTP without the SDK's client, which costs several times as much.

Nearly every reply is one result. Any other is handed to the SDK, as far as it has been read, as the reply
to a request that the SDK thinks it has sent. So errors, notifications and resumed streams have one reader.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.request import getproxies

import aiohttp
import httpx2
from yarl import URL

from hostler_node.engines.endpoint import TRANSPORT_ERRORS
from hostler_node.tools.client.messages import decoded, plain_result
from hostler_node.wire import exact_json
from mcp_tool_router._servers.errors import ConnectionLost, unreachable
from mcp_tool_router._servers.http import CONNECT_SECONDS
from mcp_tool_router._servers.session import ThroughSdk

MAX_READS = 64  # a reply that needs more is large or slow, and the SDK's cost no longer counts
PIECE_BYTES = 32 * 1024  # the SDK starts a task for each event of a piece, and is paced only between them
KEEPALIVE_SECONDS = 4  # uvicorn and Node.js drop idle connections at 5 s
STREAM_END_SECONDS = 1  # after its result, a stream has this long to end, and so to keep its connection

_HANDED_OVER = "x-hostler-handed-over"  # on a request that must not be sent; its value is the call's ID
_OF_ONE_REQUEST = ("content-length", "mcp-protocol-version", "mcp-method", "mcp-name", "mcp-param-")
_FIRST_DATA = re.compile(rb"(?:\A|[\r\n])data: ?(\S[^\r\n]*)")
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n", b"\r\r")


class _Reply(httpx2.AsyncByteStream):
    """Owns a response, and keeps what has been read of it."""

    def __init__(self, response: aiohttp.ClientResponse, on_close: Callable[["_Reply"], None]) -> None:
        self.response = response
        self._on_close = on_close
        self._read = bytearray()

    async def first_message(self, limit: int) -> bytes:
        """Empty if it does not come whole, within the limits."""
        content, read = self.response.content, self._read
        has_events = self.response.content_type == "text/event-stream"
        with suppress(*TRANSPORT_ERRORS):  # the next reader gets the same error
            for _ in range(MAX_READS):
                read += await content.readany()
                if len(read) > limit:
                    break
                if has_events and read.endswith(_EVENT_ENDS) and (data := _FIRST_DATA.search(read)):
                    return data[1]
                if content.at_eof():
                    return b"" if has_events else bytes(read)
        return b""

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for start in range(0, len(self._read), PIECE_BYTES):
            yield bytes(self._read[start : start + PIECE_BYTES])
        try:
            async for chunk in self.response.content.iter_chunked(PIECE_BYTES):
                yield chunk
        except TRANSPORT_ERRORS as error:
            raise httpx2.ReadError("the connection was lost") from error

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        self.response.release()
        self._on_close(self)


class PlainHttp:
    """The shortcut for one session. It calls as the SDK last did: at that URL, and with those headers."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._url: URL | None = None
        self._headers: dict[str, str] = {}
        self._session: aiohttp.ClientSession | None = None
        self._open_replies: set[_Reply] = set()
        self._handed_over: dict[str, _Reply] = {}

    @property
    def is_open(self) -> bool:
        return self._url is not None

    def new_client(self, **options: Any) -> httpx2.AsyncClient:
        """For the SDK. Blocking."""
        self._tls, self._proxies = httpx2.create_ssl_context(), getproxies()
        return _SdkClient(self, verify=self._tls, **options)

    async def call(
        self, request: dict[str, Any], headers: Mapping[str, str], through_sdk: ThroughSdk
    ) -> dict[str, Any]:
        reply, call_id = await self._post(request, headers), str(request["id"])
        if 300 <= reply.response.status < 400:  # the server has moved, and has run nothing
            self._url = None
            reply.close()
            return await through_sdk({})
        try:
            message = await reply.first_message(self._limit) if reply.response.status == 200 else b""
        except BaseException:
            reply.close()
            raise
        if (result := plain_result(decoded(message), request["id"])) is not None:
            if reply.response.closed:
                reply.close()
            else:
                asyncio.get_running_loop().call_later(STREAM_END_SECONDS, reply.close)
            return result
        self._handed_over[call_id] = reply
        try:
            return await through_sdk({_HANDED_OVER: call_id})
        finally:
            if self._handed_over.pop(call_id, None):  # or else the SDK has it, and closes it
                reply.close()

    async def close(self) -> None:
        self._url = None
        for reply in list(self._open_replies):
            reply.close()
        if self._session is not None:
            await self._session.close()

    def follow(self, accepted: httpx2.Request, *, has_cookies: bool) -> None:
        """Proxies and cookies are left to the SDK's client, which knows their rules."""
        is_plain = not has_cookies and self._proxies.keys().isdisjoint((accepted.url.scheme, "all"))
        # A login in the URL has become a header by now.
        self._url = URL(str(accepted.url.copy_with(userinfo=b"")), encoded=True) if is_plain else None
        sent = (
            (name.decode(), value.decode(accepted.headers.encoding)) for name, value in accepted.headers.raw
        )
        self._headers = {name: value for name, value in sent if not name.lower().startswith(_OF_ONE_REQUEST)}

    def take_handed_over(self, request: httpx2.Request) -> httpx2.Response:
        if (reply := self._handed_over.pop(request.headers[_HANDED_OVER], None)) is None:
            raise httpx2.ReadError("its caller has left")
        status, headers = reply.response.status, list(reply.response.raw_headers)
        return httpx2.Response(status, headers=headers, stream=reply, request=request)

    async def _post(self, request: dict[str, Any], headers: Mapping[str, str]) -> _Reply:
        assert self._url is not None
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS, ssl=self._tls),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )
        try:
            response = await self._session.post(
                self._url,
                data=exact_json.encode(request),
                headers={**self._headers, **headers},
                allow_redirects=False,
            )
        except aiohttp.ClientConnectorError as error:
            raise unreachable(str(error.strerror)) from error
        except aiohttp.ConnectionTimeoutError as error:
            raise unreachable("") from error
        except (*TRANSPORT_ERRORS, ValueError) as error:
            raise ConnectionLost("the connection was lost") from error
        self._open_replies.add(reply := _Reply(response, self._open_replies.discard))
        return reply


class _SdkClient(httpx2.AsyncClient):
    def __init__(self, shortcut: PlainHttp, **options: Any) -> None:
        super().__init__(**options)
        self._shortcut = shortcut

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if _HANDED_OVER in request.headers:
            response = self._shortcut.take_handed_over(request)
            try:
                for hook in self.event_hooks["response"]:
                    await hook(response)
            except BaseException:
                await response.aclose()
                raise
            return response
        response = await super().send(request, **options)
        if request.method == "POST" and response.is_success:
            self._shortcut.follow(request, has_cookies=bool(self.cookies))
        return response

    async def __aexit__(self, *outcome: Any) -> None:
        try:
            await self._shortcut.close()
        finally:
            await super().__aexit__(*outcome)
