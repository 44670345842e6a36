"""Reads the token counts out of a reply as it passes, or estimates them. No I/O.

Counts are found by pattern, as parsing every event would cost more than relaying it. A model's text cannot
pass for one, because the quotes in a JSON string are escaped.
"""

import re
from functools import cache
from typing import NamedTuple

from hostler_common.apis.base import NDJSON, SSE, UsageFormat
from hostler_common.apis.token_estimate import BYTES_PER_TOKEN, estimate_tokens
from hostler_common.lines import LineBuffer

EDGE_BYTES = 4096  # engines put the counts near one end of a long reply
RUNNING_USAGE, RUNNING_TIMINGS = "usage", "timings"  # the members in which engines give their counts so far
_RUNNING_TIMINGS = re.compile(rb'("finish_reason": ?null[^\n]*), ?"timings": ?(\{[^{}]*\})')
_RUNNING_USAGE = re.compile(rb', ?"usage": ?(\{(?:[^{}]|\{[^{}]*\})*\})')
_CHOICE_INDEX = re.compile(rb'"choices": ?\[\{"index": ?(\d+)')
_FINGERPRINT = re.compile(rb', ?"system_fingerprint": ?"(?:[^"\\]|\\.)*"')
_FINISHED = re.compile(rb'"finish_reason": ?"')

Counts = dict[bytes, int]


class Tokens(NamedTuple):
    prompt: int = 0
    completion: int = 0
    is_estimate: bool = False


