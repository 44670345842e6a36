"""Answers one request to Ollama's API: translates it, relays it to a real Ollama, or loads or unloads."""

import time
from functools import partial

from hostler_common import exact_json
from hostler_common.apis import ollama, openai
from hostler_common.errors import Forbidden
from hostler_common.tasks import in_thread_if_large
from hostler_node.engines.base import Backend, BackendRequest
from hostler_node.inference.answer import Answer
from hostler_node.inference.infill.sending import send_infill
from hostler_node.inference.ollama.embeddings import translate_embeddings
from hostler_node.inference.ollama.replies import Replies, empty_reply
from hostler_node.inference.ollama.requests import Translation, read_fields, translate
from hostler_node.inference.ollama.stopwatch import Stopwatch
from hostler_node.inference.relay import Relay
from hostler_node.scheduling.lease import BackendLease

MAX_AMENDMENTS = 2  # an input may be over both of llama-server's limits


async def answer(relay: Relay) -> None:
    await _Translator(relay).answer()


class _Translator:
    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._exchange = relay.exchange
        self._request = relay.exchange.request
        self._stopwatch = Stopwatch(time.monotonic, time.time())

    async def answer(self) -> None:
        relay, route = self._relay, self._relay.route
        fields = await in_thread_if_large(partial(read_fields, self._exchange.body), relay.size)
        if ollama.API.unloads(route, fields):
            await self._unload()
            return
        keep_alive, only_loads = ollama.keep_alive_seconds(fields), ollama.API.only_loads(route, fields)
        del fields  # They would keep the body in memory after it has been replaced.
        relay.check_task()
        await relay.check_images()
        # Unless it may be passed on, it is translated first, so that a refused request loads nothing.
        translation = (
            None if only_loads or ollama.API in relay.engine.possible_apis else await self._translate()
        )
        lease = await relay.acquire(takes_slot=not only_loads)
        with lease as backend:
            self._stopwatch.sent_at = self._stopwatch.clock()
            if keep_alive is not None and relay.infer.is_from_admin and not backend.is_external:
                lease.keep_alive(keep_alive)
            if ollama.API in backend.apis:
                await relay.check_images()  # Only now may a real Ollama have said what its model takes.
                await relay.pass_on(lease, relay.clients_request())
            elif only_loads:
                await self._send_empty("load")
            else:
                await self._send_translated(lease, translation or await self._translate())

    async def _unload(self) -> None:
        relay, request, spec = self._relay, self._request, self._relay.model.backend
        # An external server has users that we never see.
        is_own = not relay.engine.is_external and relay.runner.is_only_for(spec, request.caller)
        if not (relay.infer.is_from_admin or is_own):
            raise Forbidden(
                f"keep_alive cannot unload {request.public_id}, as it is pinned, busy or used by others; "
                "an admin can, with `hostler unload`"
            )
        backend = relay.runner.ready_backend(spec)
        if backend is not None and ollama.API in backend.apis and backend.is_external:
            lease = await relay.acquire(takes_slot=False)
            with lease:
                await relay.pass_on(lease, relay.clients_request())
        else:
            await relay.runner.unload(spec.name)
            await self._send_empty("unload")

    async def _send_empty(self, reason: str) -> None:
        request = self._request
        await self._exchange.send_json(
            empty_reply(self._relay.route, request.public_id, reason, self._stopwatch)
        )

    async def _translate(self) -> Translation:
        relay, body = self._relay, self._exchange.body
        card = relay.runner.card_of(relay.model)
        translation = await in_thread_if_large(
            partial(translate, relay.route, body, relay.engine.dialect, card), len(body)
        )
        self._exchange.body = b""
        return translation

    async def _send_translated(self, lease: BackendLease, translation: Translation) -> None:
        relay, model = self._relay, self._request.public_id
        unexpected = relay.unexpected(lease, translation.route)
        amendments = 0
        while True:
            with await self._send(lease, translation) as answer:
                if answer.status < 400 and translation.route == openai.EMBEDDINGS:
                    whole = partial(translate_embeddings, translation, model, self._stopwatch, unexpected)
                    return await answer.relay_body(whole)
                if answer.status < 400:
                    replies = Replies(
                        translation,
                        model,
                        self._stopwatch,
                        relay.limit,
                        unexpected,
                        self._exchange.report_spent,
                    )
                    return await answer.relay(replies)
                error = await answer.read()
                if amendments == MAX_AMENDMENTS or not await self._amend(lease.backend, translation, error):
                    return await answer.relay_error()
            amendments += 1

    async def _send(self, lease: BackendLease, translation: Translation) -> Answer:
        relay = self._relay
        if translation.has_suffix:
            fields = exact_json.members(translation.body)
            return await send_infill(relay, lease, fields.pop("prompt"), fields.pop("suffix"), fields)
        return await relay.send(
            lease, await in_thread_if_large(partial(self._request_for, translation), relay.size)
        )

    def _request_for(self, translation: Translation) -> BackendRequest:
        route, streams = translation.route, translation.engine_streams
        request = self._relay.translated_request(route, translation.body, streams=streams)
        translation.body = request.body  # so that it is held once
        return request._replace(may_be_cut=translation.may_be_cut)

    async def _amend(self, backend: Backend, translation: Translation, error: bytes) -> bool:
        """Changes a refused request as Ollama would, by cutting long inputs."""
        body = translation.body
        if translation.truncates:
            translation.body = await backend.with_shorter_inputs(body, error) or body
        return translation.body is not body
