"""Reads the token counts out of a reply as it passes, or estimates them. No I/O.

Counts are found by pattern, as parsing every event would cost more than relaying it. A model's text cannot
pass for one, because the quotes in a JSON string are escaped.
"""

import re
from typing import NamedTuple

from hostler_common.api_paths import (
    EMBEDDING_PATHS,
    KOBOLD_STREAM,
    OLLAMA_PATHS,
    RERANK_PATHS,
    TOKEN_COUNT_PATHS,
)

BYTES_PER_TOKEN = 4
EDGE_BYTES = 4096  # engines put the counts near one end of a long reply

_COUNT = re.compile(
    rb'"((?:prompt|completion|output|(?:cache_read_|cache_creation_)?input)_tokens'
    rb'|(?:prompt_)?eval_count|(?:cache|prompt|predicted)_n)": ?([0-9]{1,9})(?![0-9])'
)
_NO_CHOICES = re.compile(rb'"choices": ?\[\]')
_FINISHED = re.compile(rb'"finish_reason": ?"')
_ONLY_LOADED = re.compile(rb'("done_reason":"(un)?load"|"embeddings?":\[\])\}\s*\Z')
_BASE64 = re.compile(rb"[A-Za-z0-9+/=\\]+")
_SAMPLES, _SAMPLE_BYTES = 256, 200


class _Dialect(NamedTuple):
    prompt: tuple[bytes, ...]  # the fields that add up to it
    completion: bytes | None  # None where nothing is generated
    event: bytes = b""  # stands once in each streamed event that carries a token


_OPENAI = _Dialect((b"prompt_tokens",), b"completion_tokens", b'"choices"')
_OLLAMA = _Dialect((b"prompt_eval_count",), b"eval_count", b'"done"')
_DIALECTS = {
    **dict.fromkeys((*EMBEDDING_PATHS, *RERANK_PATHS), _Dialect(_OPENAI.prompt, None)),
    **dict.fromkeys(OLLAMA_PATHS, _OLLAMA),
    **dict.fromkeys(OLLAMA_PATHS & EMBEDDING_PATHS, _Dialect(_OLLAMA.prompt, None)),
    "/v1/responses": _Dialect((b"input_tokens",), b"output_tokens", b'.delta"'),
    "/v1/messages": _Dialect(
        (b"input_tokens", b"cache_read_input_tokens", b"cache_creation_input_tokens"),
        b"output_tokens",
        b'"content_block_delta"',
    ),
    KOBOLD_STREAM: _OPENAI._replace(event=b'"token"'),
}


class Tokens(NamedTuple):
    prompt: int = 0
    completion: int = 0
    is_estimate: bool = False


