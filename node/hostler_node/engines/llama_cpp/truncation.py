"""Cuts the inputs of an embedding request to fit, which llama-server cannot do by itself."""

import asyncio
import re

import msgspec

from hostler_node.engines.endpoint import Endpoint

Input = str | list[int]

_SPECIAL_TOKENS = 3  # at most, beyond one for each byte
_TOKEN_BYTES = 64  # at most, for all but odd text, so that the tail of a long input need not be read
_LIMIT = re.compile(rb'current batch size: (\d{1,9})|"n_ctx": ?(\d{1,9})')


class _Tokens(msgspec.Struct):
    tokens: list[int]


async def cut_to_fit(endpoint: Endpoint, body: bytes, error: bytes, limit: int) -> bytes | None:
    """Returns the request with shorter inputs, or None unless `error` says that one was too long."""
    if not (found := _LIMIT.search(error)):
        return None
    most = int(found[1]) if found[1] else int(found[2]) - 1
    request = await asyncio.to_thread(msgspec.json.decode, body)
    request["input"] = [await _cut(endpoint, each, most, limit) for each in request["input"]]
    return msgspec.json.encode(request)


async def _cut(endpoint: Endpoint, given: Input, most: int, limit: int) -> Input:
    if isinstance(given, str):
        if len(given.encode()) + _SPECIAL_TOKENS <= most:
            return given
        request = msgspec.json.encode({"content": given[: most * _TOKEN_BYTES], "add_special": True})
        status, body = await endpoint.fetch("POST", "/tokenize", request, limit)
        try:
            given = msgspec.json.decode(body, type=_Tokens).tokens
        except ValueError as error:
            raise endpoint.unexpected(status, body) from error
    # The last token is the model's own closing one, if it has any.
    return given if len(given) <= most else [*given[: most - 1], given[-1]]
