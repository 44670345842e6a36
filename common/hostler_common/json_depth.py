"""Bounds the nesting of JSON, and the number of its values, without building it."""

import re
from array import array
from collections.abc import Iterator
from itertools import accumulate

import msgspec

from hostler_common.errors import BadRequest, TooLarge

MAX_JSON_DEPTH = 128
MAX_JSON_VALUES = 500_000  # Each takes about 100 bytes once it is built, however few it took as text.
_EVERY_BYTE = bytes(range(256))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_STRING = re.compile(rb'"[^"]*"?')
_ESCAPED_QUOTE_OR_BACKSLASH = re.compile(rb'\\[\\"]')
_NOT_MARKS = _EVERY_BYTE.translate(None, b'"[{,')
_SLICE = 64 * 1024  # no more is copied at once, and between slices a worker thread lets the loop run


def is_too_deep(data: bytes) -> bool:
    if len(data) < _SLICE and data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH:
        return False
    depth = 0
    for brackets, _ in _outside_strings(data, b"[]{}"):
        steps = array("b", brackets.translate(_STEPS))
        if max(accumulate(steps, initial=depth)) > MAX_JSON_DEPTH:
            return True
        depth += sum(steps)
    return False


def require_shallow(data: bytes) -> None:
    if is_too_deep(data):
        raise too_deep()


def too_deep() -> BadRequest:
    return BadRequest(f"the JSON is nested more than {MAX_JSON_DEPTH} levels deep")


def count_values(data: bytes | msgspec.Raw, *, with_numbers: bool = True) -> int:
    """Counts strings, objects and arrays. With `with_numbers`, each comma counts too."""
    pieces = _outside_strings(data, b"[{," if with_numbers else b"[{")
    return sum(2 * len(marks) + quotes for marks, quotes in pieces) // 2


def require_few_values(data: bytes | msgspec.Raw, *, with_numbers: bool = True, exempt: int = 0) -> None:
    """Raises TooLarge past MAX_JSON_VALUES. Of its values, `exempt` are never built."""
    # Two values take at least three bytes. And each has a mark, which is far quicker to count.
    if len(data) <= MAX_JSON_VALUES * 3 // 2 or _count_marks(data) <= MAX_JSON_VALUES:
        return
    if count_values(data, with_numbers=with_numbers) - exempt > MAX_JSON_VALUES:
        raise TooLarge(f"the JSON has over {MAX_JSON_VALUES:,} values; send it in parts")


def _count_marks(data: bytes | msgspec.Raw) -> int:
    view = memoryview(data)
    slices = (bytes(view[start : start + _SLICE]) for start in range(0, len(view), _SLICE))
    return sum(len(each.translate(None, _NOT_MARKS)) for each in slices)


def _outside_strings(data: bytes | msgspec.Raw, wanted: bytes) -> Iterator[tuple[bytes, int]]:
    """Yields, for each slice, the wanted characters that are outside strings, and the number of quotes."""
    unwanted, view = _EVERY_BYTE.translate(None, b'"' + wanted), memoryview(data)
    in_string = in_escape = False
    for start in range(0, len(view), _SLICE):
        text = (b"\\" if in_escape else b"") + view[start : start + _SLICE]
        if b"\\" in text:
            text = _ESCAPED_QUOTE_OR_BACKSLASH.sub(b"", text)
        in_escape = text.endswith(b"\\")
        kept = text.translate(None, unwanted)
        piece = (b'"' if in_string else b"") + kept.replace(b'""', b"")
        in_string = piece.count(b'"') % 2 == 1
        yield _STRING.sub(b"", piece), kept.count(b'"')
