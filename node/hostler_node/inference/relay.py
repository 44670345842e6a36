"""Relays one inference request to a model's backend: as it is, or through its API's translator."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from hostler_common.apis import openai
from hostler_common.apis.base import Api, ApiRoute, Task
from hostler_common.apis.registry import ROUTES
from hostler_common.errors import BackendUnreachable, BadRequest, Phase, UnsupportedRoute
from hostler_common.tasks import in_thread_if_large
from hostler_node.engines.base import BackendRequest
from hostler_node.engines.registry import ENGINES
from hostler_node.inference.answer import Answer
from hostler_node.inference.images import has_images
from hostler_node.inference.model_field import ReplyRewriter, rewrite_request
from hostler_node.models.model import EngineModel
from hostler_node.scheduling.lease import BackendLease
from hostler_node.scheduling.queues import Sender
from hostler_node.scheduling.runner import Runner
from hostler_node.wire.exchange import Exchange

MAX_LOWERINGS = 2  # SGLang tells its context first, and the prompt's length only then.

Translator = Callable[["Relay"], Awaitable[None]]


class Relay:
    """The steps of one request. `answer` takes them in order, and a translator puts its own between."""

    def __init__(self, exchange: Exchange, model: EngineModel, runner: Runner, limit: int) -> None:
        """`limit` is for a reply's body, and for a line of its stream."""
        self.exchange = exchange
        self.request = exchange.request
        self.infer = exchange.request.infer
        self.api, self.route = ROUTES[self.infer.path]
        self.model = model
        self.runner = runner
        self.limit = limit
        self.engine = ENGINES[model.backend.engine]
        self.size = len(exchange.body)

    async def answer(self, translators: Mapping[Api, Translator]) -> None:
        if self.api in self.engine.apis:
            self.check_task()
            await self.check_images()
            request = self.clients_request()
            lease = await self.acquire()
            with lease:
                await self.pass_on(lease, request)
        elif translator := translators.get(self.api):
            await translator(self)
        else:
            cause = f"{self.engine.program} has no {self.api.title} routes"
            remedy = f"use {openai.COMPLETIONS.path} or {openai.CHAT.path}"
            raise UnsupportedRoute(
                f"{self.request.public_id} does not serve {self.route.path}: {cause}; {remedy}"
            )

    def check_task(self) -> None:
        """Raises BadRequest if the model is known to be of the wrong kind for the route."""
        task, serves = self.route.task, self.model.card.serves
        if task and serves.get(task) is False:
            routes = " or ".join(
                openai.ROUTE_FOR[each].path for each, is_served in serves.items() if is_served
            )
            remedy = f", or {remedies[task]}" if task in (remedies := self.model.card.remedies) else ""
            cause = f"{self.request.public_id} serves {routes}, and not {self.route.path}"
            raise BadRequest(f"{cause}; name another model{remedy}")

    async def check_images(self) -> None:
        """Raises BadRequest for an image that the model cannot see, which some engines drop in silence."""
        is_blind = (
            self.route.task is Task.COMPLETION and self.runner.card_of(self.model).takes_images is False
        )
        if is_blind and await in_thread_if_large(partial(has_images, self.exchange.body), self.size):
            raise BadRequest(
                f"{self.request.public_id} takes no images; leave them out, or name a model with vision"
            )

    def clients_request(self) -> BackendRequest:
        """Returns the client's own route and body, made ready for the backend."""
        exchange, engine = self.exchange, self.engine
        is_renamed = engine.model_name(self.model.backend) != self.request.public_id
        # A server that goes by the name may have other models, so it is always given ours, and ours alone.
        must_name = engine.needs_model_name or (is_renamed and self.infer.names_model)
        request = self.prepared(
            self.route, exchange.body, must_name=must_name, wants_usage=self.infer.may_ask_for_usage
        )
        exchange.body = request.body
        return request

    def prepared(self, route: ApiRoute, body: bytes, *, must_name: bool, wants_usage: bool) -> BackendRequest:
        """Sets the fields that the engine and the model's policy need in a body."""
        if not route.is_json:
            return BackendRequest(route, body, {})
        engine, policy = self.engine, self.model.policy
        own_fields = engine.own_fields(route, body)
        options = {"include_usage": True} if wants_usage and not engine.streams_usage_unasked else {}
        # With the counts in every event, a stream that is cut short is still counted exactly.
        if route is self.route and self.infer.may_add_running_usage and engine.reports_running_usage:
            options |= {"include_usage": True, "continuous_usage_stats": True}
        body = rewrite_request(
            body,
            engine.model_name(self.model.backend) if must_name else None,
            policy.template_kwargs if route.takes_template_kwargs else {},
            policy.client_kwargs_win,
            stream_options=options,
            own_fields=own_fields,
        )
        return BackendRequest(route, body, own_fields)

    async def acquire(self, *, takes_slot: bool = True) -> BackendLease:
        request, spec = self.request, self.model.backend
        return await self.runner.acquire(
            spec,
            self.exchange.trailer,
            self.size,
            takes_slot=takes_slot and self.engine.takes_slot(spec, self.route),
            sender=Sender(request.caller, request.priority),
        )

    async def pass_on(self, lease: BackendLease, request: BackendRequest) -> None:
        if self.route.is_json and not self.infer.is_from_admin:
            request = request._replace(body=lease.backend.without_admin_fields(request.body))
        with await self.send(lease, request) as answer:
            if answer.status >= 400:
                await answer.relay_error(await answer.read())
            else:
                await answer.relay(ReplyRewriter(self.request.public_id, self.limit, self.api.model_envelope))

    async def send(self, lease: BackendLease, request: BackendRequest) -> Answer:
        """Where the client's API takes `max_tokens` as a cap, it is lowered to what the engine allows."""
        if not self.route.max_tokens_is_a_cap:
            return await self._send_once(lease, request)
        longest = await lease.backend.lower_max_tokens(request)
        for _ in range(MAX_LOWERINGS):
            answer = await self._send_once(lease, _with_max_tokens(request, longest))
            if answer.status != 400:
                return answer
            with answer:
                if (longest := lease.backend.longest_reply(await answer.read())) is None:
                    return answer
        return await self._send_once(lease, _with_max_tokens(request, longest))

    async def _send_once(self, lease: BackendLease, request: BackendRequest) -> Answer:
        backend = lease.backend
        headers = {**self.infer.headers, "X-Request-Id": self.request.request_id}
        if request.route is not self.route:
            headers.pop("accept", None)  # It is for the API that the client spoke.
        elif not self.route.is_json:
            headers["Content-Type"] = self.infer.content_type
        lease.phase = Phase.RUNNING
        try:
            response = await backend.send(request, headers, lambda: lease.share().release)
        except BackendUnreachable as error:
            raise self.runner.report_dead(backend) from error
        return Answer(
            self.exchange, self.api, lease, backend.endpoint_for(request.route), response, self.limit
        )


def _with_max_tokens(request: BackendRequest, count: int | None) -> BackendRequest:
    fields = {} if count is None else {"max_tokens": count}
    return request._replace(body=rewrite_request(request.body, None, {}, False, own_fields=fields))
