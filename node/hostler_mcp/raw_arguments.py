"""Carries a tool call's arguments past the SDK to an HTTP server, as the bytes that the client sent.

The SDK takes only Python values, and copies them twice. Those can be twenty times the size of their JSON.
So it is given a placeholder, which is replaced in the request that it makes.
"""

import re
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from itertools import count

import httpx2
import msgspec

_PIECE_BYTES = 64 * 1024
_NAME = secrets.token_hex(16)  # No caller can guess it, and so be sent another's arguments.
_PLACEHOLDER = re.compile(rb'\{"%s": ?(\d+)\}' % _NAME.encode())
_numbers = count()
_waiting: dict[int, msgspec.Raw] = {}


@contextmanager
def placeholder_for(arguments: msgspec.Raw) -> Iterator[dict[str, int]]:
    _waiting[number := next(_numbers)] = arguments
    try:
        yield {_NAME: number}
    finally:
        del _waiting[number]


class CallBody(httpx2.AsyncByteStream):
    """A body that is never joined, and that can be sent again after a redirect."""

    def __init__(self, before: bytes, number: int, after: bytes) -> None:
        self._before, self._number, self._after = before, number, after

    def __len__(self) -> int:
        return len(self._before) + len(self._arguments()) + len(self._after)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        view = memoryview(self._arguments())
        for start in range(0, len(view), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            before, after = b"" if start else self._before, b"" if end < len(view) else self._after
            yield b"".join((before, view[start:end], after))

    def _arguments(self) -> msgspec.Raw:
        if self._number not in _waiting:
            raise httpx2.RequestError("the call was cancelled before it was sent")
        return _waiting[self._number]


def fill_in(request: httpx2.Request) -> None:
    """Replaces the placeholder in a request's body, if it has one."""
    if isinstance(request.stream, httpx2.ByteStream):
        text = b"".join(request.stream)
        if found := _PLACEHOLDER.search(text):
            request.stream = body = CallBody(text[: found.start()], int(found[1]), text[found.end() :])
            request.headers["Content-Length"] = str(len(body))
