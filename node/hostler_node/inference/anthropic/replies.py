"""Writes a reply as Anthropic's API has it. No I/O."""

from collections.abc import Sequence
from typing import Any

import msgspec
from pydantic_core import from_json

from hostler_common import exact_json
from hostler_common.apis.base import named_event
from hostler_node.inference.chat.reply import Block, Ending
from hostler_node.inference.openai_reply import Counts, Logprob

SIGNATURE = "unsigned"  # Clients drop thinking that has none. Nothing checks it when it comes back.

_encode = msgspec.json.Encoder().encode
_DELTAS = {
    "text": (b"text_delta", b"text"),
    "thinking": (b"thinking_delta", b"thinking"),
    "call": (b"input_json_delta", b"partial_json"),
}
_DELTA_EVENT = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%s","%s":%s}}\n\n'
)
_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "stop_sequence": "stop_sequence",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}


class MessageWriter:
    keepalive = named_event({"type": "ping"})

    def __init__(self, reply_id: str, model: str) -> None:
        self.reply_id = reply_id
        self._model = model
        self._content: list[dict[str, Any]] = []

    def start(self, counts: Counts) -> bytes:
        message = self._message({"stop_reason": None, "stop_sequence": None}, counts)
        return named_event({"type": "message_start", "message": message})

    def open(self, block: Block) -> bytes:
        empty = _content(block, "", {}, signature="")
        return named_event({"type": "content_block_start", "index": block.index, "content_block": empty})

    def add(self, block: Block, text: str, logprobs: Sequence[Logprob]) -> bytes:
        return _DELTA_EVENT % (block.index, *_DELTAS[block.kind], _encode(text))

    def close(self, block: Block) -> bytes:
        arguments = _arguments(block) if block.kind == "call" else {}
        self._content.append(_content(block, block.text, arguments, signature=SIGNATURE))
        stop = named_event({"type": "content_block_stop", "index": block.index})
        if block.kind != "thinking":
            return stop
        return _DELTA_EVENT % (block.index, b"signature_delta", b"signature", _encode(SIGNATURE)) + stop

    def end(self, ending: Ending) -> bytes:
        last = {"type": "message_delta", "delta": _stop(ending), "usage": _usage(ending.counts)}
        return named_event(last) + named_event({"type": "message_stop"})

    def whole(self, ending: Ending) -> bytes:
        return _encode(self._message(_stop(ending), ending.counts))

    def _message(self, stop: dict[str, Any], counts: Counts) -> dict[str, Any]:
        head = {"id": self.reply_id, "type": "message", "role": "assistant", "model": self._model}
        return {**head, "content": self._content, **stop, "usage": _usage(counts)}


def _content(block: Block, text: str, arguments: object, *, signature: str) -> dict[str, Any]:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "text", "text": text}


def _arguments(block: Block) -> object:
    """Of a call that was cut short, it keeps what the SDKs rebuild from its stream. Raises ValueError."""
    try:
        return exact_json.members(block.text)
    except ValueError:
        if not block.is_cut_short:
            raise
    kept = from_json(block.text.strip() or "{", allow_partial=True, allow_inf_nan=False)
    return kept if isinstance(kept, dict) else {}


def _stop(ending: Ending) -> dict[str, Any]:
    return {"stop_reason": _STOP_REASONS[ending.reason], "stop_sequence": ending.stop_sequence or None}


def _usage(counts: Counts) -> dict[str, int]:
    return {
        "input_tokens": counts.prompt - counts.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": counts.cached,
        "output_tokens": counts.completion,
    }
