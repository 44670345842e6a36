"""Relays a backend's reply to the master: a stream as it comes, a body whole, and an error reshaped."""

import re
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Protocol

import aiohttp
import msgspec

from hostler_common.apis.base import JSON, NDJSON, SSE, Api, ApiRoute, Task
from hostler_common.apis.registry import ROUTES
from hostler_common.errors import UnsupportedRoute
from hostler_common.rpc.route_pb2 import Reply
from hostler_common.tasks import in_thread_if_large
from hostler_node.engines.refusals import overflow_in
from hostler_node.inference.context_limit import too_long
from hostler_node.inference.continuation import Continuation
from hostler_node.scheduling.lease import BackendLease
from hostler_node.wire.exchange import Exchange

_STREAM_TYPES = (SSE, NDJSON)
_RETRY_HEADERS = ("retry-after", "retry-after-ms")
# How servers word a 404 for a path. Any other that is JSON is about something that the request names.
_NO_SUCH_ROUTE = re.compile(
    rb'(?i)"(detail|message|error)": ?"(404:? )?(page |file )?not found\.?"|\A\s*(?!\s*\{)'
)

Resend = Callable[[], Awaitable["Answer"]]


class Rewriter(Protocol):
    # These are the content types of what it makes of a stream and of a body, if they are not the backend's.
    stream_type: str | None
    body_type: str | None
    is_done: bool  # It needs no more of the stream.

    def body(self, data: bytes) -> bytes: ...

    def feed(self, chunk: bytes) -> bytes: ...

    def finish(self) -> bytes: ...


class Answer:
    """Owns a backend's response, in a `with` block. Leaving early hangs up, which stops its work."""

    def __init__(
        self,
        exchange: Exchange,
        api: Api,
        lease: BackendLease,
        route: ApiRoute,
        response: aiohttp.ClientResponse,
        limit: int,
        running_counts: str,
    ) -> None:
        """`route` is the engine's. `running_counts` is the member with its counts so far, if any."""
        self.status = response.status
        self._exchange = exchange
        self._api = api
        self._lease = lease
        self.route = route
        self._endpoint = lease.backend.endpoint_for(route)
        self._response = response
        self._limit = limit
        self._content_type = response.headers.get("Content-Type", JSON)
        self._running_counts = running_counts
        self._body: bytes | None = None
        self._continuation: tuple[Continuation, Resend] | None = None

    def __enter__(self) -> "Answer":
        return self

    def __exit__(self, *_: object) -> None:
        self._response.release()

    async def read(self) -> bytes:
        """Returns the whole body. Once it has been read, it can be had again, also after the block."""
        if self._body is None:
            self._body = await self._read_all()
        return self._body

    async def _read_all(self) -> bytes:
        data = await self._endpoint.read_all(self._response, self._limit)
        self._lease.cache_use.note_reply(data)
        return data

    @property
    def is_stream(self) -> bool:
        return self.status == 200 and self._content_type.startswith(_STREAM_TYPES)

    def continue_if_cut(self, continuation: Continuation, resend: Resend) -> None:
        self._continuation = continuation, resend

    async def relay(self, rewriter: Rewriter) -> None:
        if self.status >= 400:
            await self.relay_error()
        elif self.is_stream:
            await self._relay_stream(rewriter)
        else:
            await self.relay_body(rewriter.body, rewriter.body_type)

    async def relay_body(self, rewrite: Callable[[bytes], bytes], content_type: str | None = None) -> None:
        data = await self._read_all()
        self._lease.stay()
        data = await in_thread_if_large(partial(rewrite, data), len(data))
        await self._exchange.send(data, self._head(content_type or self._content_type), end=True)

    async def lacks_route(self) -> bool:
        return self.status == 405 or (self.status == 404 and bool(_NO_SUCH_ROUTE.search(await self.read())))

    async def relay_error(self) -> None:
        request, backend, data = self._exchange.request, self._lease.backend, await self.read()
        _, asked = ROUTES[request.infer.path]
        self._lease.stay()
        if fault := backend.own_fault(self.status, data):
            raise fault
        if await self.lacks_route():
            lacking = f"{self._endpoint.program}, which does not serve {self.route.path}"
            raise UnsupportedRoute(f"{request.public_id} runs on {lacking}")
        # OpenAI's clients know each engine's own wording of this for a chat.
        is_prompt = asked.task in (Task.COMPLETION, None)
        if (asked is not self.route or not is_prompt) and (overflow := overflow_in(data)):
            raise too_long(overflow, is_prompt=is_prompt)
        is_mistake = self.status == 500 and backend.callers_mistakes.search(data)
        reply = Reply(status=400 if is_mistake else self.status, content_type=JSON)
        self._copy_headers(reply, _RETRY_HEADERS)
        await self._exchange.send(self._error_body(data, reply.status), reply, end=True)

    async def _relay_stream(self, rewriter: Rewriter) -> None:
        exchange, endpoint, response = self._exchange, self._endpoint, self._response
        last_event = self._api.last_event
        is_framed = "Transfer-Encoding" in response.headers or "Content-Length" in response.headers
        complete = is_framed or rewriter.stream_type is not None  # A translator finds a cut stream itself.
        # The head waits for the first line. Until then the master may still move the request.
        head: Reply | None = self._head(rewriter.stream_type or self._content_type)
        while not rewriter.is_done and (chunk := await self._read_some()):
            if lines := rewriter.feed(chunk):
                complete = complete or last_event.search(lines) is not None
                if head is not None:
                    self._lease.stay()
                await exchange.send(lines, head)
                head = None
        rest = rewriter.finish()
        if not complete and not last_event.search(rest):
            raise endpoint.lost()
        self._lease.stay()
        await exchange.send(rest, head, end=True)

    async def _read_some(self) -> bytes:
        if self._continuation is None:
            chunk = await self._endpoint.read_some(self._response)
            self._lease.cache_use.note_reply(chunk)
            return chunk
        continuation, resend = self._continuation
        while True:
            if continuation.is_cut:
                self._response.release()
                self._response = (await resend())._response
                if (status := self._response.status) != 200:
                    raise self._endpoint.unexpected(status, await self.read())
            chunk = await self._endpoint.read_some(self._response)
            self._lease.cache_use.note_reply(chunk)
            lines = continuation.feed(chunk)
            if not (chunk or continuation.is_cut):
                self._continuation = None
            if lines or self._continuation is None:
                return lines

    def _head(self, content_type: str) -> Reply:
        reply = Reply(status=self.status, content_type=content_type, running_counts=self._running_counts)
        self._copy_headers(reply, self._api.reply_headers)
        return reply

    def _copy_headers(self, reply: Reply, names: Iterable[str]) -> None:
        for name in names:
            if (value := self._response.headers.get(name)) and value.isascii() and value.isprintable():
                reply.headers[name] = value

    def _error_body(self, data: bytes, status: int) -> bytes:
        """Returns a backend's error without secrets, in the shape that the route's clients read."""
        redactor, request = self._endpoint.redactor, self._exchange.request
        error: Any
        try:
            error = redactor.json(msgspec.json.decode(data))
        except (ValueError, RecursionError):
            error = {"detail": redactor.text(data.decode(errors="replace"))[:1000]}
        error = self._api.engine_error(error, status, self._endpoint.program)
        if isinstance(error, dict) and "model" in error:
            error["model"] = request.public_id
        return msgspec.json.encode(error)
