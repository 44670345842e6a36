"""Turns a chat's reply into a sequence of blocks, for an API's writer to give in its own shape. No I/O.

One block is open at a time. An engine may interleave its tool calls, so whatever comes while a call is
unfinished waits for the end of the reply.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from hostler_common import exact_json
from hostler_common.apis.base import JSON, SSE
from hostler_common.apis.token_estimate import BYTES_PER_TOKEN
from hostler_common.apis.token_meter import Tokens
from hostler_common.errors import RequestError
from hostler_node.inference.chat.request import Chat
from hostler_node.inference.chat.stops import StopFinder
from hostler_node.inference.openai_reply import Counts, Logprob, Piece, ReplyParser, ToolCallParts

CHUNKS_PER_KEEPALIVE = 16
_PART_BYTES = 64  # what holding one more string costs
_CALL_ID_LENGTH = 9  # Mistral's templates demand exactly so many letters and digits.


@dataclass(eq=False)
class Block:
    kind: Literal["text", "thinking", "call"]
    parts: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    logprobs: list[Logprob] = field(default_factory=list)
    index: int = 0
    call_id: str = ""
    name: str = ""
    is_cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Ending(NamedTuple):
    reason: Literal["stop", "length", "stop_sequence", "tool_calls", "content_filter"]
    counts: Counts
    stop_sequence: str = ""


class Writer(Protocol):
    """Gives the events of one API's stream, or its whole reply. `close` raises ValueError for a bad call."""

    reply_id: str
    keepalive: bytes

    def start(self, counts: Counts) -> bytes: ...

    def open(self, block: Block) -> bytes: ...

    def add(self, block: Block, text: str, logprobs: Sequence[Logprob]) -> bytes: ...

    def close(self, block: Block) -> bytes: ...

    def end(self, ending: Ending) -> bytes: ...

    def whole(self, ending: Ending) -> bytes: ...


