"""Turns OpenAI's chat and completion replies into Ollama's, whole or as a stream cut anywhere. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from hostler_common import exact_json
from hostler_common.errors import Refusal, reply_too_large
from hostler_common.lines import LineBuffer
from hostler_node.inference.ollama import context
from hostler_node.inference.ollama.messages import made_up_id
from hostler_node.inference.ollama.requests import Translation
from hostler_node.inference.ollama.stopwatch import Stopwatch, nanoseconds
from hostler_node.wire.exchange import JSON, NDJSON

_CALL_BYTES = 256  # what a tool call counts as, beyond its text


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | dict[str, msgspec.Raw] | None = None


class _CallDelta(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it
    tool_calls: list[_CallDelta] | None = None


class _Logprob(msgspec.Struct, omit_defaults=True):
    token: str
    logprob: float | None
    bytes: list[int] | None = None
    top_logprobs: "list[_Logprob] | None" = None


class _Logprobs(msgspec.Struct):
    content: list[_Logprob] | None = None


class _Choice(msgspec.Struct):
    index: int = 0
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Timings(msgspec.Struct):
    """llama-server's."""

    cache_n: int = 0
    prompt_n: int = 0
    prompt_ms: float = 0
    predicted_n: int = 0
    predicted_ms: float = 0


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    timings: _Timings | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode
_encode = msgspec.json.Encoder().encode


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


def empty_reply(path: str, model: str, reason: str, stopwatch: Stopwatch) -> bytes:
    """For a request that only loads or unloads."""
    replies = {"/api/embed": {"model": model, "embeddings": []}, "/api/embeddings": {"embedding": []}}
    return _encode(
        replies.get(path) or {**_reply(path, model, stopwatch, "", ""), "done": True, "done_reason": reason}
    )


def _reply(path: str, model: str, stopwatch: Stopwatch, text: str, thinking: str) -> dict[str, Any]:
    reply: dict[str, Any] = {"model": model, "created_at": stopwatch.now()}
    if path == "/api/chat":
        holder = reply["message"] = {"role": "assistant", "content": text}
    else:
        holder, reply["response"] = reply, text
    if thinking:
        holder["thinking"] = thinking
    return reply


