"""Carries the MCP SDK's messages over Streamable HTTP or the older HTTP+SSE, within our own limits."""

import asyncio
import json
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import cache
from http.cookiejar import CookieJar
from typing import Any

import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from hostler_common.lines import LineBuffer
from hostler_common.text import well_formed
from hostler_mcp.definition import ServerConfig
from hostler_mcp.errors import Answered, HttpFailure, ServerError, UnusableReply
from hostler_mcp.raw_arguments import CallBody, fill_in

CONNECT_SECONDS = 10
GOODBYE_SECONDS = 2
ENDPOINT_SECONDS = 10  # an HTTP+SSE server names its endpoint at once, and other servers never do

Streams = tuple[Any, Any]  # the SDK reads from the first, and writes to the second
Pace = Callable[[int], Awaitable[None]]  # called with the number of lines just read from an event stream


def too_large(limit: int) -> str:
    return f"the result is over limits.max_control_body_mb ({limit} bytes)"


class ErrorStatus(httpx2.RequestError):
    """Carries a status past the SDK, which would drop it, but gives a request's failure as its cause."""

    def __init__(self, error: ServerError) -> None:
        super().__init__(str(error))
        self.error = error


class _Body(httpx2.AsyncByteStream):
    """Bounds, repairs and paces a reply on its way to the SDK."""

    def __init__(self, response: httpx2.Response, limit: int, pace: Pace | None) -> None:
        self._stream: Any = response.stream
        self._limit = limit
        self._pace = pace
        is_text = response.headers.get("content-encoding", "identity") == "identity"
        self._repair = well_formed if is_text else bytes
        self._has_events = response.headers.get("content-type", "").startswith("text/event-stream")
        self.on_end: Callable[[], None] = lambda: None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        buffer = LineBuffer(ends_at_cr=True)  # A chunk may end inside a character, but a line cannot.
        try:
            async for chunk in self._stream:
                if not self._has_events:
                    buffer.pending += chunk
                elif lines := buffer.feed(chunk):
                    yield self._repair(lines)
                    if self._pace is not None:
                        await self._pace(chunk.count(b"\n"))
                if len(buffer.pending) > self._limit:
                    kind = httpx2.SSEError if self._has_events else httpx2.StreamError
                    raise kind(too_large(self._limit))
            yield self._repair(buffer.finish())
        finally:
            self.on_end()

    async def aclose(self) -> None:
        await self._stream.aclose()


@asynccontextmanager
async def http_streams(
    server: ServerConfig,
    transport: str,
    limit: int,
    on_end: Callable[[str], None],
    pace: Pace | None = None,
    cookies: CookieJar | None = None,
    access_token: Callable[[], str] = str,
) -> AsyncIterator[Streams]:
    """`on_end` is told why, if the transport can carry nothing more. `access_token` gives the current one."""
    is_open = False

    def end(cause: str) -> None:
        if is_open:
            on_end(cause)

    async def on_request(request: httpx2.Request) -> None:
        fill_in(request)
        if token := access_token():  # The SDK sends nothing to another origin than the server's.
            request.headers["Authorization"] = f"Bearer {token}"
        if request.method == "DELETE":  # it ends the session, and a hung server would never answer it
            request.extensions["timeout"] = httpx2.Timeout(GOODBYE_SECONDS).as_dict()

    async def on_response(response: httpx2.Response) -> None:
        response.stream = body = _Body(response, limit, pace)
        method = response.request.method
        if transport == "sse" and method == "GET" and response.is_success:
            body.on_end = lambda: end("closed its event stream")
        if not response.is_error:
            return
        if transport == "sse":
            end(str(HttpFailure(response.status_code)))
            raise ErrorStatus(HttpFailure(response.status_code, challenge=_challenge(response)))
        if method == "POST" and await _asks_for_reply(response.request):
            raise ErrorStatus(await _failure(response))

    client = httpx2.AsyncClient(
        verify=await asyncio.to_thread(tls_context),
        cookies=cookies,
        headers={"Accept-Encoding": "identity", **server.headers},
        timeout=httpx2.Timeout(CONNECT_SECONDS, read=None, pool=None),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64),
        event_hooks={"request": [on_request], "response": [on_response]},
    )
    async with (_sse if transport == "sse" else _streamable)(server.url, client, limit) as streams:
        is_open = True
        try:
            yield streams
        finally:
            is_open = False


@cache
def tls_context() -> ssl.SSLContext:
    """Returns the one TLS context, as loading the certificates blocks and takes a megabyte."""
    return httpx2.create_ssl_context()


@asynccontextmanager
async def _streamable(url: str, client: httpx2.AsyncClient, limit: int) -> AsyncIterator[Streams]:
    connect = streamable_http_client(
        url, http_client=client, max_sse_event_size=limit, keep_open_on_network_error=True
    )
    async with client, connect as streams:
        yield streams


@asynccontextmanager
async def _sse(url: str, client: httpx2.AsyncClient, limit: int) -> AsyncIterator[Streams]:
    connect: AbstractAsyncContextManager[Streams] = sse_client(
        url, httpx_client_factory=lambda *_, **__: client, max_sse_event_size=limit
    )
    try:
        async with asyncio.timeout(ENDPOINT_SECONDS) as deadline, connect as streams:
            deadline.reschedule(None)
            yield streams
    except TimeoutError:
        if not deadline.expired():
            raise
        raise UnusableReply("its event stream names no endpoint; check its url and type") from None


async def _asks_for_reply(request: httpx2.Request) -> bool:
    return (
        isinstance(request.stream, CallBody) or {"id", "method"} <= json.loads(await request.aread()).keys()
    )


async def _failure(response: httpx2.Response) -> ServerError:
    status = response.status_code
    with suppress(ValueError, LookupError, TypeError, RecursionError, httpx2.HTTPError, httpx2.StreamError):
        error = json.loads(await response.aread())["error"]
        if isinstance(error["code"], int) and isinstance(error["message"], str):
            # An error of our own credentials is no answer to the caller's request.
            is_for_caller = status not in (401, 403, 407)
            if is_for_caller:
                return Answered(error, status)
            return HttpFailure(status, error["message"][:200], _challenge(response))
    return HttpFailure(status, challenge=_challenge(response))


def _challenge(response: httpx2.Response) -> str:
    return str(response.headers.get("www-authenticate", ""))
