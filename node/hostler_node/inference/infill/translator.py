"""Answers llama.cpp's route for infill, and a completion that has a `suffix`."""

import secrets
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from hostler_common.apis import infill, openai
from hostler_node.inference.chat.text import (
    Text,
    as_text,
    concatenated,
    decode,
    is_given,
    is_text,
    joined,
    text_in,
    unsupported,
)
from hostler_node.inference.infill.replies import CompletionShape, InfillShape, TextReply
from hostler_node.inference.infill.sending import send_as_completion, send_infill, send_to_infill_route
from hostler_node.inference.relay import Relay

Members = dict[str, msgspec.Raw]

_NOT_WITH_A_SUFFIX = ("echo", "logprobs")


class _Chunk(msgspec.Struct):
    text: msgspec.Raw


class _Infill(msgspec.Struct):
    input_prefix: msgspec.Raw
    input_suffix: msgspec.Raw
    prompt: msgspec.Raw = msgspec.Raw()  # It is the start of the cursor's line.
    input_extra: list[_Chunk] | None = None
    n_predict: int | None = None
    max_tokens: int | None = None
    stream: bool | None = None


async def answer_infill(relay: Relay) -> None:
    relay.check_task()
    asked = decode(relay.exchange.body, _Infill, "the request")
    prefix, suffix = _prefix_of(asked), text_in(asked.input_suffix, "input_suffix")
    lease = await relay.acquire()
    with lease as backend:
        if answer := await send_to_infill_route(relay, lease, relay.clients_request()):
            with answer:
                await answer.relay(relay.renamer())
                return
        fields = _completion_fields(
            asked, decode(relay.exchange.body, Members, "the request"), backend.dialect.sampling
        )
        with await send_as_completion(relay, lease, prefix, suffix, fields) as answer:
            shape = InfillShape(relay.request.public_id)
            await answer.relay(TextReply(shape, relay.limit, relay.unexpected(lease, openai.COMPLETIONS)))


async def answer_completion(relay: Relay) -> None:
    fields = decode(relay.exchange.body, Members, "the request")
    if not is_given(fields.get("suffix")):
        await relay.answer_untranslated()
        return
    relay.check_task()
    for name in _NOT_WITH_A_SUFFIX:
        if is_given(fields.get(name)):
            raise unsupported(f"{name} beside suffix", "leave one of the two out")
    suffix, prefix = text_in(fields.pop("suffix"), "suffix"), _only_prompt(fields.pop("prompt", as_text("")))
    lease = await relay.acquire()
    with lease, await send_infill(relay, lease, prefix, suffix, fields) as answer:
        if answer.route is openai.COMPLETIONS:
            await answer.relay(relay.renamer())
            return
        head = {"id": f"cmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        shape = CompletionShape(head | {"model": relay.request.public_id})
        await answer.relay(TextReply(shape, relay.limit, relay.unexpected(lease, infill.INFILL)))


def _only_prompt(prompt: msgspec.Raw) -> Text:
    """A longer list has been split into parts before this."""
    prompts = [prompt] if is_text(prompt) else decode(prompt, list[msgspec.Raw], "prompt")
    return text_in(prompts[0] if len(prompts) == 1 else prompt, "prompt, beside suffix,")


def _prefix_of(asked: _Infill) -> Text:
    others = [text_in(chunk.text, "a text in input_extra") for chunk in asked.input_extra or ()]
    line = text_in(asked.prompt, "prompt") if is_given(asked.prompt) else ""
    return joined([*others, concatenated(text_in(asked.input_prefix, "input_prefix"), line)])


def _completion_fields(asked: _Infill, members: Members, sampling: Mapping[str, str]) -> dict[str, Any]:
    """`sampling` has the engine's name for each option. The rest only tune llama-server."""
    fields: dict[str, Any] = {sampling[name]: value for name, value in members.items() if name in sampling}
    length = asked.max_tokens if asked.n_predict is None else asked.n_predict
    # Editors ask for no token to warm the cache, which other engines refuse.
    return fields | {
        "stream": bool(asked.stream),
        "max_tokens": None if length is None or length < 0 else length or 1,
    }
