"""Measures how long a program that owes an answer has given none. No I/O."""

TICK_SECONDS = 0.25


class Silence:
    """Counts ticks and not the clock, so a node that was paused blames none of its children."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.was_broken = False  # its owner sets this at each sign of life

    def begin(self) -> None:
        """Starts counting, for a program that has no work but has left a probe unanswered."""
        self.seconds = self.seconds or TICK_SECONDS

    def tick(self, *, has_work: bool) -> float:
        """Advances and returns the count. A silence goes on even after those who waited have left."""
        if self.was_broken:
            self.seconds, self.was_broken = 0, False
        elif has_work or self.seconds:
            self.seconds += TICK_SECONDS
        return self.seconds
