"""Splits a child's output into lines of bounded length, and keeps the recent ones."""

from collections import deque
from collections.abc import Callable

from mcp_tool_router._servers.redaction import Redactor

RECENT_LINES = 200
TAIL_LINES = 40
MAX_LOG_LINE = 64 * 1024
EDGE_BYTES = 256


class LineSplitter:
    """A line past `limit` is not kept: `on_overlong` gets its first and last bytes."""

    def __init__(
        self, limit: int, on_line: Callable[[bytes], None], on_overlong: Callable[[bytes, bytes], None]
    ) -> None:
        self._limit = limit
        self._on_line = on_line
        self._on_overlong = on_overlong
        self._partial = bytearray()
        self._overlong_start: bytes | None = None

    def feed(self, data: bytes) -> None:
        *ended, rest = data.split(b"\n")
        for piece in ended:
            self._add(piece)
            self.flush()
        self._add(rest)

    def flush(self) -> None:
        line, start = bytes(self._partial), self._overlong_start
        self._partial.clear()
        self._overlong_start = None
        if start is not None:
            self._on_overlong(start, line[-EDGE_BYTES:])
        elif line.strip():
            self._on_line(line)

    def _add(self, piece: bytes) -> None:
        self._partial += piece
        if len(self._partial) > self._limit:
            self._overlong_start = self._overlong_start or bytes(self._partial[:EDGE_BYTES])
            del self._partial[:-EDGE_BYTES]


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

    def splitter(self) -> LineSplitter:
        return LineSplitter(MAX_LOG_LINE, self._add, lambda *_: self.lines.append("[an overlong line]"))

    def begin_process(self) -> None:
        """The lines so far were another process's, and stay only for an admin to read."""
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
