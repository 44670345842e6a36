"""One client's HTTP request: reading it within limits, answering it, and noticing a hang-up."""

import asyncio
import io
import itertools
import re
import secrets
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote

import msgspec
from starlette.types import Message, Receive, Scope, Send

from hostler_common.apis.base import JSON, NDJSON, SSE
from hostler_common.apis.mcp import NULL_ID
from hostler_common.apis.registry import api_at
from hostler_common.apis.responses import without_response_id
from hostler_common.config.credentials import without_keys
from hostler_common.config.settings import Limits
from hostler_common.errors import (
    BadRequest,
    DeadlineExceeded,
    RequestError,
    SlowRequest,
    TooLarge,
    UnsupportedEncoding,
)
from hostler_common.json_depth import require_few_values, require_shallow
from hostler_common.lines import EDGE_BYTES
from hostler_common.rpc.body_budget import BodyBudget, HeldBody
from hostler_common.tasks import in_thread_if_large
from hostler_master.accounts.caller import ANONYMOUS, Caller
from hostler_master.http.error_headers import error_headers, error_status
from hostler_master.http.slow_requests import SlowRequests
from hostler_master.routing.record import CLIENT_LEFT, RequestRecord, message_of

T = TypeVar("T")


MAX_RECORDED_PATH = 200
MIN_UPLOAD_BYTES_PER_SECOND = 50_000
WRITE_BYTES = 256 * 1024
BODY_HAS_ARRIVED = "hostler.body_has_arrived"  # the listener puts this in a request's scope

_UNCOMPRESSED = (b"", b"identity", b"utf-8", b"utf8")  # Some clients name their character set there.
_SSE_KEEPALIVE = b": keepalive\n\n"
_GIVEN_ID = re.compile(rb"[\w.:-]{1,64}")
_ID_PREFIX = secrets.token_hex(4)
_ids = itertools.count(1)
UNBUFFERED = [(b"cache-control", b"no-cache, no-transform"), (b"x-accel-buffering", b"no")]


