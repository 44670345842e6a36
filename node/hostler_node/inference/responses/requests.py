"""Turns a request to the Responses API into a chat, or refuses what no engine can honour. No I/O.

The master has already put the items of any earlier responses before the request's own.
"""

import secrets
import time
from typing import Annotated, Any, Literal

import msgspec

from hostler_common.errors import BadRequest
from hostler_node.engines.dialect import schema_format
from hostler_node.inference.chat.request import Chat, ToolChoice, passed_on
from hostler_node.inference.chat.text import decode, is_given, unsupported
from hostler_node.inference.responses.items import read_conversation
from hostler_node.inference.responses.replies import ResponseWriter
from hostler_node.inference.responses.tools import Callee, Tool, Tools


class _Named(msgspec.Struct):
    type: str
    name: str = ""
    namespace: str | None = None


class _Choice(_Named):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Named] = []


class _Reasoning(msgspec.Struct):
    effort: str | None = None
    summary: str | None = None


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: msgspec.Raw = msgspec.Raw()


class _Text(msgspec.Struct):
    format: _Format | None = None


class _Request(msgspec.Struct):
    input: msgspec.Raw = msgspec.Raw()
    instructions: msgspec.Raw = msgspec.Raw()
    stream: bool | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | _Choice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    include: list[str] | None = None
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=20)] | None = None


# These change only the price or the speed of a reply, what OpenAI records of it, or its own tools.
_HINTS = (
    "metadata client_metadata user safety_identifier service_tier prompt_cache_key prompt_cache_retention "
    "prompt_cache_options storage_routing access_programs image stream_options max_tool_calls truncation"
).split()
_KNOWN = {*_Request.__struct_fields__, *_HINTS, "store", "previous_response_id"}
_REFUSED = ("background", "conversation", "prompt", "moderation", "context_management")
# A response repeats these members of its request. Each has its default here.
_REPEATED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning", "user")),
    **dict.fromkeys(("temperature", "top_p", "prompt_cache_key", "safety_identifier")),
    **dict.fromkeys(("parallel_tool_calls", "store"), True),
    "metadata": {},
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}


def read(body: bytes, model: str) -> tuple[Chat, ResponseWriter]:
    """Raises BadRequest, naming the field."""
    members = decode(body, dict[str, msgspec.Raw], "the request")
    fields = passed_on(members, _KNOWN, _REFUSED)
    asked = decode(body, _Request, "the request")
    # Codex, which alone sends client_metadata, offers OpenAI's web search unasked, and works without it.
    tools = Tools(ignores_web_search="client_metadata" in members)
    tools.add(asked.tools or [])
    chat = Chat.of(read_conversation(asked.instructions, asked.input, tools), fields)
    chat.stream, chat.allows_parallel_calls = bool(asked.stream), asked.parallel_tool_calls
    _offer(chat, tools, asked.tool_choice or "auto")
    _shape_output(chat, asked)
    reasoning = asked.reasoning or _Reasoning()
    if reasoning.effort:
        chat.effort, chat.thinks = reasoning.effort, reasoning.effort != "none"
    repeated = {
        name: members[name].copy() if name in members and members[name] != msgspec.Raw(b"null") else default
        for name, default in _REPEATED.items()
    }
    writer = ResponseWriter(
        f"resp_{secrets.token_hex(24)}",
        {"created_at": int(time.time()), "model": model, **repeated},
        tools.callees,
        summarizes=reasoning.summary not in (None, "none"),
        top_logprobs=asked.top_logprobs or 0,
    )
    return chat, writer


def _offer(chat: Chat, tools: Tools, choice: ToolChoice | _Choice) -> None:
    def name_of(tool: _Named) -> str:
        if tool.type not in ("function", "custom"):
            raise unsupported(f"a tool_choice of the type {tool.type}")
        return tools.name_for(Callee("function", tool.name, tool.namespace or ""))

    if isinstance(choice, str):
        chat.offer(tools.functions(), choice)
    elif choice.type == "allowed_tools":
        allowed = set(map(name_of, choice.tools))
        chat.offer([each for each in tools.functions() if each["name"] in allowed], choice.mode)
    else:
        chat.offer(tools.functions(), "required", name_of(choice))


def _shape_output(chat: Chat, asked: _Request) -> None:
    if asked.max_output_tokens:
        chat.fields["max_tokens"] = asked.max_output_tokens
    if form := asked.text and asked.text.format:
        chat.wants_json = form.type == "json_object"
        if form.type == "json_schema":
            if not is_given(form.schema):
                raise BadRequest("text.format has no schema; give one beside its type")
            chat.fields["response_format"] = schema_format(form.schema.copy())
    if "message.output_text.logprobs" in (asked.include or ()):
        chat.fields |= {
            "logprobs": True,
            "top_logprobs": asked.top_logprobs or 1,
        }  # llama-server gives none for 0
