"""Relays one inference request to a model's backend: as it is, or through its API's translator."""

import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial

from hostler_common.apis import ollama, openai
from hostler_common.apis.base import Api, ApiRoute, Task
from hostler_common.apis.registry import ROUTES
from hostler_common.apis.token_meter import RUNNING_TIMINGS, RUNNING_USAGE
from hostler_common.errors import (
    BackendUnreachable,
    BadRequest,
    Phase,
    RequestError,
    StaleModel,
    UnsupportedRoute,
    WrongKindOfModel,
)
from hostler_common.tasks import in_thread_if_large
from hostler_node.engines.base import BackendRequest
from hostler_node.engines.registry import ENGINES
from hostler_node.engines.slots import CONTEXT_IS_FULL
from hostler_node.inference.amendments import MAX_AMENDMENTS, amended
from hostler_node.inference.answer import Answer
from hostler_node.inference.context_limit import caps_that_fit
from hostler_node.inference.continuation import Continuation
from hostler_node.inference.images import has_images
from hostler_node.inference.media import require_inline_media
from hostler_node.inference.model_field import ReplyRewriter, rewrite_request, with_system_prompt
from hostler_node.inference.token_claims import claim_for
from hostler_node.models.model import EngineModel
from hostler_node.scheduling.lease import BackendLease
from hostler_node.scheduling.queues import Sender
from hostler_node.scheduling.runner import Runner
from hostler_node.scheduling.shared_context import TokenClaim
from hostler_node.wire.exchange import Exchange

Translator = Callable[["Relay"], Awaitable[None]]


