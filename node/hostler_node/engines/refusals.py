"""Recognises the refusals that engines give no code for, by how each words them. No I/O."""

import re
from typing import NamedTuple

_READ_BYTES = 4096  # An error may go on to quote the whole request.

_OVERFLOWS = [
    re.compile(wording.replace(b"TOKENS", rb"(?P<tokens>\d{1,9})").replace(b"LIMIT", rb"(?P<limit>\d{1,9})"))
    for wording in (
        # llama-server
        rb"\(TOKENS tokens\) (?:exceeds the available|is larger than the max) context size \(LIMIT",
        rb"\(TOKENS tokens\) (?:is|are) too large to process[^(]*\(current batch size: LIMIT",
        # SGLang
        rb"\(TOKENS tokens\) is longer than the model's context length \(LIMIT",
        # vLLM and OpenAI
        rb"Input length \(TOKENS\) exceeds model's maximum context length \(LIMIT",
        rb"maximum context length is LIMIT tokens(?:\D{0,80}TOKENS (?:input )?tokens)?",
    )
]
_CAP = re.compile(rb"max_(completion_|new_)?tokens|(completion|requested \d+ output) tokens|the completion")
_NO_ROOM = re.compile(rb"(?i)context|max_model_len|too large|exceed(s|ed)")
_SGLANGS_ROOM = re.compile(
    rb"supports at most (\d{1,9}) completion tokens"
    rb"|maximum context length of (\d{1,9}) tokens\. You requested a total of \d+ tokens: (\d{1,9}) "
)
_GRAMMAR = re.compile(rb"(?i)JSON schema conversion failed|failed to parse grammar")
_HINTS = re.compile(rb"(?i)reasoning|thinking|chat_template_kwargs")


class Overflow(NamedTuple):
    tokens: int
    limit: int


def overflow_in(error: bytes) -> Overflow | None:
    """Returns the figures of an error that says that the input is longer than the model can take."""
    for pattern in _OVERFLOWS:
        if found := pattern.search(error, 0, _READ_BYTES):
            limit = int(found["limit"])
            return Overflow(max(int(found["tokens"] or 0), limit + 1), limit)
    return None


def is_about_max_tokens(error: bytes) -> bool:
    """Returns whether an error says that the context has no room for as long a reply as was allowed."""
    return all(pattern.search(error, 0, _READ_BYTES) for pattern in (_CAP, _NO_ROOM))


def room_in(error: bytes) -> int | None:
    """Returns the longest reply that such an error says there is room for, if it gives the figures."""
    found = _SGLANGS_ROOM.search(error, 0, _READ_BYTES)
    context, *prompt = [int(group) for group in found.groups() if group] if found else [0]
    return max(context - sum(prompt), 0) or None


def is_about_grammar(error: bytes) -> bool:
    """Returns whether llama-server could not turn a schema into a grammar."""
    return _GRAMMAR.search(error, 0, _READ_BYTES) is not None


def is_about_thinking(error: bytes) -> bool:
    return _HINTS.search(error, 0, _READ_BYTES) is not None
