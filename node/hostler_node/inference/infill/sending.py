"""Sends an infill in the way that the engine has for it, or refuses it. A suffix is never dropped."""

from collections.abc import Mapping
from typing import Any

import msgspec

from hostler_common.apis import infill, openai
from hostler_common.errors import WrongKindOfModel
from hostler_node.engines.base import BackendRequest
from hostler_node.inference.answer import Answer
from hostler_node.inference.chat.text import Text, concatenated
from hostler_node.inference.relay import Relay
from hostler_node.scheduling.lease import BackendLease


async def send_infill(
    relay: Relay, lease: BackendLease, prefix: Text, suffix: Text, fields: Mapping[str, Any]
) -> Answer:
    """`fields` are a completion's other members. The answer's route says which shape the reply has."""
    body = msgspec.json.encode({**fields, "input_prefix": prefix, "input_suffix": suffix})
    request = relay.translated_request(infill.INFILL, body, streams=False)
    return await send_to_infill_route(relay, lease, request) or await send_as_completion(
        relay, lease, prefix, suffix, fields
    )


async def send_to_infill_route(relay: Relay, lease: BackendLease, request: BackendRequest) -> Answer | None:
    """Returns None if the server has no such route."""
    if infill.API not in lease.backend.apis:
        return None
    answer = await relay.send(lease, request)
    if answer.status < 400:
        return answer
    with answer:
        await answer.read()
    if answer.status == 501:
        raise _cannot_infill(relay)
    return None if await answer.lacks_route() else answer


async def send_as_completion(
    relay: Relay, lease: BackendLease, prefix: Text, suffix: Text, fields: Mapping[str, Any]
) -> Answer:
    families = await lease.backend.tokenizer.infill_families()
    if families:
        tokens = families[0]
        text = {"prompt": concatenated(tokens.prefix, prefix, tokens.suffix, suffix, tokens.middle)}
    elif families is None and lease.backend.dialect.takes_suffix:
        text = {"prompt": prefix, "suffix": suffix}
    else:
        raise _cannot_infill(relay)
    body = msgspec.json.encode({**fields, **text})
    if relay.route is openai.COMPLETIONS:
        return await relay.send(lease, relay.clients_request(body))
    streams = fields.get("stream") in (True, msgspec.Raw(b"true"))
    return await relay.send(lease, relay.translated_request(openai.COMPLETIONS, body, streams=streams))


def _cannot_infill(relay: Relay) -> WrongKindOfModel:
    return WrongKindOfModel(
        f"{relay.request.public_id} does not support insert, as it has no tokens for filling in the middle; "
        "leave the suffix out, or name a model for code"
    )
