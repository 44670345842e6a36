"""The `context` of /api/generate, which a client sends back to go on with a conversation. No I/O.

Ollama's holds token IDs. No OpenAI route gives those, so ours holds the messages, two bytes to a number.
"""

import struct
from typing import Any

import msgspec

from hostler_common.errors import BadRequest

MAX_CONTEXT_BYTES = 1024 * 1024

_TOO_LONG = [0]  # it is refused, where an empty one would start afresh in silence


def bounded(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the history to keep for the reply, or a placeholder if it exceeds `MAX_CONTEXT_BYTES`."""
    if sum(len(message["content"]) for message in messages) <= MAX_CONTEXT_BYTES:
        return messages
    return [{"role": "user", "content": " " * MAX_CONTEXT_BYTES}]


def pack(messages: list[dict[str, Any]]) -> list[int]:
    data = msgspec.json.encode([(message["role"], message["content"]) for message in messages])
    if len(data) > MAX_CONTEXT_BYTES:
        return _TOO_LONG
    data += b" " * (len(data) % 2)
    return list(struct.unpack(f"<{len(data) // 2}H", data))


def unpack(context: list[int]) -> list[dict[str, Any]]:
    """Returns the messages in a `context`. Raises BadRequest."""
    try:
        data = struct.pack(f"<{len(context)}H", *context) or b"[]"
        pairs = msgspec.json.decode(data, type=list[tuple[str, str]])
    except (struct.error, ValueError):
        raise BadRequest(
            "context must come from this router's last reply, and holds up to 1 MB of text; use /api/chat"
        ) from None
    return [{"role": role, "content": content} for role, content in pairs]
