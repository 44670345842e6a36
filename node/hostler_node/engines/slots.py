"""Asks a server that may be llama-server about its slots, and the context that they may share."""

import asyncio
import re
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec

from hostler_common.errors import RequestError
from hostler_common.spec.flags import Flags
from hostler_node.engines.endpoint import HEALTH_BYTES, PROBE_SECONDS, Endpoint

# Every request that is running gets this error once they have filled a shared context between them.
CONTEXT_IS_FULL = re.compile(rb'"message": ?"Context size has been exceeded')


class SlotLayout(NamedTuple):
    slots: int
    shared_context: int = 0  # in tokens; 0 if each slot has its own
    continues_replies: bool = True  # It goes on from a last message that is the assistant's.
    slot_context: int = 0  # The tokens that one request may take.
    build: str = ""
    weights: str = ""  # It is the path of the file that the server has loaded.


class _Settings(msgspec.Struct):
    n_ctx: int = 0  # of one slot


class _Properties(msgspec.Struct):
    total_slots: Annotated[int, msgspec.Meta(ge=1)]
    default_generation_settings: _Settings = msgspec.field(default_factory=_Settings)
    build_info: str = ""
    model_path: str = ""


async def ask_for_slots(endpoint: Endpoint, flags: Flags) -> SlotLayout | None:
    """With the slots known, requests wait in our queue, where keys take turns.

    The server does not tell whether they share its context. They do unless a flag says otherwise.
    """
    with suppress(RequestError, TimeoutError, ValueError, RecursionError):
        async with asyncio.timeout(PROBE_SECONDS):
            _, body = await endpoint.fetch("GET", "/props", None, HEALTH_BYTES)
        told = msgspec.json.decode(body, type=_Properties)
        of_one_slot = max(told.default_generation_settings.n_ctx, 0)
        shared = shared_context(told.total_slots, of_one_slot, flags)
        continues = not flags.has("--no-prefill-assistant")
        return SlotLayout(told.total_slots, shared, continues, of_one_slot, told.build_info, told.model_path)
    return None


def shared_context(slots: int, of_one_slot: int, flags: Flags) -> int:
    switches = [flag.name for flag in flags if flag.name in ("--kv-unified", "--no-kv-unified")]
    is_automatic = (flags.number("--parallel") or 0) <= 0
    if slots == 1 or not (is_automatic or switches[-1:] == ["--kv-unified"]):
        return 0
    if flags.has("--kv-unified-per-slot"):
        return flags.number("--ctx-size") or 0
    return of_one_slot
