"""Turns OpenAI's embeddings into Ollama's. No I/O."""

from collections.abc import Callable
from math import hypot, isclose
from typing import Any

import msgspec

from hostler_common.apis import ollama
from hostler_common.errors import RequestError
from hostler_node.inference.dimensions import unit_vector
from hostler_node.inference.ollama.requests import Translation
from hostler_node.inference.ollama.stopwatch import Stopwatch
from hostler_node.inference.openai_reply import Usage


class _Embedding(msgspec.Struct):
    embedding: msgspec.Raw
    index: int = 0


class _Reply(msgspec.Struct):
    data: list[_Embedding]
    usage: Usage | None = None


_decode_vector = msgspec.json.Decoder(list[float]).decode


def translate_embeddings(
    asked: Translation,
    model: str,
    stopwatch: Stopwatch,
    unexpected: Callable[[bytes], RequestError],
    data: bytes,
) -> bytes:
    try:
        reply = msgspec.json.decode(data, type=_Reply)
        ordered = sorted(reply.data, key=lambda each: each.index)
        vectors = [_unit_vector(each.embedding, asked.dimensions) for each in ordered]
    except (ValueError, RecursionError):
        raise unexpected(data) from None
    if len(vectors) != asked.inputs:
        raise unexpected(b"it has %d embeddings for %d inputs" % (len(vectors), asked.inputs))
    if asked.asked_route == ollama.EMBEDDINGS:
        return msgspec.json.encode({"embedding": ordered[0].embedding})
    translated: dict[str, Any] = {"model": model, "embeddings": vectors, **stopwatch.durations()}
    if reply.usage and reply.usage.prompt_tokens is not None:
        translated["prompt_eval_count"] = reply.usage.prompt_tokens
    return msgspec.json.encode(translated)


def _unit_vector(given: msgspec.Raw, dimensions: int) -> msgspec.Raw:
    """Cuts and normalizes a vector, and encodes it again at once, as Python's floats are large."""
    vector = _decode_vector(given)
    kept = vector[: dimensions or None]
    if not kept:
        raise ValueError("an empty vector")
    if len(kept) == len(vector) and isclose(hypot(*kept), 1, rel_tol=1e-4):
        return given
    return msgspec.Raw(msgspec.json.encode(unit_vector(kept)))