class Replies:
    """Translates one reply. Text goes out as it comes; tool calls go out whole, before the last line."""

    def __init__(
        self,
        translation: Translation,
        model: str,
        stopwatch: Stopwatch,
        limit: int,
        unexpected: Callable[[bytes], Refusal],
    ) -> None:
        """`limit` is for a line, and for all that is held. `unexpected` makes the error for a bad reply."""
        self.stream_type: str | None = NDJSON if translation.stream else JSON
        self._asked = translation
        self._model = model
        self._stopwatch = stopwatch
        self._limit = limit
        self._unexpected = unexpected
        self._lines = LineBuffer(limit)
        self._is_streamed = translation.stream
        self._text: list[str] = []  # this and the next two are kept only if the last object needs them
        self._thinking: list[str] = []
        self._logprobs: list[_Logprob] = []
        self._calls: dict[int, _Call] = {}
        self._held = 0
        self._usage: Usage | None = None
        self._timings: _Timings | None = None
        self._finish_reason = ""
        self._first_token_at: float | None = None
        self._fault = b""

    def body(self, data: bytes) -> bytes:
        self._is_streamed = False
        self._take(data)
        self._first_token_at = None
        return self.finish()

    def feed(self, chunk: bytes) -> bytes:
        if self._fault:  # it waited, so that the client got the text before it
            raise self._unexpected(self._fault)
        return self._take_lines(self._lines.feed(chunk))

    def finish(self) -> bytes:
        lines = self._take_lines(self._lines.finish())
        if self._fault or not self._finish_reason:
            raise self._unexpected(self._fault or b"it ended before the model had finished")
        reply = self._reply("".join(self._text), "".join(self._thinking), self._logprobs)
        if calls := self._whole_calls():
            reply["message"]["tool_calls"] = calls
        if self._is_streamed:
            if calls:
                lines += _encode(reply) + b"\n"
            reply = self._reply("", "", None)
        return lines + _encode(reply | self._ending()) + b"\n" * self._is_streamed

    def _take_lines(self, lines: bytes) -> bytes:
        translated = b""
        for line in lines.splitlines():
            if self._fault:
                break
            if line.startswith(b"data:"):
                translated += self._take(line[5:].strip())
            elif line.startswith(b"error:"):  # older builds of llama-server
                self._fault = line
        return translated

    def _take(self, data: bytes) -> bytes:
        if data in (b"", b"[DONE]"):
            self._finish_reason = self._finish_reason or ("stop" if data else "")
            return b""
        try:
            event = _decode_event(data)
        except (ValueError, RecursionError):
            self._fault = data
            return b""
        if event.error is not None:
            self._fault = data
            return b""
        self._usage, self._timings = event.usage or self._usage, event.timings or self._timings
        choice = event.choices[0] if event.choices else None
        if choice is None or choice.index:
            return b""
        if choice.finish_reason:
            self._finish_reason = choice.finish_reason
            if choice.finish_reason in ("error", "abort"):
                self._fault = b"its finish_reason is " + choice.finish_reason.encode()
        return self._take_choice(choice, len(data))

    def _take_choice(self, choice: _Choice, size: int) -> bytes:
        delta = choice.delta or choice.message or _Delta(choice.text)
        text, thinking = delta.content or "", delta.reasoning_content or delta.reasoning or ""
        logprobs = choice.logprobs.content if choice.logprobs else None
        if not (text or thinking or logprobs or delta.tool_calls):
            return b""
        if self._first_token_at is None:
            self._first_token_at = self._stopwatch.clock()
        for position, piece in enumerate(delta.tool_calls or ()):
            self._add_to_call(piece, position)
        for entry in logprobs or ():
            entry.top_logprobs = (entry.top_logprobs or [])[: self._asked.top_logprobs] or None
        if not self._is_streamed:
            self._hold(size)
            self._text.append(text)
            self._thinking.append(thinking)
            self._logprobs += logprobs or ()
            return b""
        if self._asked.history is not None and self._held <= context.MAX_CONTEXT_BYTES:
            self._held += len(text)
            self._text.append(text)
        return _encode(self._reply(text, thinking, logprobs)) + b"\n" if text or thinking or logprobs else b""

    def _add_to_call(self, piece: _CallDelta, position: int) -> None:
        call = self._calls.setdefault(position if piece.index is None else piece.index, _Call())
        function = piece.function or _Function()
        arguments = function.arguments or ""
        call.id, call.name = call.id or piece.id or "", call.name or function.name or ""
        call.arguments.append(
            arguments if isinstance(arguments, str) else _encode(arguments).decode(errors="replace")
        )
        self._hold(len(call.arguments[-1]) + len(piece.id or "") + len(function.name or "") + _CALL_BYTES)

    def _hold(self, size: int) -> None:
        self._held += size
        if self._held > self._limit:
            raise reply_too_large("the reply", self._limit)

    def _reply(self, text: str, thinking: str, logprobs: list[_Logprob] | None) -> dict[str, Any]:
        reply = _reply(self._asked.asked_path, self._model, self._stopwatch, text, thinking)
        reply["done"] = False
        if logprobs:
            reply["logprobs"] = logprobs
        return reply

    def _whole_calls(self) -> list[dict[str, Any]]:
        calls: list[dict[str, Any]] = []
        for call in self._calls.values() if self._asked.asked_path == "/api/chat" else ():
            text, is_cut_short = "".join(call.arguments).strip(), self._finish_reason == "length"
            try:
                arguments = exact_json.members(text or ("" if is_cut_short else "{}"))
            except (ValueError, RecursionError):
                if is_cut_short:  # which `done_reason` says
                    continue
                raise self._unexpected(
                    b"a tool call's arguments are no JSON object: " + text.encode()
                ) from None
            function = {"index": len(calls), "name": call.name, "arguments": arguments}
            calls.append({"id": call.id or made_up_id(len(calls)), "function": function})
        return calls

    def _ending(self) -> dict[str, Any]:
        """The counts come last, where the master looks for them."""
        ending: dict[str, Any] = {
            "done": True,
            "done_reason": "length" if self._finish_reason == "length" else "stop",
        }
        if (history := self._asked.history) is not None:
            ending["context"] = context.pack(
                [*history, {"role": "assistant", "content": "".join(self._text)}]
            )
        stopwatch, usage = self._stopwatch, self._usage or Usage()
        first_token_at = self._first_token_at or stopwatch.sent_at
        prompt_seconds, eval_seconds = first_token_at - stopwatch.sent_at, stopwatch.clock() - first_token_at
        if timings := self._timings:
            usage = self._usage or Usage(timings.cache_n + timings.prompt_n, timings.predicted_n)
            prompt_seconds = timings.prompt_ms / 1000 or prompt_seconds
            eval_seconds = timings.predicted_ms / 1000 or eval_seconds
        figures = {
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(prompt_seconds),
            "eval_count": usage.completion_tokens,
            "eval_duration": nanoseconds(eval_seconds),
        }
        return ending | stopwatch.durations() | {key: n for key, n in figures.items() if n is not None}