class BodyMeter:
    """Meters a reply that is one JSON object."""

    def __init__(self, usage: UsageFormat | None) -> None:
        self._usage = usage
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
        usage, text, counts = self._usage, self._head + self._tail, {}
        if usage is None:
            return Tokens()
        pattern, _ = _patterns(usage)
        for name in usage.fields:
            # From the end, as a tool call's arguments may have fields of the same names.
            if (start := text.rfind(b'"%s":' % name)) >= 0 and (found := pattern.match(text, start)):
                counts[name] = int(found[2])
        if not counts and usage.nothing_ran and usage.nothing_ran.search(text):
            return Tokens()
        return _settle(usage, counts, request, self._size // BYTES_PER_TOKEN)


class StreamMeter:
    """Meters a stream of SSE or NDJSON, which may be cut anywhere."""

    def __init__(self, usage: UsageFormat, *, hides_usage: bool) -> None:
        """`hides_usage` removes the event with the totals, for a client that did not ask for it."""
        self._usage = usage
        self._count, self._markers = _patterns(usage)
        self._hides_usage = hides_usage
        self._lines = LineBuffer()  # The node has already bounded each line.
        self._counts: Counts = {}
        self._events_since_count = 0
        self._finished_choices_tokens = 0
        self._skips_blank_line = False

    def feed(self, data: bytes, *, end: bool) -> bytes:
        """Returns what the client is to get."""
        return self._read_lines(self._whole_lines(data, end))

    def tokens(self, request: bytes) -> Tokens:
        tokens = _settle(self._usage, self._counts, request, self._events_since_count)
        if self._finished_choices_tokens:
            tokens = tokens._replace(completion=self._finished_choices_tokens)
        if self._events_since_count and not tokens.is_estimate:  # It was cut short after an early count.
            return Tokens(tokens.prompt, tokens.completion + self._events_since_count, is_estimate=True)
        return tokens

    def _whole_lines(self, data: bytes, end: bool) -> bytes:
        return self._lines.feed(data) + self._lines.finish() if end else self._lines.feed(data)

    def _read_lines(self, data: bytes) -> bytes:
        if self._skips_blank_line or self._may_have_counts(data):
            return b"".join([line for line in data.splitlines(keepends=True) if self._read_line(line)])
        self._events_since_count += data.count(self._usage.token_event)
        return data

    def _may_have_counts(self, data: bytes) -> bool:
        """Tests for a count more cheaply than the pattern does.

        Lines are tested too, so each reads the same in any chunk.
        """
        return any(map(data.__contains__, self._markers))

    def _read_line(self, line: bytes) -> bool:
        """Returns whether the client gets the line."""
        usage = self._usage
        follows_hidden_event, self._skips_blank_line = self._skips_blank_line, False
        if line.isspace():
            return not follows_hidden_event
        self._events_since_count += usage.token_event in line
        if not (self._may_have_counts(line) and (found := self._count.findall(line))):
            return True
        counts = {name: int(number) for name, number in found}
        if (choice := usage.per_choice) and usage.completion and choice.completion in counts:
            counts.setdefault(usage.prompt[0], sum(counts.get(name, 0) for name in choice.prompt))
            completion = counts.setdefault(usage.completion, counts[choice.completion])
            if usage.choice_end and usage.choice_end.search(line):
                self._finished_choices_tokens += completion
        self._counts |= counts
        if usage.completion in counts:
            self._events_since_count = 0
        self._skips_blank_line = bool(
            self._hides_usage and usage.usage_event and usage.usage_event.search(line)
        )
        return not self._skips_blank_line


class RunningUsageMeter(StreamMeter):
    """Meters a stream in which the node has had the counts put in every event, and takes them out again.

    The client then gets what the engine would have sent it. vLLM puts its fingerprint in the last event, so
    where that one is hidden, a choice's end waits for it and takes the fingerprint over.
    """

    def __init__(self, usage: UsageFormat, *, hides_usage: bool) -> None:
        super().__init__(usage, hides_usage=hides_usage)
        self._by_choice: dict[bytes, bytes] = {}  # the latest counts of each
        self._held = b""

    def feed(self, data: bytes, *, end: bool) -> bytes:
        sent = b"".join(map(self._for_client, self._whole_lines(data, end).splitlines(keepends=True)))
        return sent + self._held if end else sent

    def tokens(self, request: bytes) -> Tokens:
        if self._counts or not self._by_choice:
            return super().tokens(request)
        choices = [
            {name: int(n) for name, n in self._count.findall(text)} for text in self._by_choice.values()
        ]
        prompt = max(counts.get(self._usage.prompt[0], 0) for counts in choices)
        return Tokens(prompt, sum(counts.get(self._usage.completion, 0) for counts in choices))

    def _for_client(self, line: bytes) -> bytes:
        if (choice := _CHOICE_INDEX.search(line)) and (found := _RUNNING_USAGE.search(line, choice.end())):
            self._by_choice[choice[1]] = found[1]
            line = line[: found.start()] + line[found.end() :]
        elif not self._read_line(line):
            if (
                self._held
                and (fingerprint := _FINGERPRINT.search(line))
                and not _FINGERPRINT.search(self._held)
            ):
                event, brace, rest = self._held.rpartition(b"}")
                self._held = event + fingerprint[0] + brace + rest
            return b""
        if self._held and line.isspace():
            self._held += line
            return b""
        ends_choice = self._hides_usage and choice and _FINISHED.search(line)
        sent, self._held = (self._held, line) if ends_choice else (self._held + line, b"")
        return sent


class RunningTimingsMeter(StreamMeter):
    """Meters a stream in which the node has had `timings` put in every event, and leaves only the last."""

    _latest = b""

    def feed(self, data: bytes, *, end: bool) -> bytes:
        return self._read_lines(_RUNNING_TIMINGS.sub(self._take_out, self._whole_lines(data, end)))

    def tokens(self, request: bytes) -> Tokens:
        if self._counts or not self._latest:
            return super().tokens(request)
        last_event = StreamMeter(self._usage, hides_usage=False)
        last_event.feed(self._latest, end=True)
        return last_event.tokens(request)

    def _take_out(self, found: re.Match[bytes]) -> bytes:
        self._latest = found[2]
        return found[1]


Meter = BodyMeter | StreamMeter


def meter_for(
    usage: UsageFormat | None, content_type: str, running_counts: str, *, hides_usage: bool
) -> Meter:
    if usage is None or not content_type.startswith((SSE, NDJSON)):
        return BodyMeter(usage)
    kinds = {RUNNING_USAGE: RunningUsageMeter, RUNNING_TIMINGS: RunningTimingsMeter}
    return kinds.get(running_counts, StreamMeter)(usage, hides_usage=hides_usage)


@cache
def _patterns(usage: UsageFormat) -> tuple[re.Pattern[bytes], set[bytes]]:
    """Returns the pattern of a count, and the endings of which a line with totals has at least one."""
    choice = usage.per_choice or UsageFormat(())
    pattern = re.compile(rb'"(%s)": ?([0-9]{1,9})(?![0-9])' % b"|".join((*usage.fields, *choice.fields)))
    return pattern, {name[-7:] + b'"' for name in (*usage.fields, choice.completion) if name}


def _settle(usage: UsageFormat, counts: Counts, request: bytes, guessed_completion: int) -> Tokens:
    parts = [counts[name] for name in usage.prompt if name in counts]
    prompt = sum(parts) if parts else estimate_tokens(request)
    if usage.completion is None:
        return Tokens(prompt, 0, not parts)
    if usage.completion in counts:
        return Tokens(prompt, counts[usage.completion], not parts)
    return Tokens(prompt, guessed_completion, is_estimate=True)
