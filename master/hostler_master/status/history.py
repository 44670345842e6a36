"""The records of this master's latest requests, in memory. No I/O."""

from collections import deque
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from heapq import merge
from itertools import takewhile

from pydantic import BaseModel, Field

from hostler_master.accounts.caller import Caller
from hostler_master.routing.record import CLIENT_LEFT, Attempt, RequestRecord
from hostler_master.status.cursors import Cursors

MAX_RECORDS = 10_000
MAX_TURNED_AWAY = 1_000
MAX_ATTEMPTS_KEPT = 8  # of an MCP batch, which may have hundreds


class AttemptRow(BaseModel):
    node: str
    error: str | None
    error_code: str | None
    queue_ms: int
    load_ms: int
    ms: int


class RequestRow(BaseModel):
    id: str
    time: datetime = Field(description="When it arrived")
    key: str | None = Field(description="The name of the caller's key")
    method: str
    path: str
    operation: str
    model: str | None
    node: str | None
    tool: str | None
    status: int = Field(description="499 if the client left")
    error: str | None = Field(description="The error's message")
    error_code: str | None
    queue_ms: int
    load_ms: int
    first_token_ms: int | None
    ms: int
    prompt_tokens: int
    completion_tokens: int
    tokens_estimated: bool
    attempts: list[AttemptRow]


class History:
    def __init__(self) -> None:
        self._served: deque[RequestRecord] = deque(maxlen=MAX_RECORDS)
        # Apart, so that a client that retries a bad key or a limit cannot push out the others.
        self._turned_away: deque[RequestRecord] = deque(maxlen=MAX_TURNED_AWAY)
        self._added = 0
        self._cursors = Cursors()

    @property
    def cursor(self) -> str:
        return self._cursors.at(self._added)

    def add(self, record: RequestRecord) -> None:
        """Adds a record, which the caller must not change afterwards."""
        self._added = record.number = self._added + 1
        del record.attempts[:-MAX_ATTEMPTS_KEPT]
        is_turned_away = not record.attempts and 400 <= record.status < CLIENT_LEFT
        (self._turned_away if is_turned_away else self._served).append(record)

    def visible_to(self, caller: Caller, after: Iterable[str] = ()) -> Iterator[RequestRecord]:
        """Yields the records that a caller may see, newest first, back to the cursor in `after`.

        Use it up before the next `add`.
        """
        seen = self._cursors.number_in(after)
        newer = (
            takewhile(lambda record: record.number > seen, reversed(kept))
            for kept in (self._served, self._turned_away)
        )
        records = merge(*newer, key=lambda record: record.began + record.seconds, reverse=True)
        return (record for record in records if _is_visible(record, caller))


def _is_visible(record: RequestRecord, caller: Caller) -> bool:
    """Returns whether a caller may see a record.

    A failure's message may name any model or tool, so a restricted key sees only its own failures.
    """
    if record.caller == caller.name or not caller.has_patterns:
        return True
    shows_tool = not record.tool or caller.tools_on(record.model).allows(record.tool)
    has_failed = record.error or any(attempt.error for attempt in record.attempts)
    return bool(record.model and caller.sees(record.model) and shows_tool and not has_failed)


def row_of(record: RequestRecord) -> RequestRow:
    (queue, load), first_token = record.waits(), record.first_token_seconds
    return RequestRow(
        id=record.request_id,
        time=datetime.fromtimestamp(round(record.ended_at - record.seconds, 3), UTC),
        key=record.caller or None,
        method=record.method,
        path=record.path,
        operation=record.operation,
        model=record.model or None,
        node=record.node or None,
        tool=record.tool or None,
        status=record.status,
        error=record.message or None,
        error_code=record.error or None,
        queue_ms=_ms(queue),
        load_ms=_ms(load),
        first_token_ms=None if first_token is None else _ms(first_token),
        ms=_ms(record.seconds),
        prompt_tokens=record.prompt_tokens,
        completion_tokens=record.completion_tokens,
        tokens_estimated=record.tokens_are_estimated,
        attempts=list(map(_attempt_row, record.attempts)),
    )


def _attempt_row(attempt: Attempt) -> AttemptRow:
    return AttemptRow(
        node=attempt.node,
        error=attempt.message or None,
        error_code=attempt.error or None,
        queue_ms=_ms(attempt.queue_seconds),
        load_ms=_ms(attempt.load_seconds),
        ms=_ms(attempt.seconds),
    )


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
