"""Parses a reply to a chat, a completion or an infill, whole or as a stream cut anywhere. No I/O."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec

from hostler_common.errors import RequestError, reply_too_large
from hostler_common.lines import LineBuffer

_CALL_BYTES = 256  # what a tool call counts as, beyond its text

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**40)]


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
    # vLLM and SGLang name the stop sequence in these.
    stop_reason: Any = None
    matched_stop: Any = None


class _TokenDetails(msgspec.Struct):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class Usage(msgspec.Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None


class EngineTimings(msgspec.Struct):
    """The `timings` that llama-server adds to a reply."""

    cache_n: Count = 0
    prompt_n: Count = 0
    prompt_ms: float = 0
    predicted_n: Count = 0
    predicted_ms: float = 0


class _Event(msgspec.Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    timings: EngineTimings | None = None
    error: Any = None
    # A reply to an infill has these in place of `choices` and `usage`.
    content: Any = None
    stop: Any = None
    stop_type: Any = None
    tokens_evaluated: Count | None = None
    tokens_predicted: Count | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


@dataclass(eq=False)
class ToolCallParts:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class Piece(NamedTuple):
    """What one event adds to the reply."""

    text: str
    thinking: str
    logprobs: list[Logprob]
    size: int  # The event's bytes.
    calls: list[ToolCallParts]  # The event has begun these, or added to them.


class Counts(NamedTuple):
    prompt: int
    completion: int
    cached: int = 0  # of the prompt's
    reasoning: int = 0  # of the completion's


class ReplyParser:
    """Parses one reply. It gives text as it comes, and keeps the tool calls, usage and finish reason.

    Each event is read only as its piece is taken, so nothing depends on where the stream was cut.
    An error in a stream is raised by the next call, so that the text before it can still be sent.
    """

    def __init__(self, limit: int, unexpected: Callable[[bytes], RequestError]) -> None:
        """`limit` is for a line, and for all that is held. `unexpected` makes the error for a bad reply."""
        self.calls: list[ToolCallParts] = []
        self.usage: Usage | None = None
        self.timings: EngineTimings | None = None
        self.finish_reason = ""
        self.stop_sequence = ""  # The one that ended the reply, if the engine says.
        self._limit = limit
        self._unexpected = unexpected
        self._lines = LineBuffer(limit)
        self._calls_by_index: dict[int, ToolCallParts] = {}
        self._held = 0
        self._fault = b""

    def body(self, data: bytes) -> Iterator[Piece]:
        """Parses a reply that is not a stream. `finish` must follow."""
        if piece := self._take(data):
            yield piece

    def feed(self, chunk: bytes) -> Iterator[Piece]:
        if self._fault:
            raise self._unexpected(self._fault)
        return self._take_lines(self._lines.feed(chunk))

    def finish(self) -> Iterator[Piece]:
        """Parses any last line. Raises unless the model has finished."""
        yield from self._take_lines(self._lines.finish())
        if self._fault or not self.finish_reason:
            raise self._unexpected(self._fault or b"it ended before the model had finished")

    def counts(self) -> Counts | None:
        """Returns the engine's counts so far, if it has given any."""
        usage, timings = self.usage, self.timings
        cached = timings.cache_n if timings else 0
        if usage and usage.prompt_tokens:
            prompt, completion = usage.prompt_tokens, usage.completion_tokens or 0
            cached = (usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens) or cached
            details = usage.completion_tokens_details
            reasoning = (details and details.reasoning_tokens) or 0
            return Counts(prompt, completion, min(cached, prompt), reasoning)
        return Counts(cached + timings.prompt_n, timings.predicted_n, cached) if timings else None

    def count_held(self, size: int) -> None:
        """Counts bytes that stay in memory until the reply ends. Raises past the limit."""
        self._held += size
        if self._held > self._limit:
            raise reply_too_large("the reply", self._limit)

    def _take_lines(self, lines: bytes) -> Iterator[Piece]:
        for line in lines.splitlines():
            if self._fault:
                break
            if line.startswith(b"data:"):
                if piece := self._take(line[5:].strip()):
                    yield piece
            elif line.startswith(b"error:"):  # Older builds of llama-server send this.
                self._fault = line

    def _take(self, data: bytes) -> Piece | None:
        if data in (b"", b"[DONE]"):
            self.finish_reason = self.finish_reason or ("stop" if data else "")
            return None
        try:
            event = _decode_event(data)
        except (ValueError, RecursionError):
            event = None
        if event is None or event.error is not None:
            self._fault = data
            return None
        if event.choices is None and isinstance(event.content, str):
            event = _from_infill(event)
        self.usage, self.timings = event.usage or self.usage, event.timings or self.timings
        choice = event.choices[0] if event.choices else None
        if choice is None or choice.index:
            return None
        if choice.finish_reason:
            self._note_ending(choice)
        delta = choice.delta or choice.message or Delta(choice.text)
        calls = (
            [self._add_to_call(part, n) for n, part in enumerate(delta.tool_calls)]
            if delta.tool_calls
            else []
        )
        text, thinking = delta.content or "", delta.reasoning_content or delta.reasoning or ""
        logprobs = (choice.logprobs.content if choice.logprobs else None) or []
        return (
            Piece(text, thinking, logprobs, len(data), calls)
            if text or thinking or logprobs or calls
            else None
        )

    def _note_ending(self, choice: Choice) -> None:
        self.finish_reason = choice.finish_reason or ""
        if self.finish_reason in ("error", "abort"):
            self._fault = b"its finish_reason is " + self.finish_reason.encode()
        stop = choice.stop_reason or choice.matched_stop
        self.stop_sequence = stop if isinstance(stop, str) else ""

    def _add_to_call(self, piece: _CallDelta, position: int) -> ToolCallParts:
        index, function = position if piece.index is None else piece.index, piece.function or _Function()
        call = self._calls_by_index.get(index)
        # Some servers give every call the same index, or none.
        if call is None or (function.name and piece.id and call.id and piece.id != call.id):
            call = self._calls_by_index[index] = ToolCallParts()
            self.calls.append(call)
        arguments = function.arguments or ""
        call.id, call.name = call.id or piece.id or "", call.name or function.name or ""
        if not isinstance(arguments, str):
            arguments = msgspec.json.encode(arguments).decode(errors="replace")
        call.arguments.append(arguments)
        self.count_held(len(arguments) + len(piece.id or "") + len(function.name or "") + _CALL_BYTES)
        return call


def _from_infill(event: _Event) -> _Event:
    finish_reason = ("length" if event.stop_type == "limit" else "stop") if event.stop is True else None
    choice = Choice(text=event.content, finish_reason=finish_reason)
    return _Event([choice], Usage(event.tokens_evaluated, event.tokens_predicted), event.timings)
