"""Parses OpenAI's chat and completion replies, whole or as a stream cut anywhere, for translators. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from hostler_common.errors import RequestError, reply_too_large
from hostler_common.lines import LineBuffer

_CALL_BYTES = 256  # what a tool call counts as, beyond its text


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | dict[str, msgspec.Raw] | None = None


class _CallDelta(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it
    tool_calls: list[_CallDelta] | None = None


class Logprob(msgspec.Struct, omit_defaults=True):
    token: str
    logprob: float | None
    bytes: list[int] | None = None
    top_logprobs: "list[Logprob] | None" = None


class _Logprobs(msgspec.Struct):
    content: list[Logprob] | None = None


class Choice(msgspec.Struct):
    index: int = 0
    delta: Delta | None = None
    message: Delta | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class EngineTimings(msgspec.Struct):
    """The `timings` that llama-server adds to a reply."""

    cache_n: int = 0
    prompt_n: int = 0
    prompt_ms: float = 0
    predicted_n: int = 0
    predicted_ms: float = 0


class _Event(msgspec.Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    timings: EngineTimings | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


@dataclass
class ToolCallParts:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class Piece(NamedTuple):
    """What one event adds to the reply. Its part of a tool call goes to the parser's `calls`."""

    text: str
    thinking: str
    logprobs: list[Logprob]
    size: int  # The event's bytes.


class ReplyParser:
    """Parses one reply. It gives text as it comes, and keeps the tool calls, usage and finish reason.

    An error in a stream is raised by the next call, so that the text before it can still be sent.
    """

    def __init__(self, limit: int, unexpected: Callable[[bytes], RequestError]) -> None:
        """`limit` is for a line, and for all that is held. `unexpected` makes the error for a bad reply."""
        self.calls: dict[int, ToolCallParts] = {}
        self.usage: Usage | None = None
        self.timings: EngineTimings | None = None
        self.finish_reason = ""
        self._limit = limit
        self._unexpected = unexpected
        self._lines = LineBuffer(limit)
        self._held = 0
        self._fault = b""

    def body(self, data: bytes) -> list[Piece]:
        """Parses a reply that is not a stream. `finish` must follow."""
        return self._take(data)

    def feed(self, chunk: bytes) -> list[Piece]:
        if self._fault:
            raise self._unexpected(self._fault)
        return self._take_lines(self._lines.feed(chunk))

    def finish(self) -> list[Piece]:
        """Parses any last line. Raises unless the model has finished."""
        pieces = self._take_lines(self._lines.finish())
        if self._fault or not self.finish_reason:
            raise self._unexpected(self._fault or b"it ended before the model had finished")
        return pieces

    def count_held(self, size: int) -> None:
        """Counts bytes that stay in memory until the reply ends. Raises past the limit."""
        self._held += size
        if self._held > self._limit:
            raise reply_too_large("the reply", self._limit)

    def _take_lines(self, lines: bytes) -> list[Piece]:
        pieces = []
        for line in lines.splitlines():
            if self._fault:
                break
            if line.startswith(b"data:"):
                pieces += self._take(line[5:].strip())
            elif line.startswith(b"error:"):  # Older builds of llama-server send this.
                self._fault = line
        return pieces

    def _take(self, data: bytes) -> list[Piece]:
        if data in (b"", b"[DONE]"):
            self.finish_reason = self.finish_reason or ("stop" if data else "")
            return []
        try:
            event = _decode_event(data)
        except (ValueError, RecursionError):
            event = None
        if event is None or event.error is not None:
            self._fault = data
            return []
        self.usage, self.timings = event.usage or self.usage, event.timings or self.timings
        choice = event.choices[0] if event.choices else None
        if choice is None or choice.index:
            return []
        self.finish_reason = choice.finish_reason or self.finish_reason
        if choice.finish_reason in ("error", "abort"):
            self._fault = b"its finish_reason is " + self.finish_reason.encode()
        delta = choice.delta or choice.message or Delta(choice.text)
        for position, part in enumerate(delta.tool_calls or ()):
            self._add_to_call(part, position)
        text, thinking = delta.content or "", delta.reasoning_content or delta.reasoning or ""
        logprobs = (choice.logprobs.content if choice.logprobs else None) or []
        is_empty = not (text or thinking or logprobs or delta.tool_calls)
        return [] if is_empty else [Piece(text, thinking, logprobs, len(data))]

    def _add_to_call(self, piece: _CallDelta, position: int) -> None:
        call = self.calls.setdefault(position if piece.index is None else piece.index, ToolCallParts())
        function = piece.function or _Function()
        arguments = function.arguments or ""
        call.id, call.name = call.id or piece.id or "", call.name or function.name or ""
        if not isinstance(arguments, str):
            arguments = msgspec.json.encode(arguments).decode(errors="replace")
        call.arguments.append(arguments)
        self.count_held(len(arguments) + len(piece.id or "") + len(function.name or "") + _CALL_BYTES)