class ChatReply:
    """Translates one reply. The client may want a stream or a body, whichever the engine gives."""

    def __init__(
        self,
        chat: Chat,
        writer: Writer,
        estimate_prompt: Callable[[], int],
        limit: int,
        unexpected: Callable[[bytes], RequestError],
        on_counts: Callable[[Tokens], None] = lambda tokens: None,
    ) -> None:
        """`limit` is for a line, and for all that is held. `unexpected` makes the error for a bad reply."""
        self.stream_type: str | None = SSE if chat.stream else JSON
        self.body_type: str | None = self.stream_type
        self.is_done = False
        self._chat = chat
        self._writer = writer
        self._estimate_prompt = estimate_prompt
        self._unexpected = unexpected
        self._on_counts = on_counts
        self._parser = ReplyParser(limit, unexpected)
        self._stops = StopFinder(chat.stops) if chat.stops else None
        self._queue: deque[Block] = deque()  # Only the first can be open.
        self._sent_parts: int | None = None  # of the first; None until it has been opened
        self._calls: dict[ToolCallParts, Block] = {}
        self._call_ids = set(chat.call_ids)
        self._is_interleaved = False
        self._closed = 0
        self._silent_chunks = 0
        self._pieces = 0
        self._characters = 0
        self._events: list[bytes] = []

    def body(self, data: bytes) -> bytes:
        self._take(self._parser.body(data))
        return self.finish()

    def feed(self, chunk: bytes) -> bytes:
        self._take(self._parser.feed(chunk))
        if not self._pieces:
            return b""
        self._counts()
        if (events := self._flush()) or not self._chat.stream:
            return events
        # Without this, a reply that is held back would look to the client like a stalled one.
        self._silent_chunks += 1
        return b"" if self._silent_chunks % CHUNKS_PER_KEEPALIVE else self._writer.keepalive

    def finish(self) -> bytes:
        if not self.is_done:
            self._take(self._parser.finish())
        if not self._pieces:
            self._events.append(self._writer.start(self._counts()))
        self._release_text()
        if self._queue and self._parser.finish_reason == "length":
            for block in self._queue:
                block.is_cut_short = block is self._queue[-1] or not _is_whole(block)
        self._advance(is_last=True)
        ending = self._ending()
        return self._flush() + self._writer.end(ending) if self._chat.stream else self._writer.whole(ending)

    def _take(self, pieces: Iterable[Piece]) -> None:
        for text, thinking, logprobs, size, calls in pieces:
            self._characters += len(text) + len(thinking)
            self._parser.count_held(size if logprobs else len(text) + len(thinking) + _PART_BYTES)
            self._pieces += 1
            if self._pieces == 1:
                self._events.append(self._writer.start(self._counts()))
            if thinking and self._chat.thinks is not False:
                self._add("thinking", thinking)
            if text and self._stops is not None:
                text = self._stops.feed(text)
                self.is_done = bool(self._stops.found)
            if text:
                self._add("text", text, logprobs)
            if self.is_done:
                return
            for call in calls:
                self._add_to_call(call)

    def _add(self, kind: Literal["text", "thinking"], text: str, logprobs: Sequence[Logprob] = ()) -> None:
        queue = self._queue
        if not queue or queue[-1].kind != kind:
            if self._calls and text.isspace():  # Engines leave a line break after a call.
                return
            queue.append(Block(kind))
        block = queue[-1]
        block.parts.append(text)
        block.logprobs += logprobs
        if len(queue) == 1 and self._sent_parts is not None:
            self._sent_parts += 1
            self._events.append(self._writer.add(block, text, logprobs))
        else:
            self._advance()

    def _add_to_call(self, call: ToolCallParts) -> None:
        if (block := self._calls.get(call)) is None:
            if self._calls and self._chat.allows_parallel_calls is False:
                return
            self._release_text()
            block = self._calls[call] = Block("call", call.arguments)
            self._queue.append(block)
        if not block.name:
            block.name, block.call_id = call.name, call.id
        self._advance()

    def _release_text(self) -> None:
        if self._stops is not None and (held := self._stops.release()):
            self._add("text", held)

    def _advance(self, *, is_last: bool = False) -> None:
        """Sends what has come of the first block, and goes on to the next once that one is complete."""
        queue, events, writer = self._queue, self._events, self._writer
        while queue:
            block = queue[0]
            if block.kind == "call" and not block.name:
                if not is_last:
                    return
                if not block.is_cut_short:
                    raise self._unexpected(b"a tool call has no name")
                queue.popleft()
                continue
            logprobs: Sequence[Logprob] = ()
            if self._sent_parts is None:
                self._open(block)
                logprobs = block.logprobs
            if text := "".join(block.parts[self._sent_parts :]):
                events.append(writer.add(block, text, logprobs))
            self._sent_parts = len(block.parts)
            if not is_last:
                if len(queue) == 1 or self._is_interleaved:
                    return
                if not _is_whole(block):
                    self._is_interleaved = True
                    return
            self._close(queue.popleft())

    def _open(self, block: Block) -> None:
        block.index = self._closed
        if block.kind == "call":
            # Agents match results to calls by ID, and some servers use the same ones in every reply.
            if not block.call_id or block.call_id in self._call_ids:
                seed = f"{self._writer.reply_id} {block.index}".encode()
                block.call_id = hashlib.sha256(seed).hexdigest()[:_CALL_ID_LENGTH]
            self._call_ids.add(block.call_id)
        self._events.append(self._writer.open(block))

    def _close(self, block: Block) -> None:
        if block.kind == "call" and not block.is_cut_short and not block.text.strip():
            block.parts.append("{}")
            self._events.append(self._writer.add(block, "{}", ()))
        try:
            self._events.append(self._writer.close(block))
        except (ValueError, RecursionError):
            cause = b"a tool call's arguments are no JSON object: " + block.text[:300].encode()
            raise self._unexpected(cause) from None
        self._closed, self._sent_parts = self._closed + 1, None

    def _flush(self) -> bytes:
        events = b"".join(self._events) if self._chat.stream else b""
        self._events.clear()
        return events

    def _counts(self) -> Counts:
        """Returns the counts so far, and reports them, in case the client leaves."""
        given = self._parser.counts()
        counts = given or Counts(
            self._estimate_prompt(), max(self._pieces, self._characters // BYTES_PER_TOKEN)
        )
        self._on_counts(Tokens(counts.prompt, counts.completion, given is None))
        return counts

    def _ending(self) -> Ending:
        parser, counts = self._parser, self._counts()
        if parser.finish_reason == "length" and not self.is_done:
            return Ending("length", counts)
        if parser.finish_reason == "content_filter":
            return Ending("content_filter", counts)
        if self._calls:  # Some engines say `stop` after a call.
            return Ending("tool_calls", counts)
        stop = self._stops.found if self._stops and self._stops.found else parser.stop_sequence
        return Ending("stop_sequence", counts, stop) if stop in self._chat.stops else Ending("stop", counts)


def _is_whole(block: Block) -> bool:
    with suppress(ValueError, RecursionError):
        return block.kind != "call" or exact_json.members(block.text) is not None
    return False
