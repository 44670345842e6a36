"""Relays one inference request to a model's backend, and its reply back."""

import re
from typing import Any

import aiohttp
import msgspec

from hostler_common.api_paths import (
    CHAT,
    EMBEDDING_PATHS,
    GENERATION_PATHS,
    KOBOLD_STREAM,
    OLLAMA_PATHS,
    RERANK_PATHS,
)
from hostler_common.errors import BackendUnreachable, BadRequest, Phase, UnsupportedRoute
from hostler_common.route_pb2 import Reply
from hostler_node.engines.by_name import ENGINES
from hostler_node.engines.endpoint import Endpoint
from hostler_node.inference.model_field import ReplyRewriter, rewrite_request
from hostler_node.models.gguf import Purpose
from hostler_node.models.model import Model
from hostler_node.scheduling.hold import Hold
from hostler_node.scheduling.queues import Sender
from hostler_node.scheduling.runner import Runner
from hostler_node.wire.exchange import JSON, Exchange

_PURPOSES = {
    **dict.fromkeys(GENERATION_PATHS, Purpose.COMPLETION),
    **dict.fromkeys(EMBEDDING_PATHS, Purpose.EMBEDDING),
    **dict.fromkeys(RERANK_PATHS, Purpose.RERANK),
}
_MAIN_PATHS = {Purpose.COMPLETION: CHAT, Purpose.EMBEDDING: "/v1/embeddings", Purpose.RERANK: "/v1/rerank"}
_STREAM_TYPES = ("text/event-stream", "application/x-ndjson")

# KoboldCpp's streams have no framing, so only its last event tells an end from a crash.
_LAST_EVENT = re.compile(
    rb'^data: ?\[DONE\]|"done": ?true|"type": ?"(message_stop|response\.(completed|incomplete|failed))"', re.M
)
_LAST_KOBOLD_EVENT = re.compile(rb'"finish_reason": ?"(?!null)|^data: ?\[DONE\]', re.M)


async def relay(exchange: Exchange, model: Model, runner: Runner, limit: int) -> None:
    request, policy = exchange.request, model.policy
    path, public_id = request.path, request.public_id
    if not model.weights:
        raise UnsupportedRoute(f"{public_id} has no weights and serves tools only; use /router/mcp")
    engine = ENGINES[model.engine.kind]
    if reason := engine.lacks(model.engine, path):
        raise UnsupportedRoute(f"{public_id} does not serve {path}: {reason}")
    purpose = _PURPOSES.get(path)
    if purpose and model.serves.get(purpose) is False:
        raise _wrong_purpose(public_id, path, model, purpose)
    name, own_fields = engine.model_name(model.engine), engine.own_fields(path, exchange.body)
    must_name = name != public_id if request.names_model else engine.needs_model_name
    exchange.body = body = rewrite_request(
        exchange.body,
        name if must_name else None,
        policy.template_kwargs if path == CHAT else {},
        policy.client_kwargs_win,
        ask_for_usage=request.may_ask_for_usage and not engine.streams_usage_unasked,
        own_fields=own_fields,
    )
    headers = {**request.headers, "X-Request-Id": request.request_id}
    takes_slot, sender = engine.takes_slot(model.engine, path), Sender(request.caller, request.priority)
    hold = await runner.hold(model.engine, exchange.trailer, len(body), takes_slot=takes_slot, sender=sender)
    with hold as backend:
        hold.phase = Phase.RUNNING
        endpoint = backend.endpoint_for(path)
        try:
            response = await backend.send(path, body, headers, own_fields, lambda: hold.share().release)
        except BackendUnreachable as error:
            raise runner.report_dead(backend) from error
        try:
            await _relay_reply(exchange, hold, endpoint, response, limit)
        finally:
            response.release()


def _wrong_purpose(public_id: str, path: str, model: Model, wanted: Purpose) -> BadRequest:
    routes = " or ".join(_MAIN_PATHS[purpose] for purpose, serves in model.serves.items() if serves)
    remedy = " or set embeddingsmodel in its file" if wanted is Purpose.EMBEDDING else ""
    return BadRequest(f"{public_id} serves {routes}, and not {path}; name another model{remedy}")


async def _relay_reply(
    exchange: Exchange, hold: Hold, endpoint: Endpoint, response: aiohttp.ClientResponse, limit: int
) -> None:
    request = exchange.request
    rewriter = ReplyRewriter(request.public_id, limit)
    reply = Reply(status=response.status, content_type=response.headers.get("Content-Type", JSON))
    if response.status == 200 and reply.content_type.startswith(_STREAM_TYPES):
        await _relay_stream(exchange, hold, endpoint, response, rewriter, reply)
        return
    data = await endpoint.read_all(response, limit)
    hold.stay()
    if response.status >= 400 and (fault := hold.backend.own_fault(response.status, data)):
        raise fault
    if response.status == 404:
        raise UnsupportedRoute(
            f"{request.public_id} runs on {endpoint.program}, which does not serve {request.path}"
        )
    if response.status >= 400:
        reply.callers_mistake = hold.backend.callers_mistakes.search(data) is not None
        data = _error_body(data, endpoint, response.status, request.path)
        reply.content_type = JSON
    await exchange.send(rewriter.body(data), reply, end=True)


async def _relay_stream(
    exchange: Exchange,
    hold: Hold,
    endpoint: Endpoint,
    response: aiohttp.ClientResponse,
    rewriter: ReplyRewriter,
    reply: Reply,
) -> None:
    last_event = _LAST_KOBOLD_EVENT if exchange.request.path == KOBOLD_STREAM else _LAST_EVENT
    complete = "Transfer-Encoding" in response.headers or "Content-Length" in response.headers
    # The head waits for the first line. Until then the master may still move the request.
    head: Reply | None = reply
    while chunk := await endpoint.read_some(response):
        if lines := rewriter.feed(chunk):
            complete = complete or last_event.search(lines) is not None
            if head is not None:
                hold.stay()
            await exchange.send(lines, head)
            head = None
    rest = rewriter.finish()
    if not complete and not last_event.search(rest):
        raise endpoint.lost()
    hold.stay()
    await exchange.send(rest, head, end=True)


def _error_body(data: bytes, endpoint: Endpoint, status: int, path: str) -> bytes:
    """A backend's error without secrets, in the shape that the route's clients read."""
    error: Any
    try:
        error = endpoint.redactor.json(msgspec.json.decode(data))
    except (ValueError, RecursionError):
        error = {"detail": endpoint.redactor.text(data.decode(errors="replace"))[:1000]}
    if not isinstance(error, dict) or "detail" not in error:
        return msgspec.json.encode(error)
    detail = error["detail"] if isinstance(error["detail"], dict) else {"msg": error["detail"]}
    if path in OLLAMA_PATHS:
        error = {"error": detail.get("msg")}
    elif path.startswith("/v1/"):
        error = {
            "error": {
                "message": detail.get("msg"),
                "type": detail.get("type", "backend_error"),
                "code": status,
            }
        }
    return msgspec.json.encode(error)