class Relay:
    """The steps of one request. `answer` takes them in order, and a translator puts its own between."""

    def __init__(
        self, exchange: Exchange, model: EngineModel, runner: Runner, limit: int, media_hosts: Collection[str]
    ) -> None:
        """`limit` is for a reply's body, and for a line of its stream."""
        self.exchange = exchange
        self.request = exchange.request
        self.infer = exchange.request.infer
        self.api, self.route = ROUTES[self.infer.path]
        self.model = model
        self.runner = runner
        self.limit = limit
        self.media_hosts = media_hosts
        self.engine = ENGINES[model.backend.engine]
        self.size = len(exchange.body)

    async def answer(self, translators: Mapping[Api, Translator]) -> None:
        if translator := translators.get(self.api):
            await translator(self)
        elif self.api in self.engine.apis:
            await self.answer_untranslated()
        else:
            cause = f"{self.engine.program} has no {self.api.title} routes"
            remedy = f"use {openai.COMPLETIONS.path} or {openai.CHAT.path}"
            raise UnsupportedRoute(
                f"{self.request.public_id} does not serve {self.route.path}: {cause}; {remedy}"
            )

    async def answer_untranslated(self) -> None:
        self.check_task()
        await self.check_images()
        request = self.clients_request()
        lease = await self.acquire()
        with lease:
            await self.pass_on(lease, request)

    def check_task(self, task: Task | None = None) -> None:
        """Raises WrongKindOfModel if the model is known to be of the wrong kind for the route."""
        task, serves = task or self.route.task, self.model.card.serves
        if task and serves.get(task) is False:
            routes = " or ".join(
                openai.ROUTE_FOR[each].path for each, is_served in serves.items() if is_served
            )
            remedy = f", or {remedies[task]}" if task in (remedies := self.model.card.remedies) else ""
            cause = f"{self.request.public_id} serves {routes}, and not {self.route.path}"
            raise WrongKindOfModel(f"{cause}; name another model{remedy}")

    async def check_media(self, body: bytes) -> None:
        await in_thread_if_large(partial(require_inline_media, body, self.media_hosts), len(body))

    async def check_images(self) -> None:
        """Raises BadRequest for an image that the model cannot see, which some engines drop in silence."""
        is_blind = (
            self.route.task is Task.COMPLETION and self.runner.card_of(self.model).takes_images is False
        )
        if is_blind and await in_thread_if_large(partial(has_images, self.exchange.body), self.size):
            self.require_vision()

    def require_vision(self) -> None:
        if self.runner.card_of(self.model).takes_images is False:
            raise BadRequest(
                f"{self.request.public_id} takes no images; leave them out, or name a model with vision"
            )

    def clients_request(self, body: bytes | None = None) -> BackendRequest:
        """Returns the client's own route, and its body or a changed one, made ready for the backend."""
        exchange, engine = self.exchange, self.engine
        is_renamed = engine.model_name(self.model.backend) != self.request.public_id
        # A server that goes by the name may have other models, so it is always given ours, and ours alone.
        must_name = engine.needs_model_name or (is_renamed and self.infer.names_model)
        request = self.prepared(
            self.route,
            body or exchange.body,
            must_name=must_name,
            wants_usage=self.infer.may_ask_for_usage,
            wants_running_counts=self.infer.may_add_running_usage,
        )
        exchange.body = request.body
        return request

    def prepared(
        self, route: ApiRoute, body: bytes, *, must_name: bool, wants_usage: bool, wants_running_counts: bool
    ) -> BackendRequest:
        """Sets the fields that the engine and the model's policy need in a body."""
        if not route.is_json:
            return BackendRequest(route, body, {})
        engine, policy = self.engine, self.model.policy
        own_fields = engine.own_fields(route, body)
        options = {"include_usage": True} if wants_usage and not engine.streams_usage_unasked else {}
        # With the counts in every event, a stream that is cut short is still counted exactly.
        if wants_running_counts and engine.reports_running_usage:
            options |= {"include_usage": True, "continuous_usage_stats": True}
        if policy.system_prompt and route in (openai.CHAT, ollama.CHAT):
            body = with_system_prompt(body, policy.system_prompt)
        body = rewrite_request(
            body,
            engine.model_name(self.model.backend) if must_name else None,
            policy.template_kwargs if route.takes_template_kwargs else {},
            policy.client_kwargs_win,
            stream_options=options,
            own_fields=own_fields,
        )
        return BackendRequest(route, body, own_fields, wants_running_counts)

    def translated_request(self, route: ApiRoute, body: bytes, *, streams: bool) -> BackendRequest:
        """Returns a request that a translator has written, made ready for the backend."""
        return self.prepared(route, body, must_name=True, wants_usage=streams, wants_running_counts=streams)

    def unexpected(self, lease: BackendLease, route: ApiRoute) -> Callable[[bytes], RequestError]:
        """Returns what makes the error for a reply that a translator cannot read."""
        return partial(lease.backend.endpoint_for(route).unexpected, 200)

    async def acquire(self, *, takes_slot: bool = True) -> BackendLease:
        request, spec = self.request, self.model.backend
        return await self.runner.acquire(
            spec,
            self.exchange.trailer,
            self.size,
            takes_slot=takes_slot and self.engine.takes_slot(spec, self.route),
            sender=Sender(request.caller, request.priority, not request.evicts_nothing),
            while_waiting=self.exchange.waiting,
        )

    async def pass_on(self, lease: BackendLease, request: BackendRequest) -> None:
        with await self.send(lease, request) as answer:
            await answer.relay(self.renamer())

    def renamer(self) -> ReplyRewriter:
        return ReplyRewriter(self.request.public_id, self.limit, self.api.model_envelope)

    async def send(self, lease: BackendLease, request: BackendRequest) -> Answer:
        """Sends a request once its tokens fit. One that others crowd out of the context is sent again."""
        if self.route.is_json and not self.infer.is_from_admin:
            request = request._replace(body=lease.backend.without_admin_fields(request.body))
        if lease.context is None:
            return await self._send_amended(lease, request)
        if (claim := lease.tokens) is None:
            assert lease.backend.slot_layout is not None
            takes_images = self.runner.card_of(self.model).takes_images is not False
            work = partial(claim_for, request, lease.backend.slot_layout, takes_images=takes_images)
            claim = await in_thread_if_large(work, self.size)
            if not (admitted := lease.claim_tokens(claim)).done():
                with self.exchange.waiting():
                    await self._wait_in_queue(admitted)
        answer = await self._send_amended(lease, request)
        if answer.status == 500:
            with answer:
                is_crowded_out = CONTEXT_IS_FULL.search(await answer.read())
            if is_crowded_out:
                return await self._send_again(lease, claim, lambda: request)
        elif answer.is_stream and claim.can_resume:
            continuation = Continuation(claim, partial(lease.context.reserve_most, claim), self.limit)
            resend = partial(self._send_again, lease, claim, partial(continuation.next_request, request))
            answer.continue_if_cut(continuation, resend)
        return answer

    async def _send_again(
        self, lease: BackendLease, claim: TokenClaim, next_request: Callable[[], BackendRequest]
    ) -> Answer:
        await self._wait_in_queue(lease.claim_tokens(claim))
        return await self._send_amended(lease, await in_thread_if_large(next_request, self.size))

    async def _wait_in_queue(self, admitted: Awaitable[None]) -> None:
        began = time.monotonic()
        await admitted
        self.exchange.trailer.queue_seconds += time.monotonic() - began

    async def _send_amended(self, lease: BackendLease, request: BackendRequest) -> Answer:
        """Sends a request, and again with a change if the engine refuses it over something inessential."""
        is_chat_or_translated = request.route is openai.CHAT or request.route is not self.route
        if not (is_chat_or_translated and self.route.max_tokens_is_a_cap):
            return await self._send_once(lease, request)
        if lease.backend.dialect.cuts_prompts and request.route is openai.CHAT:
            request = _with_fields(request, **await caps_that_fit(lease.backend, request))
        for _ in range(MAX_AMENDMENTS):
            answer = await self._send_once(lease, request)
            if answer.status not in (400, 422, 500):
                return answer
            with answer:
                amend = partial(amended, request.body, await answer.read(), request.hints)
            if (body := await in_thread_if_large(amend, self.size)) is None:
                return answer
            request = request._replace(body=body)
        return await self._send_once(lease, request)

    async def _send_once(self, lease: BackendLease, request: BackendRequest) -> Answer:
        backend = lease.backend
        headers = {**self.infer.headers, "X-Request-Id": self.request.request_id}
        if request.route is not self.route:
            for name in ("accept", *self.api.request_headers):  # These are for the API that the client spoke.
                headers.pop(name, None)
        elif not self.route.is_json:
            headers["Content-Type"] = self.infer.content_type
        if backend.slot_layout is not None and request.route.task is Task.COMPLETION:
            # llama-server may close a connection after a stream unannounced, just as it is used again.
            headers["Connection"] = "close"
        running_counts = (
            RUNNING_USAGE if request.wants_running_counts and backend.reports_running_usage else ""
        )
        fields: dict[str, object] = {}
        if request.route.is_json and request.route.task is not None:
            owner = "" if self.model.policy.shares_cache else self.infer.owner
            fields |= await lease.use_cache(request.route, request.body, owner).prepare()
            if backend.prompt_cache.needs_restart:
                self.runner.restart_when_idle(backend)
                raise StaleModel(f"{self.request.public_id} is restarting; send the request again")
        if request.wants_running_counts and backend.slot_layout is not None:
            running_counts, fields["timings_per_token"] = RUNNING_TIMINGS, True
        if fields:
            request = await in_thread_if_large(partial(_with_fields, request, **fields), len(request.body))
        lease.phase = Phase.RUNNING
        try:
            response = await backend.send(request, headers, lambda: lease.share().release)
        except BackendUnreachable as error:
            raise self.runner.report_dead(backend) from error
        running_counts = running_counts if request.route is self.route else ""
        return Answer(self.exchange, self.api, lease, request.route, response, self.limit, running_counts)


def _with_fields(request: BackendRequest, **fields: object) -> BackendRequest:
    return request._replace(body=rewrite_request(request.body, None, {}, False, own_fields=fields))
