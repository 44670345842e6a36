"""Keeps the recent lines of a child's output, without its secrets."""

import re
from collections import deque
from collections.abc import Callable

from hostler_common.lines import LineReader
from hostler_mcp.redaction import Redactor

RECENT_LINES = 200
TAIL_LINES = 40
MAX_LOG_LINE = 64 * 1024
MAX_CAUSES = 2

# The line that ends a Python traceback. Later ones mostly say only that a worker has died of the first.
_EXCEPTION = re.compile(r"(?:^|[\s\])])((?:\w+\.)*\w*(?:Error|Exception)(?::\s.*|$))")
_TRACEBACK = "Traceback (most recent call last)"
_NOISE = re.compile(r"resource_tracker|warnings\.warn|^\s*$")


class Output:
    """The last lines that a program wrote, without its secrets.

    Once it has been sent a request, its output may quote that. Whoever sends one sets `is_private` first.
    """

    def __init__(self, redactor: Redactor, on_line: Callable[[str], None] = lambda line: None) -> None:
        self.lines: deque[str] = deque(maxlen=RECENT_LINES)
        self.redactor = redactor
        self.is_private = False
        self._public: deque[str] = deque(maxlen=TAIL_LINES)
        self._causes: list[str] = []  # They may be hundreds of lines back by the time that it ends.
        self._is_in_traceback = False
        self._on_line = on_line

    def splitter(self) -> LineReader:
        return LineReader(MAX_LOG_LINE, self._add, lambda *_: self.lines.append("[an overlong line]"))

    def begin_process(self) -> None:
        """Starts on a new process. The earlier one's lines stay only for an admin to read."""
        self._public.clear()
        self._causes.clear()
        self.is_private = False

    def tail(self) -> str:
        """Says why the program stopped, for any key, status and the log."""
        if self.is_private:
            return "an admin can read its last output with `hostler logs`"
        if self._causes:
            return " | ".join(self._causes)
        lines = list(self._public)
        complaints = [line for line in lines if "error" in line.lower() or "failed" in line.lower()]
        return " | ".join(dict.fromkeys(line[:300] for line in (*complaints[:3], *lines[-3:]))) or "no output"

    def _add(self, line: bytes) -> None:
        text = line.decode(errors="replace").rstrip()
        self._on_line(text)
        # Cut after redacting, or half a secret could survive.
        self.lines.append(self.redactor.text(text)[:1000])
        if not self.is_private and not _NOISE.search(text):
            self._public.append(self.lines[-1])
            self._note_cause(self.lines[-1])

    def _note_cause(self, line: str) -> None:
        if _TRACEBACK in line:
            # A program logs as a warning an exception that it goes on from.
            self._is_in_traceback = "WARNING" not in line
        elif self._is_in_traceback and (found := _EXCEPTION.search(line)):
            self._is_in_traceback = False
            if found[1][:500] not in self._causes and len(self._causes) < MAX_CAUSES:
                self._causes.append(found[1][:500])
