"""Carries a chat or completion stream on, after the engine has cut it because a shared context filled up.

The request is sent again with the text so far as the start of its reply, and the client sees one stream.
Thinking that had not ended begins again. No I/O.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from hostler_common import exact_json
from hostler_common.apis import openai
from hostler_common.lines import LineBuffer
from hostler_node.engines.base import BackendRequest
from hostler_node.engines.slots import CONTEXT_IS_FULL
from hostler_node.inference.model_field import rewrite_request
from hostler_node.inference.openai_reply import Choice, Delta, EngineTimings
from hostler_node.inference.token_claims import LENGTH_KEYS
from hostler_node.scheduling.shared_context import TokenClaim

_KEEPALIVE = b":\n\n"


class _Event(msgspec.Struct):
    id: Any = None
    created: Any = None
    choices: list[Choice] = []
    timings: EngineTimings | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


class Continuation:
    """Follows one stream. Once `is_cut`, its owner sends `next_request`, and feeds it that stream too."""

    def __init__(self, claim: TokenClaim, reserve_most: Callable[[], bool], limit: int) -> None:
        """`reserve_most` returns whether the stream is now safe from being cut. `limit` is for a line."""
        self.is_cut = False
        self._claim = claim
        self._reserve_most = reserve_most
        self._lines = LineBuffer(limit)
        self._first: _Event | None = None
        self._text: list[str] = []
        self._generated = 0
        self._timings: EngineTimings | None = None
        self._held: bytearray | None = None
        self._is_resumed = False

    def feed(self, chunk: bytes) -> bytes:
        """Returns what the client is to get. An empty chunk is the stream's end."""
        lines = self._lines.feed(chunk) if chunk else self._lines.finish()
        if not (self._claim.can_resume or self._is_resumed):
            return lines
        take = self._restate if self._is_resumed else self._follow
        sent = b"".join(take(line) for line in lines.splitlines(keepends=True) if not self.is_cut)
        if self._held is not None and not (chunk or self.is_cut):
            return bytes(self._held) + sent
        return sent or (_KEEPALIVE if self._held is not None and lines and not self.is_cut else b"")

    def next_request(self, request: BackendRequest) -> BackendRequest:
        self.is_cut, self._is_resumed, self._held = False, True, None
        self._lines.finish()
        if not (text := "".join(self._text)):
            return request
        members, changes = exact_json.members(request.body), dict[str, Any]()
        for key in LENGTH_KEYS:
            if (length := msgspec.json.decode(members.get(key, b"null"))) and length > 0:
                changes[key] = max(int(length) - self._generated, 1)
        if request.route is openai.CHAT:
            messages = msgspec.json.decode(members["messages"], type=list[msgspec.Raw])
            changes["messages"] = [*messages, {"role": "assistant", "content": text}]
        else:
            changes["prompt"] = msgspec.json.decode(members["prompt"]) + text
        # Any thinking came before the text, and older builds continue a reply only with it off.
        template_kwargs = {"enable_thinking": False} if request.route is openai.CHAT else {}
        return request._replace(
            body=rewrite_request(request.body, None, template_kwargs, False, own_fields=changes)
        )

    def _follow(self, line: bytes) -> bytes:
        if b'"error"' in line and CONTEXT_IS_FULL.search(line):
            self.is_cut = True
            return b""
        if line.startswith(b"data: {") and self._held is None and self._claim.can_resume:
            with suppress(ValueError):
                self._note(_decode_event(line[6:]))
        if self._held is None:
            return line
        self._held += line
        return b""

    def _note(self, event: _Event) -> None:
        if not event.choices:
            return
        self._first = self._first or event
        delta = event.choices[0].delta or Delta(event.choices[0].text)
        if delta.tool_calls:
            # Half a call cannot be continued. So it is held back until it is whole, unless it cannot be cut.
            self._held = None if self._reserve_most() else bytearray()
            return
        self._text.append(delta.content or "")
        self._timings = event.timings or self._timings
        has_token = bool(delta.content or delta.reasoning_content)
        generated = event.timings.predicted_n if event.timings else self._generated + has_token
        self._claim.expected += generated - self._generated
        self._generated = generated

    def _restate(self, line: bytes) -> bytes:
        """Gives an event of the second stream the ID of the first, and the counts of both."""
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            event = exact_json.decode(line.removeprefix(b"data: "))
            if self._first is not None and "choices" in event:
                event |= {"id": self._first.id, "created": self._first.created}
                for choice in event["choices"]:
                    choice.get("delta", {}).pop("role", None)
                self._restate_counts(event)
                return b"data: " + exact_json.encode(event) + b"\n"
        return line

    def _restate_counts(self, event: dict[str, Any]) -> None:
        first, resent = self._timings, self._generated if any(self._text) else 0
        if usage := event.get("usage"):
            prompt = first.cache_n + first.prompt_n if first else max(usage["prompt_tokens"] - resent, 0)
            completion = usage["completion_tokens"] + self._generated
            usage |= {
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "total_tokens": prompt + completion,
            }
            usage["prompt_tokens_details"] = {"cached_tokens": first.cache_n if first else 0}
        if timings := event.get("timings"):
            timings["predicted_n"] += self._generated
            if first is not None:
                timings |= {"cache_n": first.cache_n, "prompt_n": first.prompt_n}
