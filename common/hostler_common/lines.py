"""Finds the lines in a stream of bytes that may be cut anywhere. No I/O."""

from collections.abc import Callable
from math import inf

from hostler_common.errors import reply_too_large

EDGE_BYTES = 256


class LineBuffer:
    """Holds the unfinished last line of a stream, until a later chunk completes it."""

    def __init__(self, limit: float = inf, *, ends_at_cr: bool = False) -> None:
        """`limit` is the most bytes that a line may have. With `ends_at_cr`, a lone CR ends a line too."""
        self.pending = bytearray()
        self._limit = limit
        self._ends_at_cr = ends_at_cr

    def feed(self, chunk: bytes) -> bytes:
        """Returns the lines that this chunk completes, with their line ends. Raises past the limit."""
        if not self.pending and chunk.endswith(b"\n"):
            return chunk
        if len(self.pending) + len(chunk) > self._limit:
            raise reply_too_large("a line of the stream", int(self._limit))
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r") if self._ends_at_cr else -1) + 1
        lines = self.finish() + chunk[:end] if end else b""
        self.pending += chunk[end:]
        return lines

    def finish(self) -> bytes:
        """Returns the unfinished line, and forgets it."""
        rest, self.pending = bytes(self.pending), bytearray()
        return rest


class LineReader:
    """Passes each line to a callback. Of a line past `limit`, only the first and last bytes are kept."""

    def __init__(
        self, limit: int, on_line: Callable[[bytes], None], on_overlong: Callable[[bytes, bytes], None]
    ) -> None:
        self._limit = limit
        self._on_line = on_line
        self._on_overlong = on_overlong
        self._buffer = LineBuffer()
        self._overlong_start = b""

    def feed(self, data: bytes) -> None:
        for line in self._buffer.feed(data).split(b"\n")[:-1]:
            self._pass_on(line)
        if len(pending := self._buffer.pending) > self._limit:
            self._overlong_start = self._overlong_start or bytes(pending[:EDGE_BYTES])
            del pending[:-EDGE_BYTES]

    def flush(self) -> None:
        self._pass_on(self._buffer.finish())

    def _pass_on(self, line: bytes) -> None:
        start, self._overlong_start = self._overlong_start, b""
        if start or len(line) > self._limit:
            self._on_overlong(start or line[:EDGE_BYTES], line[-EDGE_BYTES:])
        elif line.strip():
            self._on_line(line)
