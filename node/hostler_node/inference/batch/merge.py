"""Joins the replies to a batch's parts into the one reply that its client expects. No I/O."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from hostler_common import exact_json
from hostler_common.apis import openai
from hostler_common.apis.base import ApiRoute, BatchFormat
from hostler_common.errors import BackendFailed, Phase
from hostler_node.inference.batch.split import Part

Members = dict[str, Raw]
_encode = msgspec.json.encode
_decode_items = msgspec.json.Decoder(list[Raw]).decode


class _Scored(msgspec.Struct):
    relevance_score: float | None = None
    score: float = 0


def malformed() -> BackendFailed:
    return BackendFailed("the engine's reply to a part of the batch cannot be read", phase=Phase.RUNNING)


class Merger:
    """Takes the parts' replies in any order, as bodies or as streams. Its methods raise ValueError."""

    def __init__(self, route: ApiRoute, form: BatchFormat, *, keeps_running_usage: bool) -> None:
        self._form = form
        self._count_keys = [name.decode() for name in route.usage.fields] if route.usage else []
        self._keeps_running_usage = keeps_running_usage
        self._first: Members | None = None  # It stays None if the replies are bare lists.
        self._results: dict[int, list[Raw]] = {}  # by the part's first index
        self._last_usages: dict[int, Raw] = {}  # of the streams that have not ended
        self._totals: dict[str, Any] = {}

    def add_body(self, part: Part, body: bytes) -> None:
        if not body.lstrip().startswith(b"["):
            reply = exact_json.members(body)
            self._first = self._first or reply
            self._add_counts(part, {key: reply[key] for key in ("usage", *self._count_keys) if key in reply})
            body = bytes(reply.get(self._form.results, b""))
        self._results[part.first_index] = _renumbered(body, part)

    def body(self, top_n: int | None) -> bytes:
        results = [result for _, some in sorted(self._results.items()) for result in some]
        if self._form.is_ranked:
            results = sorted(results, key=_score, reverse=True)[: top_n if top_n and top_n > 0 else None]
        if self._first is None:
            return _encode(results)
        return _encode({**self._first, self._form.results: results, **self._totals})

    def events(self, part: Part, lines: bytes) -> bytes:
        """Returns a part's whole lines as events of the one stream."""
        texts = (line[5:].strip() for line in lines.splitlines() if line.startswith(b"data:"))
        events = (self._event(part, exact_json.members(text)) for text in texts if text.startswith(b"{"))
        return b"".join(map(_framed, filter(None, events)))

    def end_stream(self, part: Part) -> None:
        if usage := self._last_usages.pop(part.first_index, None):
            self._add_counts(part, {"usage": usage})

    def last_events(self, *, with_usage: bool) -> bytes:
        usage = _framed({**(self._first or {}), self._form.results: [], **self._totals})
        return (usage if with_usage and self._totals else b"") + b"data: " + openai.STREAM_END

    def _event(self, part: Part, event: Members) -> dict[str, Any] | None:
        if self._first is None:
            self._first = {key: event[key] for key in ("id", "object", "created", "model") if key in event}
        if exact_json.first_byte(event.get("usage", Raw())) == b"{":
            self._last_usages[part.first_index] = event["usage"]
            if not self._keeps_running_usage:
                del event["usage"]
        results = _renumbered(event.get(self._form.results, b"[]"), part)
        return {**event, **self._first, self._form.results: results} if results else None

    def _add_counts(self, part: Part, counts: Members) -> None:
        values = {key: msgspec.json.decode(value) for key, value in counts.items()}
        if part.repeats_prompt and isinstance(usage := values.get("usage"), dict):
            usage.pop("prompt_tokens_details", None)
            with suppress(LookupError, TypeError):
                usage["total_tokens"] -= usage.pop("prompt_tokens")
        self._totals = _sum(self._totals, values)


def _sum(one: Any, other: Any) -> Any:
    if isinstance(one, dict) and isinstance(other, dict):
        return {key: _sum(one.get(key), other.get(key)) for key in one | other}
    if type(one) is int and type(other) is int:
        return one + other
    return other if one is None else one


def _renumbered(results: bytes | Raw, part: Part) -> list[Raw]:
    items = _decode_items(results)
    for position, item in enumerate(items):
        if exact_json.first_byte(item) == b"{":
            members = exact_json.members(item)
            index = int(bytes(members["index"])) if "index" in members else position
            items[position] = Raw(_encode({**members, "index": part.first_index + index}))
    return items


def _score(result: Raw) -> float:
    scored = msgspec.json.decode(result, type=_Scored)
    return scored.score if scored.relevance_score is None else scored.relevance_score


def _framed(event: dict[str, Any]) -> bytes:
    return b"data: " + _encode(event) + b"\n\n"
