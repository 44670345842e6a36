"""Counts of the last minutes' requests, by interval and model, for the dashboard's charts. No I/O."""

from collections import defaultdict
from dataclasses import dataclass, field

from pydantic import BaseModel

from hostler_master.accounts.caller import Caller
from hostler_master.routing.record import RequestRecord

INTERVAL_SECONDS = 5
KEPT_INTERVALS = 120


@dataclass(slots=True)
class _Counts:
    requests: int = 0
    errors: int = 0
    tokens: float = 0
    streams: int = 0
    first_token_seconds: float = 0


@dataclass(eq=False)
class Interval:
    start: int  # Unix time
    changes: int = 0
    by_model: defaultdict[str, _Counts] = field(default_factory=lambda: defaultdict(_Counts))


class TrafficRow(BaseModel):
    start: int
    requests: int = 0
    errors: int = 0
    tokens: float = 0  # generated
    streams: int = 0
    first_token_seconds: float = 0  # the sum over those streams


class Traffic:
    def __init__(self) -> None:
        self._intervals: dict[int, Interval] = {}  # by number since 1970

    def add(self, record: RequestRecord) -> None:
        end = record.ended_at
        counts = self._counts(int(end // INTERVAL_SECONDS), record.model)
        counts.requests += 1
        if record.has_failed and not record.was_abandoned:
            counts.errors += 1
        if record.first_token_seconds is not None:
            counts.streams += 1
            counts.first_token_seconds += record.first_token_seconds
        if record.completion_tokens:
            began = end - record.seconds + (record.first_token_seconds or sum(record.waits()))
            if began >= end - end % INTERVAL_SECONDS:
                counts.tokens += record.completion_tokens
            else:
                self._spread_tokens(record, began)

    def recent(self, now: float) -> list[Interval]:
        oldest = now - KEPT_INTERVALS * INTERVAL_SECONDS
        return [interval for interval in self._intervals.values() if oldest <= interval.start <= now]

    def _spread_tokens(self, record: RequestRecord, began: float) -> None:
        """Spreads a reply's tokens over its duration, as a long one would otherwise show as one spike."""
        end = record.ended_at
        last, rate = int(end // INTERVAL_SECONDS), record.completion_tokens / (end - began)
        for number in range(max(int(began // INTERVAL_SECONDS), last - KEPT_INTERVALS + 1), last + 1):
            start = number * INTERVAL_SECONDS
            overlap = min(end, start + INTERVAL_SECONDS) - max(began, start)
            self._counts(number, record.model).tokens += rate * overlap

    def _counts(self, number: int, model: str) -> _Counts:
        if (interval := self._intervals.get(number)) is None:
            # In both directions, as the clock may have been set back.
            self._intervals = {
                n: kept for n, kept in self._intervals.items() if abs(number - n) <= KEPT_INTERVALS
            }
            interval = self._intervals[number] = Interval(number * INTERVAL_SECONDS)
        interval.changes += 1
        return interval.by_model[model]


def traffic_row(interval: Interval, caller: Caller) -> TrafficRow:
    seen = [
        counts
        for model, counts in interval.by_model.items()
        if not caller.models or (model and caller.sees(model))
    ]
    return TrafficRow(
        start=interval.start,
        requests=sum(counts.requests for counts in seen),
        errors=sum(counts.errors for counts in seen),
        tokens=round(sum(counts.tokens for counts in seen), 2),
        streams=sum(counts.streams for counts in seen),
        first_token_seconds=round(sum(counts.first_token_seconds for counts in seen), 4),
    )
