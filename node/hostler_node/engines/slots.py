"""Asks a server that may be llama-server how many requests it runs at once."""

import asyncio
from contextlib import suppress
from typing import Annotated

import msgspec

from hostler_common.errors import RequestError
from hostler_node.engines.endpoint import HEALTH_BYTES, PROBE_SECONDS, Endpoint


class _Properties(msgspec.Struct):
    total_slots: Annotated[int, msgspec.Meta(ge=1)]


async def ask_for_slots(endpoint: Endpoint) -> int | None:
    """With the number known, requests wait in our queue, where keys take turns."""
    with suppress(RequestError, TimeoutError, ValueError, RecursionError):
        async with asyncio.timeout(PROBE_SECONDS):
            _, body = await endpoint.fetch("GET", "/props", None, HEALTH_BYTES)
        return msgspec.json.decode(body, type=_Properties).total_slots
    return None
