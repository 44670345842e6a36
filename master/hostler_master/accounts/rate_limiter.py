"""Holds each key to its requests a minute, tokens a day and concurrency. No I/O."""

from collections import deque

from hostler_common.errors import OverLimit, QuotaSpent
from hostler_master.accounts.caller import Caller
from hostler_master.store.usage import DAY

MINUTE = 60
# Token counts have these bounds of their own, unless the key's are higher. An agent sends dozens at once.
COUNTS_PER_MINUTE = 600
COUNTS_AT_ONCE = 64


class _Use:
    __slots__ = ("running", "starts")

    def __init__(self) -> None:
        self.running = 0
        self.starts: deque[float] = deque()  # of the last minute's requests


class Admission:
    """Counts one request against its key's concurrency until it is released. Use it in a `with` block."""

    __slots__ = ("_use",)

    def __init__(self, use: _Use | None) -> None:
        self._use = use

    def __enter__(self) -> "Admission":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        if self._use is not None:
            self._use.running -= 1
            self._use = None


UNLIMITED = Admission(None)


class RateLimiter:
    """Counts requests by the key's name, so that the two secrets of a key in rotation share its limits."""

    def __init__(self) -> None:
        self._uses: dict[tuple[str, bool], _Use] = {}  # by name, and whether they are token counts

    def admit(self, caller: Caller, now: float, *, only_counts: bool = False) -> Admission:
        """Raises OverLimit. A refused request uses up nothing."""
        name, permissions = caller.name, caller.permissions
        rate, at_once = permissions.requests_per_minute or 0, permissions.concurrency or 0
        rate_name, at_once_name = "requests_per_minute", "concurrency"
        if only_counts:
            rate, at_once = rate and max(rate, COUNTS_PER_MINUTE), at_once and max(at_once, COUNTS_AT_ONCE)
            rate_name, at_once_name = "token counts a minute", "token counts at once"
        if (use := self._uses.get((name, only_counts))) is None:
            use = self._uses[name, only_counts] = _Use()
        if rate:
            while use.starts and now - use.starts[0] >= MINUTE:
                use.starts.popleft()
            if len(use.starts) >= rate:
                message = f"{_subject(caller)} has reached its {rate_name} ({rate}); retry shortly"
                raise OverLimit(message, retry_after=use.starts[-rate] + MINUTE - now)
        if at_once and use.running >= at_once:
            reached = f"{_subject(caller)} has reached its {at_once_name} ({at_once})"
            raise OverLimit(f"{reached}; retry when one of its requests has ended")
        if rate:
            use.starts.append(now)
        use.running += 1
        return Admission(use)

    def forget_idle(self, now: float) -> None:
        for key, use in list(self._uses.items()):
            if not use.running and not (use.starts and now - use.starts[-1] < MINUTE):
                del self._uses[key]


def _subject(caller: Caller) -> str:
    return f"{caller.name}, over all their keys," if caller.is_person else f"the key of {caller.name}"


def require_tokens_left(caller: Caller, used_today: int, unix_time: float) -> None:
    limit = caller.permissions.tokens_per_day
    if limit and used_today >= limit:
        # It has no figure and no name, as OpenCode retries any error with digits such as 500 in it.
        who = "this person's account" if caller.is_person else "this key"
        message = f"{who} has used its tokens_per_day; more come at 00:00 UTC, or ask an admin to raise it"
        raise QuotaSpent(message, retry_after=DAY - unix_time % DAY)
