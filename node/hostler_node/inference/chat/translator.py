"""Answers a request to Messages or Responses with a chat, or counts the tokens of that chat."""

from collections.abc import Callable
from functools import cache, partial

import msgspec

from hostler_common import exact_json
from hostler_common.apis import openai
from hostler_common.apis.base import Task
from hostler_common.apis.token_estimate import estimate_tokens
from hostler_common.errors import Phase
from hostler_common.json_depth import require_shallow
from hostler_common.tasks import in_thread_if_large
from hostler_node.engines.base import BackendRequest
from hostler_node.inference.chat.reply import ChatReply, Writer
from hostler_node.inference.chat.request import Chat, check_for_model, for_engine
from hostler_node.inference.relay import Relay
from hostler_node.scheduling.lease import BackendLease

# It is given a request's body and the client's name for the model. It raises BadRequest.
Reader = Callable[[bytes, str], tuple[Chat, Writer]]


async def answer(read: Reader, count_fields: dict[str, str], relay: Relay) -> None:
    """`count_fields` are those that the API's reply to a token count has beside the count."""
    if relay.api in relay.engine.native_apis(relay.model.backend):
        await in_thread_if_large(partial(require_shallow, relay.exchange.body), relay.size)
        await relay.check_media(relay.exchange.body)
        if relay.route.takes_history:
            relay.exchange.body = await in_thread_if_large(
                partial(_without_link, relay.exchange.body), relay.size
            )
        await relay.answer_untranslated()
        return
    exchange, only_counts = relay.exchange, relay.route.task is None
    relay.check_task(Task.COMPLETION)
    # It is read first, so that a refused request loads nothing.
    chat, writer = await in_thread_if_large(partial(read, exchange.body, relay.request.public_id), relay.size)
    exchange.body = b""
    check_for_model(chat, relay.runner.card_of(relay.model))
    await relay.check_media(msgspec.json.encode({"fields": chat.fields, "image_url": chat.image_urls}))
    if chat.image_urls:
        relay.require_vision()
    chat.image_urls = ()  # They may keep the client's body in memory.
    lease = await relay.acquire()
    with lease as backend:
        request = await in_thread_if_large(partial(_request_for, relay, lease, chat, only_counts), relay.size)
        if only_counts:
            lease.phase = Phase.RUNNING
            count = await backend.tokenizer.count_chat(request.body) or estimate_tokens(request.body)
            await exchange.send_json(msgspec.json.encode({**count_fields, "input_tokens": count}))
            return
        with await relay.send(lease, request) as reply:
            unexpected = relay.unexpected(lease, openai.CHAT)
            estimate = cache(partial(estimate_tokens, request.body))
            await reply.relay(
                ChatReply(chat, writer, estimate, relay.limit, unexpected, exchange.report_spent)
            )


def _without_link(body: bytes) -> bytes:
    """The master has put the history in the request, and the server must not add it again."""
    members = exact_json.members(body)
    return body if members.pop("previous_response_id", None) is None else msgspec.json.encode(members)


def _request_for(relay: Relay, lease: BackendLease, chat: Chat, only_counts: bool) -> BackendRequest:
    card = relay.runner.card_of(relay.model)
    body, streams, hints = for_engine(chat, lease.backend.dialect, card, only_counts=only_counts)
    chat.messages = chat.tools = msgspec.Raw()  # so that they are held once
    request = relay.translated_request(openai.CHAT, body, streams=streams)
    return request._replace(hints=hints, may_be_cut=False)
