"""Looks for stop sequences in a text that comes in pieces. No I/O."""

import re
from collections.abc import Collection

MAX_STOPS = 64
MAX_STOP_LENGTH = 256


class StopFinder:
    def __init__(self, stops: Collection[str]) -> None:
        self.found = ""
        self._whole = re.compile("|".join(map(re.escape, sorted(stops, key=len))))
        self._longest = max(map(len, stops))
        self._stops = stops
        self._held = ""

    def feed(self, text: str) -> str:
        """Returns the text that is known to come before any stop sequence."""
        text, self._held = self._held + text, ""
        if stop := self._whole.search(text):
            self.found = stop[0]
            return text[: stop.start()]
        for start in range(max(len(text) - self._longest + 1, 0), len(text)):
            ending = text[start:]
            if any(stop.startswith(ending) for stop in self._stops):
                self._held = ending
                return text[:start]
        return text

    def release(self) -> str:
        """Returns the text that might have begun a stop sequence, once no more can follow it."""
        held, self._held = self._held, ""
        return held
