"""Bounds the nesting of JSON without building it."""

import re
from array import array
from itertools import accumulate

MAX_JSON_DEPTH = 128

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_STRING = re.compile(rb'"[^"]*"?')
_SLICE = 64 * 1024  # between slices, a worker thread gives the event loop its turn


def is_too_deep(data: bytes) -> bool:
    if len(data) < _SLICE and data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH:
        return False
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    skeleton = data.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    depth = 0
    in_string = False
    for start in range(0, len(skeleton), _SLICE):
        piece = b'"' * in_string + skeleton[start : start + _SLICE]
        in_string = piece.count(b'"') % 2 == 1
        steps = array("b", _STRING.sub(b"", piece).translate(_STEPS))
        if max(accumulate(steps, initial=depth)) > MAX_JSON_DEPTH:
            return True
        depth += sum(steps)
    return False
