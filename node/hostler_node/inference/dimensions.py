"""Shortens embeddings to the `dimensions` that were asked for, which most engines ignore or refuse."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from math import hypot
from typing import Annotated

import msgspec

from hostler_common import exact_json
from hostler_common.errors import BadRequest, Phase, RequestError
from hostler_common.tasks import in_thread_if_large
from hostler_node.inference.chat.text import decode, is_text
from hostler_node.inference.relay import Relay

_FLOAT_BYTES = 4


class _Request(msgspec.Struct):
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None


async def answer_embeddings(relay: Relay) -> None:
    asked = await in_thread_if_large(partial(decode, relay.exchange.body, _Request, "dimensions"), relay.size)
    if asked.dimensions is None:
        await relay.answer_untranslated()
        return
    relay.check_task()
    lease = await relay.acquire()
    with lease as backend:
        members = exact_json.members(relay.exchange.body)
        if not backend.dialect.takes_dimensions:
            del members["dimensions"]
        with await relay.send(lease, relay.clients_request(msgspec.json.encode(members))) as answer:
            if answer.status >= 400:
                await answer.relay_error()
                return
            shorten = partial(_shortened, asked.dimensions, relay.unexpected(lease, relay.route))
            await answer.relay_body(lambda data: relay.renamer().body(shorten(data)))


def unit_vector(vector: Sequence[float]) -> list[float]:
    length = hypot(*vector) or 1
    return [value / length for value in vector]


def _shortened(dimensions: int, unexpected: Callable[[bytes], RequestError], data: bytes) -> bytes:
    try:
        reply = exact_json.members(data)
        rows = msgspec.json.decode(reply["data"], type=list[dict[str, msgspec.Raw]])
        for row in rows:
            row["embedding"] = _cut(row["embedding"], dimensions)
    except (ValueError, LookupError, RecursionError, struct.error):
        raise unexpected(data) from None
    return msgspec.json.encode({**reply, "data": rows})


def _cut(given: msgspec.Raw, dimensions: int) -> msgspec.Raw:
    """Cuts a list of numbers, or their bytes in base64, and gives it the length 1 again."""
    vector: Sequence[float]
    if is_text(given):
        packed = msgspec.json.decode(given, type=bytes)
        vector = struct.unpack(f"<{len(packed) // _FLOAT_BYTES}f", packed)
    else:
        vector = msgspec.json.decode(given, type=list[float])
    if len(vector) < dimensions:
        message = f"dimensions is more than the {len(vector)} that this model has; lower it"
        raise BadRequest(message, phase=Phase.RUNNING)
    if len(vector) == dimensions:
        return given
    kept = unit_vector(vector[:dimensions])
    return msgspec.Raw(msgspec.json.encode(struct.pack(f"<{dimensions}f", *kept) if is_text(given) else kept))
