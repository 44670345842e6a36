"""Turns Ollama's messages and tools into OpenAI's. No I/O."""

import re
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec

from hostler_common.errors import BadRequest
from hostler_common.exact_json import first_byte
from hostler_node.inference.chat.request import NO_PARAMETERS

Text = str | msgspec.Raw
MAX_OPEN_CALLS = 256  # that a result is matched against

_BASE64 = re.compile(r"[A-Za-z0-9+/]+={0,2}")
_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}  # by how their base64 begins


class _Function(msgspec.Struct):
    name: str
    arguments: dict[str, msgspec.Raw] | None = None


class _ToolCall(msgspec.Struct):
    function: _Function
    id: str | None = None


class Message(msgspec.Struct):
    role: str
    # These stay as they were sent. One emoji would make a long text four times as large.
    content: msgspec.Raw = msgspec.Raw()
    thinking: msgspec.Raw = msgspec.Raw()
    images: list[str] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _Definition(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, msgspec.Raw] | None = None


class Tool(msgspec.Struct):
    function: _Definition


def openai_tool(tool: Tool) -> dict[str, Any]:
    function = tool.function
    # Go's clients write what they lack as null, which is no JSON Schema.
    schema = {key: value for key, value in (function.parameters or {}).items() if bytes(value) != b"null"}
    parameters = {**NO_PARAMETERS, **schema}
    definition = {"name": function.name, "description": function.description or "", "parameters": parameters}
    return {"type": "function", "function": definition}


def openai_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Translates messages, and gives each tool result the ID of its call, which Ollama's API lacks."""
    translated: list[dict[str, Any]] = []
    unanswered: deque[tuple[str, str]] = deque(maxlen=MAX_OPEN_CALLS)
    calls_so_far = 0
    for message in messages:
        new: dict[str, Any] = {
            "role": message.role.lower(),
            "content": with_images(text_in(message.content, "content"), message.images),
        }
        if thinking := text_in(message.thinking, "thinking"):
            new["reasoning_content"] = thinking
        if message.tool_calls:
            new["tool_calls"] = [
                _openai_call(call, n) for n, call in enumerate(message.tool_calls, calls_so_far)
            ]
            calls_so_far += len(message.tool_calls)
            unanswered.clear()
            unanswered.extend((call["id"], call["function"]["name"]) for call in new["tool_calls"])
        if new["role"] == "tool":
            new["tool_call_id"], name = _take_call(message, unanswered)
            if name:
                new["name"] = name
        translated.append(new)
    return translated


def text_in(value: msgspec.Raw, name: str) -> Text:
    """Returns a JSON string undecoded, or "" for an empty one, for null, and for none."""
    if first_byte(value) not in (b'"', b"n", b""):
        raise BadRequest(f"the request does not fit Ollama's API: {name} must be a string")
    return value if first_byte(value) == b'"' and len(value) > len('""') else ""


def with_images(text: Text, images: Sequence[str] | None) -> Text | list[dict[str, Any]]:
    if not images:
        return text
    parts = [{"type": "image_url", "image_url": {"url": _data_url(image)}} for image in images]
    return [*parts, {"type": "text", "text": text}]


def _openai_call(call: _ToolCall, number: int) -> dict[str, Any]:
    arguments = msgspec.json.encode(call.function.arguments or {}).decode(errors="replace")  # as Ollama does
    return {
        "id": call.id or made_up_id(number),
        "type": "function",
        "function": {"name": call.function.name, "arguments": arguments},
    }


def made_up_id(number: int) -> str:
    """Returns a tool call ID that is the same in every turn, for the prompt cache.

    Mistral's templates demand nine letters and digits.
    """
    return f"call{number:05}"


def _take_call(result: Message, unanswered: deque[tuple[str, str]]) -> tuple[str, str]:
    """Finds the call that a tool result answers, and returns its ID and the tool's name."""
    by_id = (call for call in unanswered if call[0] == result.tool_call_id)
    by_name = (call for call in unanswered if result.tool_name in (call[1], None, ""))
    if call := next(by_id, None) or next(by_name, None):
        unanswered.remove(call)
        return call
    return result.tool_call_id or made_up_id(0), result.tool_name or ""


def _data_url(image: str) -> str:
    image = image.replace("\n", "").replace("\r", "")  # as the base64 command wraps it
    if len(image) % 4 or not _BASE64.fullmatch(image):
        raise BadRequest("images must each be bare base64, and not a data URL or a path")
    return f"data:image/{_IMAGE_TYPES.get(image[:4], 'png')};base64,{image}"
