"""The times in Ollama's replies. No I/O."""

from collections.abc import Callable
from datetime import UTC, datetime


def nanoseconds(seconds: float) -> int:
    """Converts seconds, and never gives zero, as clients divide by the result."""
    return round(min(max(seconds, 1e-9), 1e9) * 1e9)


class Stopwatch:
    def __init__(self, clock: Callable[[], float], unix_time: float) -> None:
        """`clock` is monotonic, and `unix_time` is the time now."""
        self.clock = clock
        self._began = self.sent_at = clock()  # its user sets the second when the model is ready
        self._epoch = unix_time - self._began

    def now(self) -> datetime:
        return datetime.fromtimestamp(self._epoch + self.clock(), UTC)

    def durations(self) -> dict[str, int]:
        """Returns the total and the load time. As in Ollama, the load includes any wait for a slot."""
        return {
            "total_duration": nanoseconds(self.clock() - self._began),
            "load_duration": nanoseconds(self.sent_at - self._began),
        }
