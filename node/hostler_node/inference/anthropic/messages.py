"""Reads the system prompt and the messages of a request to Anthropic's API. No I/O."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from hostler_common.apis.anthropic import BILLING_LINE
from hostler_common.errors import BadRequest
from hostler_common.exact_json import first_byte, scalar_at
from hostler_common.json_depth import require_shallow
from hostler_node.inference.anthropic.tools import ToolChange, Tools
from hostler_node.inference.chat.conversation import Conversation, Image, Part
from hostler_node.inference.chat.text import (
    Text,
    as_text,
    concatenated,
    decode,
    text_in,
    unsupported,
)


class _Source(msgspec.Struct):
    type: str
    media_type: str = ""
    data: msgspec.Raw = msgspec.Raw()
    url: msgspec.Raw = msgspec.Raw()
    content: msgspec.Raw = msgspec.Raw()


class _Block(msgspec.Struct, gc=False):
    type: str
    text: msgspec.Raw = msgspec.Raw()
    thinking: msgspec.Raw = msgspec.Raw()
    id: str = ""
    name: str = ""
    input: msgspec.Raw = msgspec.Raw()
    tool_use_id: str = ""
    content: msgspec.Raw = msgspec.Raw()
    is_error: bool | None = None
    tool_name: str = ""
    tool: ToolChange | None = None
    source: _Source | str | None = None
    title: str | None = None
    context: str | None = None
    citations: msgspec.Raw = msgspec.Raw()


_Blocks = list[_Block]


class Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: msgspec.Raw


def read_conversation(system: msgspec.Raw, messages: list[Message], tools: Tools) -> Conversation:
    """Also tells `tools` of each tool that the conversation has found, added or removed."""
    conversation = Conversation()
    for block in _blocks(system, "system"):
        _add_instruction(conversation, block, tools, "system")
    for number, message in enumerate(messages):
        place = f"messages[{number}].content"
        add = _ADDERS[message.role]
        for block in _blocks(message.content, place):
            add(conversation, block, tools, place)
    return conversation


def _blocks(content: msgspec.Raw, place: str) -> list[_Block]:
    if (kind := first_byte(content)) in (b"", b"n"):
        return []
    return [_Block("text", content)] if kind == b'"' else decode(content, _Blocks, place)


def _add_instruction(conversation: Conversation, block: _Block, tools: Tools, place: str) -> None:
    if block.type == "text":
        text = text_in(block.text, f"a text in {place}")
        if line := BILLING_LINE.match(memoryview(text)):
            text = msgspec.Raw(b'"' + memoryview(text)[line.end() :])
        conversation.add_system(text)
    elif block.type in ("tool_addition", "tool_removal") and block.tool:
        tools.change(block.tool, is_added=block.type == "tool_addition")
    else:
        raise _unsupported_block(block, place)


def _add_from_user(conversation: Conversation, block: _Block, tools: Tools, place: str) -> None:
    if block.type != "tool_result":
        return conversation.add_user(_parts(block, tools, place))
    parts = [part for each in _blocks(block.content, place) for part in _parts(each, tools, place)]
    return conversation.add_result(
        block.tool_use_id, [as_text("Error:"), *parts] if block.is_error else parts
    )


def _add_from_assistant(conversation: Conversation, block: _Block, tools: Tools, place: str) -> None:
    if block.type == "text":
        conversation.add_reply(text_in(block.text, f"a text in {place}"))
    elif block.type == "thinking":
        conversation.add_thinking(text_in(block.thinking, f"a thinking in {place}"))
    elif block.type == "tool_use":
        if not (block.id and block.name and first_byte(block.input) == b"{"):
            raise BadRequest(f"a tool_use in {place} must have an id, a name, and an object as its input")
        tools.reveal(block.name)
        require_shallow(arguments := bytes(block.input))
        conversation.add_call(block.id, block.name, arguments.decode(errors="replace"))
    elif block.type != "redacted_thinking":  # Only the model that wrote one can read it.
        raise _unsupported_block(block, place)


_ADDERS = {"system": _add_instruction, "user": _add_from_user, "assistant": _add_from_assistant}


def _parts(block: _Block, tools: Tools, place: str) -> Iterator[Part]:
    if block.type == "text":
        yield text_in(block.text, f"a text in {place}")
    elif block.type == "tool_reference":
        tools.reveal(block.tool_name)
        yield as_text(f"The tool {block.tool_name} is now available.")
    elif block.type == "image" and isinstance(block.source, _Source):
        yield Image(_image_url(block.source, place))
    elif block.type in ("document", "search_result"):
        yield from _document(block, tools, place)
    else:
        raise _unsupported_block(block, place)


def _image_url(source: _Source, place: str) -> Text:
    if source.type == "url":
        return text_in(source.url, f"an image's url in {place}")
    if source.type != "base64":
        raise unsupported(f"an image of the type {source.type} in {place}", "send it as base64")
    return concatenated(
        f"data:{source.media_type};base64,", text_in(source.data, f"an image's data in {place}")
    )


def _document(block: _Block, tools: Tools, place: str) -> Iterator[Part]:
    source = block.source
    if bytes(scalar_at(block.citations, ("enabled",))) == b"true":
        raise unsupported(f"citations in {place}")
    yield from map(
        as_text, filter(None, (block.title, source if isinstance(source, str) else "", block.context))
    )
    if isinstance(source, _Source) and source.type == "text":
        yield text_in(source.data, f"a document's data in {place}")
    elif isinstance(source, _Source) and source.type != "content":
        raise unsupported(
            f"a document that is a PDF or a file, in {place},", "send its text, or its pages as images"
        )
    else:
        for inner in _blocks(source.content if isinstance(source, _Source) else block.content, place):
            if inner.type not in ("text", "image"):
                raise _unsupported_block(inner, place)
            yield from _parts(inner, tools, place)


def _unsupported_block(block: _Block, place: str) -> BadRequest:
    return unsupported(f"a block of the type {block.type[:64]} in {place}")