class HttpRequest:
    """Owns one request's connection, its share of the body budget, and its record.

    The gate makes it, hands it to a route, and always closes it.
    """

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        limits: Limits,
        budget: BodyBudget,
        slow_requests: SlowRequests,
    ) -> None:
        self.scope = scope
        self.path: str = scope["path"]
        self.headers = _header_map(scope["headers"])
        self.api = api_at(self.path, self.headers)
        given = self.headers.get(b"x-request-id")
        request_id = (
            given.decode() if given and _GIVEN_ID.fullmatch(given) else f"{_ID_PREFIX}-{next(_ids):x}"
        )
        shown_path = without_response_id(without_keys(self.path))[:MAX_RECORDED_PATH]
        self.record = RequestRecord(request_id, scope["method"], shown_path, time.monotonic())
        self.caller = ANONYMOUS
        self.rpc_id: msgspec.Raw = NULL_ID
        self.status = 0
        self.stream_type: str | None = None  # set while the client expects a stream that has not begun
        self.content_type = ""
        self.interruption: RequestError | None = None
        self.hung_up = False
        self.has_sent_last_event = False  # a client may leave at that, ahead of the body's end
        self.failed_status = 0  # of an error that came after the reply's own status had been sent
        self.outlives_client = False
        self.outlives_key = False
        self._receive = receive
        self._send = send
        self.limits = limits
        self._budget = budget
        self._slow_requests = slow_requests
        self._held = HeldBody()
        self._opening, self._tail = b"", b"\n\n"  # the first and the last bytes of the reply
        self._watcher: asyncio.Task[None] | None = None

    def admit(self, caller: Caller, budget: BodyBudget) -> None:
        self.caller, self._budget, self._held.key = caller, budget, caller.name

    def hold(self, size: int) -> None:
        """Counts bytes against the memory budget until the request ends."""
        self._budget.take(self._held, size)

    def query(self) -> Sequence[tuple[str, str]]:
        return _parse_query(self.scope["query_string"])

    async def read_body(self, limit: int, setting: str) -> bytes:
        """Reads the body. The limit holds both before and after it is decompressed."""
        body = await self._read_as_sent(limit, setting)
        coding = self.headers.get(b"content-encoding", b"").lower()
        if not body or coding in _UNCOMPRESSED:
            return body
        if coding in (b"gzip", b"x-gzip"):
            return await self._gunzip(body, limit, setting)
        raise UnsupportedEncoding(
            "the body's Content-Encoding is not supported; send it as gzip, or as it is"
        )

    async def _gunzip(self, packed: bytes, limit: int, setting: str) -> bytes:
        """Decompresses a body to at most the size that its gzip trailer declares, which it reserves."""
        size = min(int.from_bytes(packed[-4:], "little"), limit)
        self.hold(size)
        inflater = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
        with suppress(zlib.error):
            body = await asyncio.to_thread(inflater.decompress, packed, size + 1)
            if len(body) > limit:
                raise _too_large(limit, setting)
            if inflater.eof and not inflater.unused_data:
                return body
        raise BadRequest("the body's Content-Encoding is gzip, but it is not one whole gzip stream")

    async def _read_as_sent(self, limit: int, setting: str) -> bytes:
        if BODY_HAS_ARRIVED in self.scope:  # as most have, and then there is no wait to put a timer on
            whole = await self._next_piece()
            if len(whole["body"]) > limit:
                raise _too_large(limit, setting)
            return bytes(whole["body"])
        body = io.BytesIO()  # it grows in place, where joining chunks would hold the body twice
        length = self.headers.get(b"content-length", b"")
        size = declared = int(length) if length.isdigit() else 0
        start = asyncio.get_running_loop().time() + self.limits.read_timeout
        try:
            async with asyncio.timeout_at(start) as deadline:
                while size <= limit:
                    message = await self._next_piece()
                    body.write(message["body"])
                    size = max(declared, self._held.size)
                    if not message.get("more_body") and size <= limit:
                        return body.getvalue()
                    silence = asyncio.get_running_loop().time() + self.limits.read_timeout
                    deadline.reschedule(min(silence, start + self._held.size / MIN_UPLOAD_BYTES_PER_SECOND))
        except TimeoutError:
            raise SlowRequest("the body arrived too slowly (limits.read_timeout)") from None
        raise _too_large(limit, setting)

    async def parse(
        self,
        body: bytes,
        parser: Callable[[bytes], T],
        bound: Callable[[bytes], None] = require_few_values,
        *,
        checks_depth: bool = True,
    ) -> T:
        """Parses JSON within the limits. `bound` refuses a body that would take too much memory to build."""

        def parse() -> T:
            if checks_depth:
                require_shallow(body)
            bound(body)
            return parser(body)

        return await in_thread_if_large(parse, len(body))

    def watch(self, seconds: float | None = None) -> None:
        """Cancels the current task if the client leaves from now on, or the request runs past `seconds`."""
        task = asyncio.current_task()
        assert task is not None

        def begin() -> None:
            self._watcher = asyncio.create_task(self._watch(task, seconds))

        self._slow_requests.add(self, begin)

    def close(self) -> None:
        self._stop_watching()
        self._budget.give_back(self._held)
        has_left = self.hung_up and not self.has_sent_last_event
        self.record.status = self.failed_status or (CLIENT_LEFT if has_left else self.status)
        self.record.seconds = time.monotonic() - self.record.began
        self.record.ended_at = time.time()

    async def respond(
        self,
        status: int,
        body: bytes,
        content_type: str = JSON,
        headers: Iterable[tuple[bytes, bytes]] = (),
    ) -> None:
        self._hold_reply(body)
        await self.start(status, content_type, [(b"content-length", b"%d" % len(body)), *headers])
        await self._write_to_end(body)

    async def end_stream(self, last_event: bytes) -> None:
        self._hold_reply(last_event)
        self.has_sent_last_event = True
        await self._write_to_end(last_event)

    async def start(
        self, status: int, content_type: str, headers: Iterable[tuple[bytes, bytes]] = UNBUFFERED
    ) -> None:
        self.status, self.content_type = status, content_type
        sent = [
            (b"content-type", content_type.encode()),
            *((name, self.record.request_id.encode()) for name in self.api.request_id_headers),
            *headers,
        ]
        if self.record.attempts and self.stream_type is None:  # after a keepalive, the request may yet move
            sent += _timing_headers(self.record)
        await self._send({"type": "http.response.start", "status": status, "headers": sent})

    async def write(self, data: bytes, *, end: bool = False) -> None:
        self._tail = data[-EDGE_BYTES:] or self._tail
        if not self._opening and data != _SSE_KEEPALIVE:
            self._opening = data[:EDGE_BYTES]
        await self._send({"type": "http.response.body", "body": data, "more_body": not end})
        if end:
            self._stop_watching()

    def error_body(self, error: RequestError) -> bytes:
        return msgspec.json.encode(self.api.error(error, self.rpc_id))

    async def refuse(self, error: RequestError) -> None:
        self.record.error, self.record.message, self.stream_type = error.code, message_of(error), None
        body = self.error_body(error)
        self._budget.give_back(self._held)  # The client may be slow to read the refusal.
        if self.status:
            await self.end_with_error(error.status, body)
        else:
            status = error_status(error, self.headers.get(b"user-agent", b""))
            await self.respond(status, body, headers=error_headers(error))

    async def end_with_error(self, status: int, body: bytes) -> None:
        """Ends a stream with an error event. Any other reply is left unfinished, so its connection drops."""
        self.failed_status = status
        is_sse = self.content_type.startswith(SSE)
        if is_sse or self.content_type.startswith(NDJSON):
            at_boundary = self._tail.endswith((b"\n\n", b"\r\n\r\n") if is_sse else (b"\n", b" "))
            gap = b"" if at_boundary else b"\n\n" if is_sse else b"\n"
            event = self.api.error_event(body, is_sse=is_sse, sent=self._opening + self._tail)
            await self.write(gap + event, end=True)

    async def _next_piece(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self.hung_up = True
            raise asyncio.CancelledError
        self.hold(len(message["body"]))
        return message

    async def _write_to_end(self, body: bytes) -> None:
        """Writes in pieces, so that the request holds its reply until the client has taken it."""
        self._stop_watching()
        for start in range(0, len(body) or 1, WRITE_BYTES):
            await self.write(body[start : start + WRITE_BYTES], end=start + WRITE_BYTES >= len(body))

    def _hold_reply(self, body: bytes) -> None:
        if len(body) > WRITE_BYTES:
            self._budget.take_for_reply(self._held, len(body))

    async def _watch(self, task: asyncio.Task[Any], seconds: float | None) -> None:
        limits = self.limits
        while (self.outlives_client or not self.hung_up) and self.interruption is None:
            try:
                async with asyncio.timeout(min(limits.keepalive, seconds or limits.keepalive)):
                    if self.hung_up:
                        await asyncio.Event().wait()  # Only the deadline is left to watch.
                    self.hung_up = (await self._receive())["type"] == "http.disconnect"
            except TimeoutError:
                now = time.monotonic()
                if seconds is not None and now - self.record.began > seconds:
                    self.interruption = DeadlineExceeded(f"the request did not finish within {seconds:g} s")
                elif self.stream_type is not None and now - self.record.began >= limits.keepalive:
                    await self._keep_alive(self.stream_type)
        task.cancel()

    async def _keep_alive(self, stream_type: str) -> None:
        if not self.status:
            await self.start(200, stream_type)
        # A blank line would be a parse error in NDJSON, but a space before the first object is not.
        await self.write(_SSE_KEEPALIVE if stream_type == SSE else b" ")

    def _stop_watching(self) -> None:
        self._slow_requests.discard(self)
        if self._watcher is not None:
            self._watcher.cancel()
            self._watcher = None


def _too_large(limit: int, setting: str) -> TooLarge:
    return TooLarge(f"the body is over {f'limits.{setting}' if setting else 'its limit'} ({limit} bytes)")


def _timing_headers(record: RequestRecord) -> list[tuple[bytes, bytes]]:
    (queue, load), total = record.waits(), time.monotonic() - record.began
    timing = b"queue;dur=%d, load;dur=%d, total;dur=%.1f" % (queue * 1000, load * 1000, total * 1000)
    return [(b"x-hostler-node", _header_value(record.node)), (b"server-timing", timing)]


@lru_cache(4096)
def _header_value(node_id: str) -> bytes:
    return quote(node_id, safe="@:").encode()  # a node ID may have letters outside ASCII


@lru_cache(64)  # an MCP client sends the same query with every call
def _parse_query(query: bytes) -> Sequence[tuple[str, str]]:
    try:
        return tuple(parse_qsl(query.decode(errors="replace"), max_num_fields=100))
    except ValueError:
        raise BadRequest("the query has more than 100 parameters") from None


def _header_map(pairs: list[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    headers = dict(pairs)
    if len(headers) != len(pairs):  # join repeats, so that a doubled key or MCP header matches nothing
        headers = {}
        for name, value in pairs:
            headers[name] = headers[name] + b", " + value if name in headers else value
    return headers
