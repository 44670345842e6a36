"""A chat as a client has asked for it, and as each engine must be sent it. No I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from hostler_common.errors import BadRequest
from hostler_common.json_depth import require_shallow
from hostler_node.engines.dialect import Dialect
from hostler_node.inference.chat.conversation import Conversation
from hostler_node.inference.chat.text import ABSENT, is_given, unsupported
from hostler_node.models.card import ModelCard

Function = dict[str, Any]  # It has a tool's `name`, `description` and `parameters`.
ToolChoice = Literal["auto", "none", "required"]

NO_PARAMETERS = {"type": "object", "properties": {}}
_LEVELS = {"minimal": "low", "xhigh": "high", "max": "high"}  # Few engines know these.
_SEVERAL_CHOICES = ("n", "n_cmpl")
# These are large, so their depth is checked only in the parts that a translation keeps.
_TRANSLATED = frozenset({"messages", "input", "system", "instructions", "tools"})


@dataclass
class Chat:
    """Its messages and tools are encoded at once, as it may wait long in a queue."""

    messages: msgspec.Raw = field(repr=False)
    fields: dict[str, Any] = field(repr=False)  # Every engine takes these as they are.
    stream: bool = False
    tools: msgspec.Raw = field(default_factory=msgspec.Raw, repr=False)
    tool_choice: ToolChoice = "auto"
    named_tool: str = ""  # The model must call this one.
    allows_parallel_calls: bool | None = None
    wants_json: bool = False
    stops: Collection[str] = ()
    thinks: bool | None = None  # With None, the model does as it usually does.
    effort: str = ""
    thinking_budget: int = 0
    is_prefilled: bool = False  # The reply goes on from the last message.
    call_ids: Collection[str] = ()  # Earlier calls have these.
    image_urls: Collection[msgspec.Raw] = field(default=(), repr=False)

    @classmethod
    def of(cls, conversation: Conversation, fields: dict[str, Any]) -> "Chat":
        messages = conversation.encoded()
        return cls(messages, fields, call_ids=conversation.call_ids, image_urls=conversation.image_urls)

    def offer(self, functions: Collection[Function], choice: ToolChoice, named: str = "") -> None:
        """Sets the tools. If one is named, it alone is sent, as some engines obey no name."""
        offered = [each for each in functions if named in ("", each["name"])]
        if choice == "required" and not offered:
            wanted = f"the tool {named[:200]}" if named else "a tool"
            raise BadRequest(f"tool_choice demands {wanted}, which is not in tools; add it")
        if offered:
            encoded = msgspec.json.encode([{"type": "function", "function": each} for each in offered])
            require_shallow(encoded)
            self.tools, self.tool_choice, self.named_tool = msgspec.Raw(encoded), choice, named


class EngineChat(NamedTuple):
    body: bytes
    streams: bool
    hints: tuple[str, ...]  # These members may be left out, if the engine refuses them.


def function_of(name: str, description: object, parameters: object, *, is_strict: bool | None) -> Function:
    function = {"name": name, "description": description, "parameters": parameters}
    return function | {"strict": True} if is_strict else function


def passed_on(
    members: Mapping[str, msgspec.Raw], known: Collection[str], refused: Collection[str]
) -> dict[str, Any]:
    """Returns the members that the client's API lacks, which may be the engine's own. Raises BadRequest."""
    for name in members.keys() - _TRANSLATED.intersection(known):
        require_shallow(bytes(members[name]))
    for name in refused:
        if is_given(members.get(name)):
            raise unsupported(name)
    for name in _SEVERAL_CHOICES:
        if bytes(members.get(name, ABSENT)) not in (b"", b"null", b"1"):
            raise unsupported(name, "send a request for each reply")
    return {
        name: value.copy() for name, value in members.items() if name not in known and name not in refused
    }


def check_for_model(chat: Chat, card: ModelCard) -> None:
    if chat.tools and card.takes_tools is False:
        raise unsupported("tools", "this model's chat template has no place for them, so name another model")


def for_engine(chat: Chat, dialect: Dialect, card: ModelCard, *, only_counts: bool = False) -> EngineChat:
    """Raises BadRequest for what this engine cannot honour."""
    hints = _thinking_fields(chat, dialect, card)
    fields = {**hints, **chat.fields, **_tool_fields(chat, dialect), "messages": chat.messages}
    if dialect.thinking_key != "reasoning_content":  # Inside a text, each quote would be escaped.
        renamed = bytes(chat.messages).replace(
            b',"reasoning_content":', b',"%s":' % dialect.thinking_key.encode()
        )
        fields["messages"] = msgspec.Raw(renamed)
    if chat.is_prefilled:
        if dialect.prefill is None and not only_counts:
            raise unsupported(
                "a last message from the assistant", "this model's server cannot go on from one"
            )
        fields |= dialect.prefill or {}
    if chat.wants_json:
        fields["response_format"] = dialect.json_mode
    if chat.stops and not dialect.leaves_stops_to_us:
        fields["stop"] = chat.stops
    # Except in a stream, llama-server repeats the message that it has gone on from.
    streams = chat.stream or chat.is_prefilled or (bool(chat.stops) and dialect.leaves_stops_to_us)
    if not only_counts:
        fields["stream"] = streams
    return EngineChat(msgspec.json.encode(fields), streams and not only_counts, tuple(hints))


def _tool_fields(chat: Chat, dialect: Dialect) -> dict[str, Any]:
    is_deaf = dialect.tool_choice == "none"
    if not chat.tools or (is_deaf and chat.tool_choice == "none"):
        return {}
    if is_deaf and chat.tool_choice == "required":
        raise unsupported(
            "a tool_choice that demands a call", "this model's server would ignore it, so use auto"
        )
    fields: dict[str, Any] = {"tools": chat.tools, "tool_choice": chat.tool_choice}
    if chat.named_tool and dialect.tool_choice == "all":
        fields["tool_choice"] = {"type": "function", "function": {"name": chat.named_tool}}
    if chat.allows_parallel_calls is not None:
        fields["parallel_tool_calls"] = chat.allows_parallel_calls
    return fields


def _thinking_fields(chat: Chat, dialect: Dialect, card: ModelCard) -> dict[str, Any]:
    """Both providers take these as guidance, so a model that cannot think simply answers."""
    if card.thinks is False:
        return {}
    fields: dict[str, Any] = {}
    if effort := "none" if chat.thinks is False else _LEVELS.get(chat.effort, chat.effort):
        fields["reasoning_effort"] = effort
    if chat.thinks is not None:
        fields["chat_template_kwargs"] = thinking_switch(chat.thinks)
    if chat.thinking_budget and dialect.thinking_budget_key:
        fields[dialect.thinking_budget_key] = chat.thinking_budget
    return fields


def thinking_switch(is_on: bool) -> dict[str, bool]:
    """Returns the arguments for a chat template. Templates have two names for the switch."""
    return dict.fromkeys(("enable_thinking", "thinking"), is_on)