class BodyMeter:
    """For a reply that is one JSON object."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._head = self._tail = b""
        self._size = 0

    def feed(self, data: bytes, *, end: bool) -> bytes:
        """Returns what the client is to get."""
        if self._size >= EDGE_BYTES:
            self._tail = (self._tail + data[-EDGE_BYTES:])[-EDGE_BYTES:]
        elif len(joined := self._head + data) <= 2 * EDGE_BYTES:
            self._head = joined
        else:
            self._head, self._tail = joined[:EDGE_BYTES], joined[-EDGE_BYTES:]
        self._size += len(data)
        return data

    def tokens(self, request: bytes) -> Tokens:
        dialect, text, counts = _DIALECTS.get(self._path, _OPENAI), self._head + self._tail, {}
        for field in (*dialect.prompt, dialect.completion):
            # From the end, as a tool call's arguments may have fields of the same names.
            if (
                field
                and (start := text.rfind(b'"%s":' % field)) >= 0
                and (found := _COUNT.match(text, start))
            ):
                counts[field] = found[2]
        if not counts and self._path in OLLAMA_PATHS and _ONLY_LOADED.search(text):
            return Tokens()
        return _settle(self._path, counts, request, self._size // BYTES_PER_TOKEN)


class StreamMeter:
    """For SSE or NDJSON, cut anywhere."""

    def __init__(self, path: str, *, hides_usage: bool) -> None:
        """`hides_usage` removes the usage event of a chat or a completion."""
        self._path = path
        self._event = _DIALECTS.get(path, _OPENAI).event
        self._hides_usage = hides_usage
        self._partial = bytearray()  # the node bounds a line
        self._counts: dict[bytes, bytes] = {}
        self._events = 0  # that have come since the last count
        self._finished_choices = 0  # their tokens
        self._skips_blank_line = False

    def feed(self, data: bytes, *, end: bool) -> bytes:
        """Returns what the client is to get."""
        if self._partial or not (end or data.endswith(b"\n")):
            data = self._whole_lines(data, end)
        if self._skips_blank_line or _may_have_counts(data):
            return b"".join([line for line in data.splitlines(keepends=True) if self._read_line(line)])
        self._events += data.count(self._event)
        return data

    def tokens(self, request: bytes) -> Tokens:
        tokens = _settle(self._path, self._counts, request, self._events)
        if self._finished_choices:
            tokens = tokens._replace(completion=self._finished_choices)
        if self._events and not tokens.is_estimate:  # it was cut short after an early count
            return Tokens(tokens.prompt, tokens.completion + self._events, is_estimate=True)
        return tokens

    def _whole_lines(self, data: bytes, end: bool) -> bytes:
        cut = len(data) if end else data.rfind(b"\n") + 1
        lines = b""
        if cut or end:
            lines, self._partial = b"".join((self._partial, data[:cut])), bytearray()
        self._partial += data[cut:]
        return lines

    def _read_line(self, line: bytes) -> bool:
        """Returns whether the client gets it."""
        follows_hidden_event, self._skips_blank_line = self._skips_blank_line, False
        if line.isspace():
            return not follows_hidden_event
        self._events += self._event in line
        if not (_may_have_counts(line) and (counts := dict(_COUNT.findall(line)))):
            return True
        is_usage_event = _NO_CHOICES.search(line) is not None
        if b"predicted_n" in counts and self._event == _OPENAI.event:
            # llama-server's `timings`. Each of several choices has its own.
            prompt = int(counts.get(b"cache_n", 0)) + int(counts.get(b"prompt_n", 0))
            counts = {
                b"prompt_tokens": b"%d" % prompt,
                b"completion_tokens": counts[b"predicted_n"],
                **counts,
            }
            if is_usage_event or _FINISHED.search(line):
                self._finished_choices += int(counts[b"completion_tokens"])
        self._counts |= counts
        if _DIALECTS.get(self._path, _OPENAI).completion in counts:
            self._events = 0
        self._skips_blank_line = is_usage_event and self._hides_usage
        return not self._skips_blank_line


def _may_have_counts(data: bytes) -> bool:
    """Cheaper than the pattern. A line is held to it too, so it reads the same whatever it arrives with."""
    return b'_tokens"' in data or b'predicted_n"' in data or b'eval_count"' in data


def _settle(path: str, counts: dict[bytes, bytes], request: bytes, guessed_completion: int) -> Tokens:
    if path in TOKEN_COUNT_PATHS:
        return Tokens()
    dialect = _DIALECTS.get(path, _OPENAI)
    parts = [int(counts[field]) for field in dialect.prompt if field in counts]
    prompt = sum(parts) if parts else _text_bytes(request) // BYTES_PER_TOKEN
    if dialect.completion is None:
        return Tokens(prompt, 0, not parts)
    if dialect.completion in counts:
        return Tokens(prompt, int(counts[dialect.completion]), not parts)
    return Tokens(prompt, guessed_completion, is_estimate=True)


def _text_bytes(body: bytes) -> int:
    """Its size without images, each of which would count as a book. Sampled, as a body may be very large."""
    if len(body) < 10 * _SAMPLE_BYTES:
        return len(body)
    starts = range(0, len(body) - _SAMPLE_BYTES, max(len(body) // _SAMPLES, _SAMPLE_BYTES))
    text = sum(_BASE64.fullmatch(body, start, start + _SAMPLE_BYTES) is None for start in starts)
    return len(body) * text // len(starts)
