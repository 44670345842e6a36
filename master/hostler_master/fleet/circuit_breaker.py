"""Keeps requests away from a replica that keeps failing. No I/O."""

from dataclasses import dataclass

from hostler_common.backoff import Backoff

FAILURES_TO_OPEN = 3
OPEN_PERIODS = Backoff(1, 15)


@dataclass(slots=True)
class CircuitBreaker:
    """Opens after consecutive failures, for twice as long after each further one."""

    failures: int = 0
    open_until: float = 0

    def is_open(self, now: float) -> bool:
        return now < self.open_until

    def attempted(self, now: float) -> None:
        """Notes a request. After an open period it probes the replica, while the others stay away."""
        self._open_if_failing(now)

    def succeeded(self) -> None:
        self.failures = 0
        self.open_until = 0

    def failed(self, now: float) -> None:
        self.failures += 1
        self._open_if_failing(now)

    def _open_if_failing(self, now: float) -> None:
        if self.failures >= FAILURES_TO_OPEN:
            self.open_until = now + OPEN_PERIODS.delay(self.failures - FAILURES_TO_OPEN + 1)
