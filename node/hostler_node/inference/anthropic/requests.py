"""Turns a request to Anthropic's API into a chat, or refuses what no engine can honour. No I/O."""

import secrets
from typing import Annotated, Literal

import msgspec

from hostler_common.errors import BadRequest
from hostler_node.engines.dialect import schema_format
from hostler_node.inference.anthropic.messages import Message, read_conversation
from hostler_node.inference.anthropic.replies import MessageWriter
from hostler_node.inference.anthropic.tools import Tool, Tools
from hostler_node.inference.chat.request import Chat, ToolChoice, passed_on
from hostler_node.inference.chat.stops import MAX_STOP_LENGTH, MAX_STOPS
from hostler_node.inference.chat.text import decode, unsupported

_Stop = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_STOP_LENGTH)]


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(msgspec.Struct):
    type: str = "adaptive"
    budget_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: msgspec.Raw


class _Output(msgspec.Struct):
    effort: str | None = None
    format: _Format | None = None


class _Edit(msgspec.Struct):
    type: str


class _ContextManagement(msgspec.Struct):
    edits: list[_Edit] = []


class _Request(msgspec.Struct):
    messages: list[Message]
    system: msgspec.Raw = msgspec.Raw()
    stream: bool | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    stop_sequences: Annotated[list[_Stop], msgspec.Meta(max_length=MAX_STOPS)] | None = None
    tools: list[Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None
    context_management: _ContextManagement | None = None


# These change only the price or the speed of a reply, or what Anthropic records of it.
_HINTS = (
    "metadata cache_control service_tier speed diagnostics billing_policy server_timeout_minutes "
    "fallbacks fallback_credit_token betas"
).split()
_KNOWN = {*_Request.__struct_fields__, *_HINTS}
_REFUSED = ("mcp_servers", "container", "compaction", "thread", "resumption", "inference_geo")
_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


def read(body: bytes, model: str) -> tuple[Chat, MessageWriter]:
    """Raises BadRequest, naming the field."""
    fields = passed_on(decode(body, dict[str, msgspec.Raw], "the request"), _KNOWN, _REFUSED)
    asked = decode(body, _Request, "the request")
    for edit in asked.context_management.edits if asked.context_management else ():
        if not edit.type.startswith("clear_thinking_"):  # A chat template has its own rule for old thinking.
            raise unsupported(f"the edit {edit.type} in context_management")
    if not asked.messages:
        raise BadRequest("messages is empty; give at least one")
    tools = Tools(asked.tools or [])
    conversation = read_conversation(asked.system, asked.messages, tools)
    output = asked.output_config or _Output()
    if asked.max_tokens is not None:
        fields["max_tokens"] = asked.max_tokens
    if form := output.format or asked.output_format:
        fields["response_format"] = schema_format(form.schema.copy())
    chat = Chat.of(conversation, fields)
    chat.stream, chat.stops = bool(asked.stream), asked.stop_sequences or ()
    chat.is_prefilled = conversation.ends_with_assistant
    thinking = asked.thinking or _Thinking()
    chat.thinks = {"enabled": True, "disabled": False}.get(thinking.type)
    chat.effort, chat.thinking_budget = output.effort or "", thinking.budget_tokens or 0
    _offer(chat, tools, asked.tool_choice or _ToolChoice())
    return chat, MessageWriter(f"msg_{secrets.token_hex(12)}", model)


def _offer(chat: Chat, tools: Tools, choice: _ToolChoice) -> None:
    named = choice.name if choice.type == "tool" else ""
    tools.reveal(named)
    chat.offer(tools.functions(), _CHOICES[choice.type], named)
    if choice.disable_parallel_tool_use:
        chat.allows_parallel_calls = False
