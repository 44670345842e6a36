"""Holds each key to its requests a minute, tokens a day and concurrency. No I/O."""

from collections import deque

from hostler_common.errors import OverLimit
from hostler_master.accounts.caller import Caller
from hostler_master.store.usage import DAY

MINUTE = 60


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
        self._uses: dict[str, _Use] = {}

    def admit(self, caller: Caller, now: float) -> Admission:
        """Raises OverLimit. A refused request uses up nothing."""
        name, permissions = caller.name, caller.permissions
        if (use := self._uses.get(name)) is None:
            use = self._uses[name] = _Use()
        if rate := permissions.requests_per_minute:
            while use.starts and now - use.starts[0] >= MINUTE:
                use.starts.popleft()
            if len(use.starts) >= rate:
                message = f"the key of {name} has reached its requests_per_minute ({rate}); retry shortly"
                raise OverLimit(message, retry_after=use.starts[-rate] + MINUTE - now)
        if permissions.concurrency and use.running >= permissions.concurrency:
            reached = f"the key of {name} has reached its concurrency ({permissions.concurrency})"
            raise OverLimit(f"{reached}; retry when one of its requests has ended")
        if rate:
            use.starts.append(now)
        use.running += 1
        return Admission(use)

    def forget_idle(self, now: float) -> None:
        for name, use in list(self._uses.items()):
            if not use.running and not (use.starts and now - use.starts[-1] < MINUTE):
                del self._uses[name]


def require_tokens_left(caller: Caller, used_today: int, unix_time: float) -> None:
    limit = caller.permissions.tokens_per_day
    if limit and used_today >= limit:
        message = f"the key of {caller.name} has used its tokens_per_day ({limit}); more come at 00:00 UTC"
        raise OverLimit(message, retry_after=DAY - unix_time % DAY)
