"""Decides how soon a backend that crashed, or failed to load, may start again. No I/O."""

from collections.abc import Hashable
from dataclasses import dataclass
from math import ceil
from typing import Generic, TypeVar

from hostler_common.backoff import Backoff
from hostler_common.errors import Blame, Phase, RequestError

M = TypeVar("M", bound=Hashable)

CRASH_BACKOFF = Backoff(0.5, 30)
STABLE_SECONDS = 60  # a backend that ran this long starts its back-off afresh
LOAD_BACKOFF = Backoff(5, 300)


@dataclass(frozen=True)
class _FailedLoads:
    count: int
    until: float
    error: RequestError
    evicted: bool  # any of them


class RestartPolicy(Generic[M]):
    """Tracks crashes and failed loads.

    After a crash, requests wait for the next start. After a failed load, they get its cause at once.
    """

    def __init__(self) -> None:
        self._crashes: dict[M, tuple[int, float]] = {}  # how many in a row, and when to try again
        self._failed_loads: dict[M, _FailedLoads] = {}

    def crashed(self, model: M, ran_seconds: float, now: float) -> None:
        earlier = self._crashes.get(model, (0, 0.0))[0] if ran_seconds < STABLE_SECONDS else 0
        self._crashes[model] = (earlier + 1, now + CRASH_BACKOFF.delay(earlier))

    def may_restart(self, model: M, now: float) -> bool:
        return now >= self._crashes.get(model, (0, 0.0))[1]

    def load_failed(self, model: M, error: RequestError, now: float, *, evicted: bool) -> None:
        earlier = self._failed_loads.get(model, _FailedLoads(0, 0, error, False))
        until = now + LOAD_BACKOFF.delay(earlier.count + 1)
        self._failed_loads[model] = _FailedLoads(earlier.count + 1, until, error, earlier.evicted or evicted)

    def refusal(self, model: M, now: float, *, would_evict: bool) -> RequestError | None:
        """Returns the error for a model that is backing off.

        One failure may be bad luck, so a second try that evicts nothing need not wait.
        """
        failed = self._failed_loads.get(model)
        if failed is None or now >= failed.until or (failed.count == 1 and not would_evict):
            return None
        when = f"it is not loaded again for {ceil(failed.until - now)} s, unless its file is edited"
        return type(failed.error)(f"{failed.error}; {when}", phase=Phase.QUEUED, blame=Blame.MODEL)

    def load_failed_after_eviction(self, now: float) -> set[M]:
        return {
            model for model, failed in self._failed_loads.items() if failed.evicted and now < failed.until
        }

    def allow_load(self, model: M) -> None:
        self._failed_loads.pop(model, None)

    def forget(self, model: M) -> None:
        self.allow_load(model)
        self._crashes.pop(model, None)
