"""Relays one inference request to a model's backend."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hostler_common.api_paths import CHAT, EMBEDDING_PATHS, EMBEDDINGS, GENERATION_PATHS, RERANK_PATHS
from hostler_common.errors import BackendUnreachable, BadRequest, Phase, UnsupportedRoute
from hostler_node.engines import ollama
from hostler_node.engines.by_name import ENGINES
from hostler_node.inference.answer import Answer
from hostler_node.inference.model_field import ReplyRewriter, rewrite_request
from hostler_node.models.gguf import Purpose
from hostler_node.models.model import Model
from hostler_node.scheduling.hold import Hold
from hostler_node.scheduling.queues import Sender
from hostler_node.scheduling.runner import Runner
from hostler_node.wire.exchange import Exchange

_PURPOSES = {
    **dict.fromkeys(GENERATION_PATHS, Purpose.COMPLETION),
    **dict.fromkeys(EMBEDDING_PATHS, Purpose.EMBEDDING),
    **dict.fromkeys(RERANK_PATHS, Purpose.RERANK),
}
_MAIN_PATHS = {Purpose.COMPLETION: CHAT, Purpose.EMBEDDING: EMBEDDINGS, Purpose.RERANK: "/v1/rerank"}


class Call(NamedTuple):
    """What the backend is sent."""

    path: str
    body: bytes
    own_fields: Mapping[str, Any]


class Relay:
    """The steps of one request. `answer` takes them in order, and Ollama's route puts its own between."""

    def __init__(self, exchange: Exchange, model: Model, runner: Runner, limit: int) -> None:
        """`limit` is for a reply's body, and for a line of its stream."""
        self.exchange = exchange
        self.model = model
        self.runner = runner
        self.limit = limit
        self.engine = ENGINES[model.engine.kind]
        self.size = len(exchange.body)

    async def answer(self) -> None:
        self.check_route()
        call = self.own_call()
        hold = await self.hold()
        with hold:
            await self.pass_through(hold, call)

    def check_route(self) -> None:
        model, path, public_id = self.model, self.exchange.request.path, self.exchange.request.public_id
        if not model.weights:
            raise UnsupportedRoute(f"{public_id} has no weights and serves tools only; use /router/mcp")
        if reason := self.engine.lacks(model.engine, path):
            raise UnsupportedRoute(f"{public_id} does not serve {path}: {reason}")
        purpose = _PURPOSES.get(path)
        if purpose and model.serves.get(purpose) is False:
            routes = " or ".join(_MAIN_PATHS[each] for each, serves in model.serves.items() if serves)
            remedy = " or set embeddingsmodel in its file" if purpose is Purpose.EMBEDDING else ""
            raise BadRequest(f"{public_id} serves {routes}, and not {path}; name another model{remedy}")

    def own_call(self) -> Call:
        """The client's own path and body."""
        exchange, request, engine = self.exchange, self.exchange.request, self.engine
        is_renamed = engine.model_name(self.model.engine) != request.public_id
        # A server that goes by the name may have other models, so it is always given ours, and ours alone.
        must_name = engine.needs_model_name or (is_renamed and request.names_model)
        call = self.call(
            request.path, exchange.body, must_name=must_name, wants_usage=request.may_ask_for_usage
        )
        exchange.body = call.body
        return call

    def call(self, path: str, body: bytes, *, must_name: bool, wants_usage: bool) -> Call:
        engine, policy = self.engine, self.model.policy
        own_fields = engine.own_fields(path, body)
        body = rewrite_request(
            body,
            engine.model_name(self.model.engine) if must_name else None,
            policy.template_kwargs if path == CHAT else {},
            policy.client_kwargs_win,
            ask_for_usage=wants_usage and not engine.streams_usage_unasked,
            own_fields=own_fields,
        )
        return Call(path, body, own_fields)

    async def hold(self, *, takes_slot: bool = True) -> Hold:
        request, spec = self.exchange.request, self.model.engine
        return await self.runner.hold(
            spec,
            self.exchange.trailer,
            self.size,
            takes_slot=takes_slot and self.engine.takes_slot(spec, request.path),
            sender=Sender(request.caller, request.priority),
        )

    async def pass_through(self, hold: Hold, call: Call) -> None:
        request = self.exchange.request
        if hold.backend.is_ollama and not request.is_from_admin:
            call = call._replace(body=ollama.without_keep_alive(call.body))
        with await self.send(hold, call) as answer:
            if answer.status >= 400:
                await answer.relay_error(await answer.read())
            else:
                await answer.relay(ReplyRewriter(request.public_id, self.limit))

    async def send(self, hold: Hold, call: Call) -> Answer:
        request, backend = self.exchange.request, hold.backend
        headers = {**request.headers, "X-Request-Id": request.request_id}
        if call.path != request.path:
            headers.pop("accept", None)  # it is for the API that the client spoke
        hold.phase = Phase.RUNNING
        try:
            response = await backend.send(
                call.path, call.body, headers, call.own_fields, lambda: hold.share().release
            )
        except BackendUnreachable as error:
            raise self.runner.report_dead(backend) from error
        return Answer(self.exchange, hold, backend.endpoint_for(call.path), response, self.limit)
