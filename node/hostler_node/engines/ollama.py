"""Recognises a real Ollama behind a `command` or a `url`. It serves its own API best, so that is relayed."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec

from hostler_common import exact_json
from hostler_common.errors import Refusal
from hostler_node.engines.endpoint import HEALTH_BYTES, PROBE_SECONDS, Endpoint
from hostler_node.models.card import Card


class _Details(msgspec.Struct):
    family: str = ""
    parameter_size: str = ""
    quantization_level: str = ""


class _Shown(msgspec.Struct):
    details: _Details = msgspec.field(default_factory=_Details)
    model_info: dict[str, Any] | None = None
    template: str = ""
    capabilities: list[str] | None = None


async def ask_for_card(endpoint: Endpoint, name: str) -> Card | None:
    """None for any other server. KoboldCpp and SGLang copy some of Ollama's routes, but not its greeting."""
    card = None
    with suppress(Refusal, TimeoutError, ValueError, RecursionError):
        async with asyncio.timeout(PROBE_SECONDS):
            if await endpoint.fetch("GET", "/", None, HEALTH_BYTES) != (200, b"Ollama is running"):
                return None
            card = Card()  # it may not have the model yet
            _, body = await endpoint.fetch(
                "POST", "/api/show", msgspec.json.encode({"model": name}), HEALTH_BYTES
            )
        shown = msgspec.json.decode(body, type=_Shown)
        card = Card(
            family=shown.details.family[:100],
            parameter_size=shown.details.parameter_size[:100],
            quantization=shown.details.quantization_level[:100],
            info=shown.model_info or {},
            template=shown.template,
            capabilities=tuple(each[:100] for each in (shown.capabilities or [])[:20]),
        )
    return card


def without_keep_alive(body: bytes) -> bytes:
    """For a key that may not keep or unload a model. Go reads a JSON key in any letter case."""
    members = exact_json.members(body)
    kept = {key: value for key, value in members.items() if key.casefold() != "keep_alive"}
    return body if len(kept) == len(members) else msgspec.json.encode(kept)
