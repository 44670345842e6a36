"""Serves ordinary FastAPI routes behind the gate, with its limits, its error bodies and its log."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import Message, Send

from hostler_common.apis.base import JSON
from hostler_common.config.settings import Limits
from hostler_common.errors import BadRequest, NotFound, StoreError
from hostler_common.text import require_whole_characters
from hostler_master.accounts.caller import Caller
from hostler_master.accounts.idempotency import Idempotency
from hostler_master.http import idempotency_key
from hostler_master.http.access import ADMIN_RIGHTS, Right
from hostler_master.http.request import UNBUFFERED, HttpRequest
from hostler_master.http.routes import Route, RouteTable
from hostler_master.routing.record import RequestRecord


async def _caller(request: Request) -> Caller:
    http: HttpRequest = request.state.http
    return http.caller


async def _record(request: Request) -> RequestRecord:
    http: HttpRequest = request.state.http
    return http.record


CallerOf = Annotated[Caller, Depends(_caller)]
RecordOf = Annotated[RequestRecord, Depends(_record)]


def add_routers(
    table: RouteTable,
    routers: Iterable[tuple[APIRouter, Right]],
    limits: Limits,
    idempotency: Idempotency | None = None,
) -> None:
    """Serves the routers from one FastAPI app, each behind the right that is paired with it.

    A route takes a CallerOf or a RecordOf parameter to have those, and refuses by raising a RequestError.
    """
    app = FastAPI(openapi_url=None, redirect_slashes=False, dependencies=[Depends(_require_checked_route)])
    for kind in (RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _leave_to_the_gate)
    for router, right in routers:
        app.include_router(router)
        for route in router.routes:
            assert isinstance(route, APIRoute) and route.methods
            for method in sorted(route.methods):
                once = idempotency if right in ADMIN_RIGHTS and method != "GET" else None
                table.add(
                    Route(method, route.path, right, partial(_serve, app, limits, once, route.endpoint))
                )


async def _require_checked_route(request: Request) -> None:
    """Refuses a request that FastAPI has matched to another route than the one whose right was checked."""
    if request.scope["endpoint"] != request.state.endpoint:
        raise NotFound("there is no such route")


async def _serve(
    app: FastAPI, limits: Limits, once: Idempotency | None, endpoint: object, http: HttpRequest
) -> None:
    body = await http.parse(await http.read_body(limits.control_bytes, "max_control_body_mb"), _checked)
    http.outlives_key = True  # It may be the very request that revokes its key.
    # After the body, `receive` waits for ever: a hang-up cancels this task instead.
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    # Always JSON, so that a plain `curl -d` works. The gate has already turned web forms away.
    headers = [*{**http.headers, b"content-type": JSON.encode()}.items()]
    method = "GET" if http.record.method == "HEAD" else http.record.method  # the listener drops the body
    scope = {
        **http.scope,
        "method": method,
        "headers": headers,
        "state": {"http": http, "endpoint": endpoint},
    }
    run = partial(app, scope, incoming.get)
    if once is not None and idempotency_key.HEADER in http.headers:
        await _run_once(once, http, body, run)
    else:
        await run(partial(_send, http))


async def _run_once(
    once: Idempotency, http: HttpRequest, body: bytes, run: Callable[[Send], Awaitable[None]]
) -> None:
    request = [http.record.method.encode(), http.scope["raw_path"], http.scope["query_string"], body]
    claim = await idempotency_key.claim_for(http, request)
    try:
        await once.begin(claim)
    except StoreError:
        # A change that does harm if it is made twice needs the store too. The others must not wait for it.
        return await run(partial(_send, http))
    if claim.earlier_reply is not None:
        for message in msgspec.msgpack.decode(claim.earlier_reply):
            await _send(http, message)
        return None
    messages: list[Message] = []

    async def save_then_send(message: Message) -> None:
        messages.append(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            await once.save(claim, msgspec.msgpack.encode(messages))
            for each in messages:
                await _send(http, each)

    async with once.running(claim):
        return await run(save_then_send)


def _checked(body: bytes) -> bytes:
    """Refuses half of a surrogate pair, which Python's parser takes but no reply, store or node could."""
    try:
        require_whole_characters(json.loads(body))
    except UnicodeEncodeError:
        raise BadRequest("the body has half of a surrogate pair, such as \\ud83d; send whole ones") from None
    except ValueError:
        pass  # FastAPI says what is wrong, if the route reads its body
    return body


async def _send(http: HttpRequest, message: Message) -> None:
    if message["type"] == "http.response.body":
        await http.write(message.get("body", b""), end=not message.get("more_body"))
        return
    given = dict(message["headers"])
    headers = [(name, value) for name, value in message["headers"] if name != b"content-type"]
    if b"content-length" not in given:  # a stream, which must end if its client leaves or stalls
        http.watch()
        headers += [(name, value) for name, value in UNBUFFERED if name not in given]
    await http.start(message["status"], given.get(b"content-type", b"").decode() or JSON, headers)


async def _leave_to_the_gate(_: Request, error: Exception) -> Response:
    """Raises in place of answering, so that the gate renders every error."""
    if isinstance(error, RequestValidationError):
        faults = (
            f"{'.'.join(map(str, fault['loc']))[:100]}: {fault['msg'].removeprefix('Value error, ')}"
            for fault in error.errors()[:5]
        )
        raise BadRequest("; ".join(faults))
    if isinstance(error, HTTPException):
        raise (NotFound if error.status_code == 404 else BadRequest)(error.detail)
    raise error
