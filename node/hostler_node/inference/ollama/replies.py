"""Turns OpenAI's chat and completion replies into Ollama's, whole or as a stream cut anywhere. No I/O."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from hostler_common import exact_json
from hostler_common.apis import ollama
from hostler_common.apis.base import JSON, NDJSON, ApiRoute
from hostler_common.apis.token_meter import Tokens
from hostler_common.errors import RequestError
from hostler_node.inference.ollama import context
from hostler_node.inference.ollama.messages import made_up_id
from hostler_node.inference.ollama.requests import Translation
from hostler_node.inference.ollama.stopwatch import Stopwatch, nanoseconds
from hostler_node.inference.openai_reply import Logprob, Piece, ReplyParser

_encode = msgspec.json.Encoder().encode


def empty_reply(route: ApiRoute, model: str, reason: str, stopwatch: Stopwatch) -> bytes:
    """Returns the reply to a request that only loads or unloads."""
    replies = {ollama.EMBED: {"model": model, "embeddings": []}, ollama.EMBEDDINGS: {"embedding": []}}
    return _encode(
        replies.get(route) or {**_reply(route, model, stopwatch, "", ""), "done": True, "done_reason": reason}
    )


def _reply(route: ApiRoute, model: str, stopwatch: Stopwatch, text: str, thinking: str) -> dict[str, Any]:
    reply: dict[str, Any] = {"model": model, "created_at": stopwatch.now()}
    if route == ollama.CHAT:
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
        unexpected: Callable[[bytes], RequestError],
        on_counts: Callable[[Tokens], None] = lambda tokens: None,
    ) -> None:
        """`limit` is for a line, and for all that is held. `unexpected` makes the error for a bad reply.

        `on_counts` is given the engine's counts so far, for which Ollama's stream has no place.
        """
        self.stream_type: str | None = NDJSON if translation.stream else JSON
        self.body_type: str | None = None
        self.is_done = False
        self._asked = translation
        self._model = model
        self._stopwatch = stopwatch
        self._unexpected = unexpected
        self._on_counts = on_counts
        self._parser = ReplyParser(limit, unexpected)
        self._is_streamed = translation.stream
        self._text: list[str] = []  # this and the next two are kept only if the last object needs them
        self._thinking: list[str] = []
        self._logprobs: list[Logprob] = []
        self._context_size = 0
        self._first_token_at: float | None = None

    def body(self, data: bytes) -> bytes:
        self._is_streamed = False
        self._translated(self._parser.body(data))
        self._first_token_at = None
        return self.finish()

    def feed(self, chunk: bytes) -> bytes:
        lines = self._translated(self._parser.feed(chunk))
        if counts := self._parser.counts():
            self._on_counts(Tokens(counts.prompt, counts.completion))
        return lines

    def finish(self) -> bytes:
        lines = self._translated(self._parser.finish())
        reply = self._reply("".join(self._text), "".join(self._thinking), self._logprobs)
        if calls := self._whole_calls():
            reply["message"]["tool_calls"] = calls
        if self._is_streamed:
            if calls:
                lines += _encode(reply) + b"\n"
            reply = self._reply("", "", None)
        return lines + _encode(reply | self._ending()) + (b"\n" if self._is_streamed else b"")

    def _translated(self, pieces: Iterable[Piece]) -> bytes:
        """Returns the lines to send now, and keeps what the last object will need."""
        lines = b""
        for text, thinking, logprobs, size, _ in pieces:
            if self._first_token_at is None:
                self._first_token_at = self._stopwatch.clock()
            for entry in logprobs:
                entry.top_logprobs = (entry.top_logprobs or [])[: self._asked.top_logprobs] or None
            if not self._is_streamed:
                self._parser.count_held(size)
                self._text.append(text)
                self._thinking.append(thinking)
                self._logprobs += logprobs
                continue
            if self._asked.history is not None and self._context_size <= context.MAX_CONTEXT_BYTES:
                self._context_size += len(text)
                self._text.append(text)
            if text or thinking or logprobs:
                lines += _encode(self._reply(text, thinking, logprobs)) + b"\n"
        return lines

    def _reply(self, text: str, thinking: str, logprobs: list[Logprob] | None) -> dict[str, Any]:
        reply = _reply(self._asked.asked_route, self._model, self._stopwatch, text, thinking)
        reply["done"] = False
        if logprobs:
            reply["logprobs"] = logprobs
        return reply

    def _whole_calls(self) -> list[dict[str, Any]]:
        calls: list[dict[str, Any]] = []
        for call in self._parser.calls if self._asked.asked_route == ollama.CHAT else ():
            text, is_cut_short = "".join(call.arguments).strip(), self._parser.finish_reason == "length"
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
        """Returns the fields of the last object. The counts come last, where the master looks for them."""
        ending: dict[str, Any] = {
            "done": True,
            "done_reason": "length" if self._parser.finish_reason == "length" else "stop",
        }
        if (history := self._asked.history) is not None:
            ending["context"] = context.pack(
                [*history, {"role": "assistant", "content": "".join(self._text)}]
            )
        stopwatch, counts = self._stopwatch, self._parser.counts()
        first_token_at = self._first_token_at or stopwatch.sent_at
        prompt_seconds, eval_seconds = first_token_at - stopwatch.sent_at, stopwatch.clock() - first_token_at
        if timings := self._parser.timings:
            prompt_seconds = timings.prompt_ms / 1000 or prompt_seconds
            eval_seconds = timings.predicted_ms / 1000 or eval_seconds
        figures = {
            "prompt_eval_count": counts.prompt if counts else None,
            # A whole reply without timings does not show it, and any figure would make a false rate.
            "prompt_eval_duration": nanoseconds(prompt_seconds) if timings or self._first_token_at else None,
            "eval_count": counts.completion if counts else None,
            "eval_duration": nanoseconds(eval_seconds),
        }
        return ending | stopwatch.durations() | {key: n for key, n in figures.items() if n is not None}
