"""Answers one request to Ollama's API: translates it, relays it to a real Ollama, or loads or unloads."""

import time
from functools import partial

from hostler_common.api_paths import CHAT, EMBEDDINGS
from hostler_common.errors import Forbidden
from hostler_common.tasks import aside_if_large
from hostler_node.engines.base import Backend
from hostler_node.engines.dialect import NO_VISION
from hostler_node.inference.ollama.embeddings import translate_embeddings
from hostler_node.inference.ollama.messages import without_images
from hostler_node.inference.ollama.replies import Replies, empty_reply
from hostler_node.inference.ollama.requests import Translation, read_intent, translate
from hostler_node.inference.ollama.stopwatch import Stopwatch
from hostler_node.inference.relay import Call, Relay
from hostler_node.scheduling.hold import Hold

MAX_AMENDMENTS = 2  # an input may be over both of llama-server's limits


class OllamaRoute:
    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._exchange = relay.exchange
        self._request = relay.exchange.request
        self._stopwatch = Stopwatch(time.monotonic, time.time())

    async def answer(self) -> None:
        relay, request, path = self._relay, self._request, self._request.path
        intent = await aside_if_large(partial(read_intent, self._exchange.body), relay.size)
        if intent.unloads(path):
            await self._unload()
            return
        keep_alive, only_loads = intent.keep_alive_seconds(), intent.is_empty(path)
        del intent  # it would keep the body, after that has been replaced
        relay.check_route()
        # Before the load, so that a refused request loads nothing. Only a start shows a real Ollama.
        translation = None if only_loads or relay.engine.may_be_ollama else await self._translate()
        hold = await relay.hold(takes_slot=not only_loads)
        with hold as backend:
            self._stopwatch.sent_at = self._stopwatch.clock()
            if keep_alive is not None and request.is_from_admin and not backend.is_external:
                hold.keep_alive(keep_alive)
            if backend.is_ollama:
                await relay.pass_through(hold, relay.own_call())
            elif only_loads:
                await self._send_empty("load")
            else:
                await self._send_translated(hold, translation or await self._translate())

    async def _unload(self) -> None:
        relay, request, spec = self._relay, self._request, self._relay.model.engine
        # An external server has users that we never see.
        is_own = not relay.engine.is_external and relay.runner.scheduler.is_only_for(spec, request.caller)
        if not (request.is_from_admin or is_own):
            raise Forbidden(
                f"keep_alive cannot unload {request.public_id}, as it is pinned, busy or used by others; "
                "an admin can, with `hostler unload`"
            )
        backend = relay.runner.ready_backend(spec)
        if backend is not None and backend.is_ollama and backend.is_external:
            hold = await relay.hold(takes_slot=False)
            with hold:
                await relay.pass_through(hold, relay.own_call())
        else:
            await relay.runner.unload(spec.name)
            await self._send_empty("unload")

    async def _send_empty(self, reason: str) -> None:
        request = self._request
        await self._exchange.send_json(empty_reply(request.path, request.public_id, reason, self._stopwatch))

    async def _translate(self) -> Translation:
        relay, body = self._relay, self._exchange.body
        card = relay.runner.card_of(relay.model)
        translation = await aside_if_large(
            partial(translate, self._request.path, body, relay.engine.dialect, card), len(body)
        )
        self._exchange.body = b""
        return translation

    async def _send_translated(self, hold: Hold, translation: Translation) -> None:
        relay, model = self._relay, self._request.public_id
        unexpected = partial(hold.backend.endpoint_for(translation.path).unexpected, 200)
        amendments = 0
        while True:
            call = await aside_if_large(partial(self._call_for, translation), relay.size)
            with await relay.send(hold, call) as answer:
                if answer.status < 400 and translation.path == EMBEDDINGS:
                    whole = partial(translate_embeddings, translation, model, self._stopwatch, unexpected)
                    return await answer.relay_body(whole)
                if answer.status < 400:
                    replies = Replies(translation, model, self._stopwatch, relay.limit, unexpected)
                    return await answer.relay(replies)
                error = await answer.read()
                if amendments == MAX_AMENDMENTS or not await self._amend(hold.backend, translation, error):
                    return await answer.relay_error(error, is_translated=True)
            amendments += 1

    def _call_for(self, translation: Translation) -> Call:
        call = self._relay.call(
            translation.path, translation.body, must_name=True, wants_usage=translation.stream
        )
        translation.body = call.body  # so that it is held once
        return call

    async def _amend(self, backend: Backend, translation: Translation, error: bytes) -> bool:
        """Ollama ignores images that its model cannot see, and cuts an input that is too long."""
        body = translation.body
        if translation.path == CHAT and NO_VISION in error:
            translation.body = await aside_if_large(partial(without_images, body), len(body))
        elif translation.truncates:
            translation.body = await backend.with_shorter_inputs(body, error) or body
        return translation.body is not body
