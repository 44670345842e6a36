"""Bounds the nesting of JSON without building it."""

import re
from array import array
from itertools import accumulate

MAX_JSON_DEPTH = 128

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_STRING = re.compile(rb'"[^"]*"?')
_SLICE = 64 * 1024  # no more is copied at once, and between slices a worker thread lets the loop run


def is_too_deep(data: bytes) -> bool:
    if len(data) < _SLICE and data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH:
        return False
    depth = 0
    in_string = in_escape = False
    for start in range(0, len(data), _SLICE):
        text = (b"\\" if in_escape else b"") + data[start : start + _SLICE]
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        in_escape = text.endswith(b"\\")
        piece = (b'"' if in_string else b"") + text.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
        in_string = piece.count(b'"') % 2 == 1
        steps = array("b", _STRING.sub(b"", piece).translate(_STEPS))
        if max(accumulate(steps, initial=depth)) > MAX_JSON_DEPTH:
            return True
        depth += sum(steps)
    return False
