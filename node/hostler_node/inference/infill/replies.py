"""Gives the reply to an infill in a completion's shape, or the reverse. No I/O."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import msgspec

from hostler_common.apis import openai
from hostler_common.errors import RequestError
from hostler_node.inference.openai_reply import Counts, Piece, ReplyParser

Event = dict[str, Any]


class Shape(Protocol):
    stream_end: bytes

    def piece(self, text: str) -> Event: ...

    def last(
        self, text: str, is_cut_short: bool, counts: Counts | None, *, is_stream: bool
    ) -> list[Event]: ...


class CompletionShape:
    stream_end = b"data: " + openai.STREAM_END

    def __init__(self, head: Mapping[str, Any]) -> None:
        """`head` has the reply's `id`, `created` and `model`."""
        self._head = {**head, "object": "text_completion"}

    def piece(self, text: str, finish_reason: str | None = None) -> Event:
        choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish_reason}
        return {**self._head, "choices": [choice]}

    def last(self, text: str, is_cut_short: bool, counts: Counts | None, *, is_stream: bool) -> list[Event]:
        last = self.piece(text, "length" if is_cut_short else "stop")
        if counts is None:
            return [last]
        usage = {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.completion,
            "total_tokens": counts.prompt + counts.completion,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
        }
        return (
            [last, {**self._head, "choices": [], "usage": usage}] if is_stream else [last | {"usage": usage}]
        )


class InfillShape:
    stream_end = b""

    def __init__(self, model: str) -> None:
        self._model = model

    def piece(self, text: str) -> Event:
        return {"index": 0, "content": text, "stop": False}

    def last(self, text: str, is_cut_short: bool, counts: Counts | None, *, is_stream: bool) -> list[Event]:
        ending = {"stop": True, "model": self._model, "stop_type": "limit" if is_cut_short else "eos"}
        figures = {"tokens_evaluated": counts.prompt, "tokens_predicted": counts.completion} if counts else {}
        return [self.piece(text) | ending | {"truncated": False} | figures]


class TextReply:
    stream_type: str | None = None
    body_type: str | None = None
    is_done = False

    def __init__(self, shape: Shape, limit: int, unexpected: Callable[[bytes], RequestError]) -> None:
        self._shape = shape
        self._parser = ReplyParser(limit, unexpected)

    def body(self, data: bytes) -> bytes:
        text = "".join(piece.text for piece in (*self._parser.body(data), *self._parser.finish()))
        return msgspec.json.encode(self._last(text, is_stream=False)[0])

    def feed(self, chunk: bytes) -> bytes:
        return self._pieces(self._parser.feed(chunk))

    def finish(self) -> bytes:
        rest = self._pieces(self._parser.finish())
        return rest + _framed(self._last("", is_stream=True)) + self._shape.stream_end

    def _pieces(self, pieces: Iterable[Piece]) -> bytes:
        return _framed(self._shape.piece(piece.text) for piece in pieces)

    def _last(self, text: str, *, is_stream: bool) -> list[Event]:
        parser = self._parser
        return self._shape.last(text, parser.finish_reason == "length", parser.counts(), is_stream=is_stream)


def _framed(events: Iterable[Event]) -> bytes:
    return b"".join(b"data: %s\n\n" % msgspec.json.encode(event) for event in events)
