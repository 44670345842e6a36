"""Reads the input of a request to the Responses API. No I/O."""

from contextlib import suppress

import msgspec

from hostler_common import exact_json
from hostler_common.errors import BadRequest
from hostler_node.inference.chat.conversation import Conversation, Image, Part
from hostler_node.inference.chat.text import (
    Text,
    as_text,
    decode,
    is_given,
    is_text,
    joined,
    text_in,
    unsupported,
)
from hostler_node.inference.responses.tools import INPUT, SEARCH, Callee, Tool, Tools


class _Part(msgspec.Struct):
    type: str
    text: msgspec.Raw = msgspec.Raw()
    refusal: msgspec.Raw = msgspec.Raw()
    image_url: msgspec.Raw = msgspec.Raw()


class _Item(msgspec.Struct):
    type: str | None = None
    role: str | None = None
    content: msgspec.Raw = msgspec.Raw()
    summary: msgspec.Raw = msgspec.Raw()
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    output: msgspec.Raw = msgspec.Raw()
    tools: list[Tool] = []


def read_conversation(instructions: msgspec.Raw, given: msgspec.Raw, tools: Tools) -> Conversation:
    """Also gives `tools` each tool that the conversation has found or added."""
    conversation = Conversation()
    if is_given(instructions):
        conversation.add_system(text_in(instructions, "instructions"))
    if is_text(given):
        conversation.add_user([given])
    elif is_given(given):
        for number, item in enumerate(decode(given, list[_Item], "input")):
            _add_item(conversation, item, tools, f"input[{number}]")
    if conversation.is_empty:
        raise BadRequest("input is empty; give a text, or a list of items")
    if conversation.ends_with_assistant:  # Engines would go on from that message, and not answer anew.
        conversation.add_user([])
    return conversation


def _add_item(conversation: Conversation, item: _Item, tools: Tools, place: str) -> None:
    match item.type or ("message" if item.role else "item_reference"):
        case "message":
            _add_message(conversation, item, place)
        case "reasoning":
            conversation.add_thinking(_text(item.content if is_given(item.content) else item.summary, place))
        case "function_call" | "custom_tool_call" | "tool_search_call":
            callee, arguments = _call(item, place)
            conversation.add_call(_call_id(item, place), tools.name_for(callee), arguments)
        case "function_call_output" | "custom_tool_call_output":
            conversation.add_result(_call_id(item, place), _parts(item.output, place))
        case "tool_search_output":
            found = tools.add(item.tools, are_found=True)
            text = f"These tools are now available: {', '.join(found)}." if found else "No tool was found."
            conversation.add_result(_call_id(item, place), [as_text(text)])
        case "additional_tools":
            tools.add(item.tools, are_found=True)
        case "item_reference":
            raise unsupported(
                f"the item_reference in {place}", "send the item itself, or previous_response_id"
            )
        case kind:
            raise unsupported(f"an item of the type {kind[:64]} in {place}")


def _add_message(conversation: Conversation, item: _Item, place: str) -> None:
    if item.role == "user":
        conversation.add_user(_parts(item.content, place))
    elif item.role == "assistant":
        conversation.add_reply(_text(item.content, place))
    elif item.role in ("system", "developer"):
        conversation.add_system(_text(item.content, place))
    else:
        raise BadRequest(f"the role of {place} must be user, assistant, system or developer")


def _call(item: _Item, place: str) -> tuple[Callee, str]:
    if item.type == "tool_search_call":
        return Callee("tool_search", SEARCH), str(memoryview(item.arguments), errors="replace") or "{}"
    if not item.name:
        raise BadRequest(f"{place} has no name; give the tool's")
    if item.type == "custom_tool_call":
        return Callee("custom", item.name, item.namespace or ""), _as_input(
            text_in(item.input, f"{place}.input")
        )
    callee, arguments = Callee("function", item.name, item.namespace or ""), item.arguments
    with suppress(ValueError, RecursionError):
        exact_json.members(text := decode(arguments, str, f"{place}.arguments") or "{}")
        return callee, text
    # The model wrote these badly, or was cut short. Engines would refuse the whole conversation over them.
    return callee, _as_input(arguments)


def _as_input(text: Text) -> str:
    return msgspec.json.encode({INPUT: text}).decode(errors="replace")


def _call_id(item: _Item, place: str) -> str:
    if not item.call_id:
        raise BadRequest(f"{place} has no call_id; give the one that the call came with")
    return item.call_id


def _text(content: msgspec.Raw, place: str) -> Text:
    parts = _parts(content, place)
    texts = [part for part in parts if not isinstance(part, Image)]
    if len(texts) < len(parts):
        raise unsupported(f"the image in {place}", "only the user and a tool can give one")
    return joined(texts)


def _parts(content: msgspec.Raw, place: str) -> list[Part]:
    if is_text(content):
        return [content]
    return [_part(part, place) for part in decode(content, list[_Part], place)] if is_given(content) else []


def _part(part: _Part, place: str) -> Part:
    if part.type in ("input_text", "output_text", "text", "summary_text", "reasoning_text"):
        return text_in(part.text, f"a text in {place}")
    if part.type == "refusal":
        return text_in(part.refusal, f"a refusal in {place}")
    if part.type == "input_image" and is_text(part.image_url):
        return Image(part.image_url)
    remedy = "send text, or an image as a data: URL in image_url"
    raise unsupported(f"this part of the type {part.type[:64]} in {place}", remedy)
