"""Finds the whole lines in a stream that may be cut anywhere. No I/O."""

from hostler_common.errors import reply_too_large


class Lines:
    def __init__(self, max_line: int) -> None:
        self._max_line = max_line
        self._partial = bytearray()

    def completed_by(self, chunk: bytes) -> bytes:
        if not self._partial and chunk.endswith(b"\n"):
            return chunk
        head, newline, rest = chunk.rpartition(b"\n")
        if len(self._partial) + len(chunk) > self._max_line:
            raise reply_too_large("a line of the stream", self._max_line)
        if not newline:
            self._partial += rest
            return b""
        lines = b"".join((self._partial, head, newline))
        self._partial[:] = rest
        return lines

    def rest(self) -> bytes:
        return bytes(self._partial)
