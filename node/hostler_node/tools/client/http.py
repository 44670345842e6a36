"""Carries the MCP SDK's messages to a Streamable HTTP server, with our own limits on sizes and time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.streamable_http import streamable_http_client

from hostler_node.models.mcp_servers import Definition
from hostler_node.system.pacing import LoopShare
from hostler_node.tools.client.session import Streams, too_large
from hostler_node.wire.exact_json import well_formed

GOODBYE_SECONDS = 2
LINE_SECONDS = 0.00005  # about what the SDK spends on each line of an event stream


class _Body(httpx2.AsyncByteStream):
    """Bounds, mends and paces a reply on its way to the SDK."""

    def __init__(self, response: httpx2.Response, limit: int, share: LoopShare) -> None:
        self._stream: Any = response.stream
        self._limit = limit
        self._share = share
        is_text = response.headers.get("content-encoding", "identity") == "identity"
        self._mend = well_formed if is_text else bytes
        self._has_events = response.headers.get("content-type", "").startswith("text/event-stream")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held = bytearray()  # mending needs whole lines, as a chunk may end inside a character
        async for chunk in self._stream:
            held += chunk
            if self._has_events and (end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1):
                lines = bytes(held[: len(held) - len(chunk) + end])
                del held[: len(lines)]
                yield self._mend(lines)
                self._share.spend(LINE_SECONDS * chunk.count(b"\n"))
                await asyncio.sleep(self._share.delay())
            if len(held) > self._limit:
                raise (httpx2.SSEError if self._has_events else httpx2.StreamError)(too_large(self._limit))
        yield self._mend(bytes(held))

    async def aclose(self) -> None:
        await self._stream.aclose()


@asynccontextmanager
async def http_streams(definition: Definition, limit: int) -> AsyncIterator[Streams]:
    share = LoopShare()

    async def on_request(request: httpx2.Request) -> None:
        if request.method == "DELETE":  # it ends the session, and a hung server would never answer it
            request.extensions["timeout"] = httpx2.Timeout(GOODBYE_SECONDS).as_dict()

    async def on_response(response: httpx2.Response) -> None:
        response.stream = _Body(response, limit, share)

    client = await asyncio.to_thread(  # loading the certificates blocks
        httpx2.AsyncClient,
        headers={"Accept-Encoding": "identity", **(definition.headers or {})},
        timeout=httpx2.Timeout(10, read=None, pool=None),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64),
        event_hooks={"request": [on_request], "response": [on_response]},
    )
    connect = streamable_http_client(
        definition.url or "", http_client=client, max_sse_event_size=limit, keep_open_on_network_error=True
    )
    async with client, connect as streams:
        yield streams
