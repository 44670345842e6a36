"""Keeps a request from outliving its caller, or its own failure, inside KoboldCpp.

When generating throws, KoboldCpp answers 200: with `null`, or with a stream that is empty and never closed.
And it notices a hang-up only on a stream.
"""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec

from hostler_common.apis.base import ApiRoute, Task
from hostler_common.errors import BadRequest, Phase, RequestError
from hostler_common.tasks import Tasks
from hostler_node.engines.base import BackendRequest, KeepLoaded
from hostler_node.engines.endpoint import PROBE_SECONDS, Endpoint

POLL_SECONDS = 0.5
IDLE_POLLS = 2  # with one, its whole reply might just be on its way


class _Request(msgspec.Struct):
    prompt: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    stream: bool | None = None


class _Load(msgspec.Struct):
    idle: int = 0
    queue: int = 0


def own_fields(route: ApiRoute, body: bytes) -> dict[str, Any]:
    if route.task is not Task.COMPLETION:
        return {}
    try:
        request, fields = msgspec.json.decode(body, type=_Request), {}
        if route.takes_prompt and request.prompt and memoryview(request.prompt)[0] != ord('"'):
            # OpenAI's API takes a list of prompts, and LangChain sends a single one that way.
            (fields["prompt"],) = msgspec.json.decode(request.prompt, type=tuple[str])
    except ValueError as error:
        raise BadRequest("KoboldCpp takes one prompt, as text; send each in a request of its own") from error
    if not (request.stream or route.always_streams):
        fields["genkey"] = secrets.token_hex(8)  # so that an abort stops this request and no other
    return fields


class Generations:
    """Owns the tasks that watch one KoboldCpp's requests, until `close`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._tasks = Tasks()

    async def send(
        self, request: BackendRequest, headers: Mapping[str, str], keep: KeepLoaded
    ) -> aiohttp.ClientResponse:
        genkey = request.own_fields.get("genkey", "")
        opening = self._endpoint.open("POST", request.route.path, request.body, headers)
        response = await (
            self._abort_if_left(asyncio.ensure_future(opening), genkey, keep) if genkey else opening
        )
        if response.status == 200 and response.content_length == len(b"null"):
            response.release()
            raise _threw()
        if response.content_length is None:
            self._tasks.spawn(self._end_if_forsaken(response))
        return response

    async def close(self) -> None:
        await self._tasks.close()

    async def _abort_if_left(
        self, opening: asyncio.Future[aiohttp.ClientResponse], genkey: str, keep: KeepLoaded
    ) -> aiohttp.ClientResponse:
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            release = keep()
            self._tasks.spawn(self._abort(opening, genkey)).add_done_callback(
                lambda _: _let_go(opening, release)
            )
            raise

    async def _abort(self, opening: asyncio.Future[aiohttp.ClientResponse], genkey: str) -> None:
        """Asks until the reply comes, as the request may not have had its turn yet."""
        while not opening.done():
            await self._ask("POST", "/api/extra/abort", msgspec.json.encode({"genkey": genkey}))
            await asyncio.wait([opening], timeout=POLL_SECONDS)

    async def _end_if_forsaken(self, response: aiohttp.ClientResponse) -> None:
        idle_polls = 0
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if response.closed or response.content.total_bytes:
                return
            if idle_polls == IDLE_POLLS:
                response.content.set_exception(_threw())
                return
            try:
                load = msgspec.json.decode(await self._ask("GET", "/api/extra/perf", None), type=_Load)
            except ValueError:
                load = _Load()
            idle_polls = idle_polls + 1 if load.idle and not load.queue else 0

    async def _ask(self, method: str, path: str, body: bytes | None) -> bytes:
        with suppress(RequestError, TimeoutError):
            async with asyncio.timeout(PROBE_SECONDS):
                return (await self._endpoint.fetch(method, path, body, 64 * 1024))[1]
        return b""


def _let_go(opening: asyncio.Future[aiohttp.ClientResponse], release: Callable[[], None]) -> None:
    if not opening.cancel() and not opening.cancelled() and opening.exception() is None:
        opening.result().release()
    release()


def _threw() -> BadRequest:
    message = "KoboldCpp could not use one of the request's fields; check their types"
    return BadRequest(f"{message}, or see `hostler logs` for the cause", phase=Phase.RUNNING)
