"""Keeps the recent lines of a child's output, without its secrets."""

from collections import deque
from collections.abc import Callable

from hostler_common.lines import LineReader
from hostler_mcp.redaction import Redactor

RECENT_LINES = 200
TAIL_LINES = 40
MAX_LOG_LINE = 64 * 1024


class Output:
    """The last lines that a program wrote, without its secrets.

    Once it has been sent a request, its output may quote that. Whoever sends one sets `is_private` first.
    """

    def __init__(self, redactor: Redactor, on_line: Callable[[str], None] = lambda line: None) -> None:
        self.lines: deque[str] = deque(maxlen=RECENT_LINES)
        self.redactor = redactor
        self.is_private = False
        self._public: deque[str] = deque(maxlen=TAIL_LINES)
        self._on_line = on_line

    def splitter(self) -> LineReader:
        return LineReader(MAX_LOG_LINE, self._add, lambda *_: self.lines.append("[an overlong line]"))

    def begin_process(self) -> None:
        """Starts on a new process. The earlier one's lines stay only for an admin to read."""
        self._public.clear()
        self.is_private = False

    def tail(self) -> str:
        """Says why the program stopped, for any key, status and the log."""
        if self.is_private:
            return "an admin can read its last output with `hostler logs`"
        lines = list(self._public)
        complaints = [line for line in lines if "error" in line.lower() or "failed" in line.lower()]
        return " | ".join(dict.fromkeys(line[:300] for line in (*complaints[:3], *lines[-3:]))) or "no output"

    def _add(self, line: bytes) -> None:
        text = line.decode(errors="replace").rstrip()
        self._on_line(text)
        # Cut after redacting, or half a secret could survive.
        self.lines.append(self.redactor.text(text)[:1000])
        if not self.is_private:
            self._public.append(self.lines[-1])
