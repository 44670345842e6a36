"""Builds a chat's messages in the form that the strictest chat templates demand. No I/O.

There is one system message, at the start. Turns alternate, and each tool result follows its call.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from hostler_node.inference.chat.text import Text, concatenated, joined


class Image(NamedTuple):
    url: Text


Part = Text | Image


class _Turn:
    __slots__ = ("call_id", "calls", "parts", "role", "thinking")

    def __init__(self, role: str, call_id: str = "") -> None:
        self.role = role
        self.call_id = call_id
        self.parts: list[Part] = []
        self.thinking: list[Text] = []
        self.calls: list[dict[str, Any]] = []

    def as_message(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": self.role, "content": _content(self.parts)}
        if self.thinking:
            message["reasoning_content"] = joined(self.thinking)
        if self.calls:
            message["tool_calls"] = self.calls
        if self.role == "tool":
            message["tool_call_id"] = self.call_id
        return message


class Conversation:
    def __init__(self) -> None:
        self.call_ids: set[str] = set()
        self._turns: list[_Turn] = []

    @property
    def is_empty(self) -> bool:
        return not self._turns

    @property
    def image_urls(self) -> list[Text]:
        parts = (part for turn in self._turns if turn.role == "user" for part in turn.parts)
        return [part.url for part in parts if isinstance(part, Image)]

    @property
    def ends_with_assistant(self) -> bool:
        return self._last_role == "assistant"

    @property
    def _last_role(self) -> str:
        return self._turns[-1].role if self._turns else ""

    def add_system(self, text: Text) -> None:
        """A late instruction stays where it is, as moving it to the start would spoil the prompt cache."""
        if len(text) <= 2:
            return
        if self._last_role in ("", "system"):
            self._turn("system").parts.append(text)
        else:
            turn = self._turn("tool" if self._last_role == "tool" else "user")
            turn.parts.append(concatenated("<system>\n", text, "\n</system>"))

    def add_user(self, parts: Iterable[Part]) -> None:
        self._turn("user").parts += parts

    def add_reply(self, text: Text) -> None:
        if len(text) > 2:
            self._turn("assistant").parts.append(text)

    def add_thinking(self, text: Text) -> None:
        if len(text) > 2:
            self._turn("assistant").thinking.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        self.call_ids.add(call_id)
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").calls.append(call)

    def add_result(self, call_id: str, parts: list[Part]) -> None:
        """A tool's message can hold only text, so its images go into the user's next."""
        turns, result = self._turns, _Turn("tool", call_id)
        result.parts = [part for part in parts if not isinstance(part, Image)]
        is_interrupted = (
            self._last_role == "user" and len(turns) > 1 and (turns[-2].role == "tool" or turns[-2].calls)
        )
        turns.insert(len(turns) - bool(is_interrupted), result)
        if len(result.parts) < len(parts):
            self.add_user(part for part in parts if isinstance(part, Image))

    def encoded(self) -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode([turn.as_message() for turn in self._turns]))

    def _turn(self, role: str) -> _Turn:
        if self._last_role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def _content(parts: list[Part]) -> Text | list[dict[str, Any]]:
    """Gives plain text where there is no image, as many templates cannot read a list."""
    texts = [part for part in parts if not isinstance(part, Image)]
    if len(texts) == len(parts):
        return joined(texts)
    return [
        {"type": "image_url", "image_url": {"url": part.url}}
        if isinstance(part, Image)
        else {"type": "text", "text": part}
        for part in parts
    ]
