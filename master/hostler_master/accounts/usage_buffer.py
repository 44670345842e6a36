"""The usage that this master has counted and not yet saved, and each key's tokens today. No I/O."""

from collections import Counter
from collections.abc import Iterable

from hostler_master.store.usage import DAY, HOUR, Activity, Batch, UsageRow

MAX_UNSAVED_ROWS = 200_000  # one for each hour, key and model, while the store is down


class UsageBuffer:
    """Holds unsaved usage. Each count is in one place only: the open rows, a batch, or the store."""

    def __init__(self, writer: str) -> None:
        self.batches: list[Batch] = []  # sealed and not yet saved, the oldest first
        self.dropped = 0  # requests that there was no room to count
        self._writer = writer
        self._sealed = 0
        self._rows: dict[tuple[int, str, str], UsageRow] = {}
        self._last_uses: dict[str, float] = {}
        self._stored_uses: dict[str, float] = {}
        self._stored_tokens: dict[int, dict[str, int]] = {}  # by day, then by key
        self._unsaved_tokens: Counter[tuple[str, int]] = Counter()  # by key and day

    def note_use(self, key: str, now: float) -> None:
        self._last_uses[key] = now

    def add(
        self, now: float, key: str, model: str, requests: int, prompt: int, completion: int, tool_calls: int
    ) -> None:
        place = int(now // HOUR), key, model
        if (row := self._rows.get(place)) is None:
            if len(self._rows) >= MAX_UNSAVED_ROWS:
                self.dropped += requests
                return
            row = self._rows[place] = UsageRow(*place)
        row.requests += requests
        row.tool_calls += tool_calls
        if prompt or completion:
            row.prompt_tokens += prompt
            row.completion_tokens += completion
            self._unsaved_tokens[key, row.hour // 24] += prompt + completion

    def tokens_today(self, key: str, now: float) -> int:
        """Returns a key's tokens today on all masters, as far as this one knows."""
        today = int(now // DAY)
        return self._stored_tokens.get(today, {}).get(key, 0) + self._unsaved_tokens.get((key, today), 0)

    def last_used(self, key: str) -> float:
        unsaved = (batch.last_uses for batch in self.batches)
        return max(uses.get(key, 0) for uses in (self._stored_uses, self._last_uses, *unsaved))

    def seal(self, now: float) -> None:
        if self._rows or self._last_uses:
            self._sealed += 1
            self.batches.append(
                Batch(self._writer, self._sealed, now, [*self._rows.values()], self._last_uses)
            )
            self._rows, self._last_uses = {}, {}

    def inherit(self, batches: Iterable[Batch]) -> None:
        """Takes on what an earlier process could not save."""
        for batch in batches:
            self.batches.append(batch)
            self._unsaved_tokens += _tokens_in(batch)

    def apply_stored_totals(self, activity: Activity, saved: Batch | None) -> None:
        """`activity` is from the store, and includes the batch that was saved with its reading."""
        self._stored_uses.update(activity.last_uses)
        tokens = self._stored_tokens.pop(activity.day, {})
        tokens.update(activity.tokens)
        # The day that was read before stays too, as a clock that has jumped may jump back.
        self._stored_tokens = dict([*self._stored_tokens.items()][-1:]) | {activity.day: tokens}
        if saved is not None:
            self.batches.remove(saved)
            self._unsaved_tokens -= _tokens_in(saved)


def _tokens_in(batch: Batch) -> Counter[tuple[str, int]]:
    tokens: Counter[tuple[str, int]] = Counter()
    for row in batch.rows:
        tokens[row.key, row.hour // 24] += row.prompt_tokens + row.completion_tokens
    return tokens
