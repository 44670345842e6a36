"""Exponential back-off. No I/O."""

from typing import NamedTuple


class Backoff(NamedTuple):
    first_seconds: float
    max_seconds: float

    def delay(self, failures: int) -> float:
        """Returns the pause after so many failures in a row. It doubles with each, from none for 0."""
        return min(self.first_seconds * 2.0 ** min(failures - 1, 30), self.max_seconds) if failures > 0 else 0
