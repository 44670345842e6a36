"""Sums as one line of ASCII JSON, for a file or a master's store. Every later release must read it."""

import json
import struct
from array import array
from base64 import b64decode, b64encode
from collections.abc import Sequence
from math import isfinite
from typing import Any

from mcp_tool_router._sums import FULL_COUNT, OTHERS, Centroid, Sums

KIND = "mcp-tool-router learned"
FORMAT = 1
MAX_NUMBER = 1e15
DIGITS = 4


def encode(sums: Sums) -> bytes:
    numbers = {tool: number for number, tool in enumerate(sums.calls)} | {OTHERS: -1}
    tools: list[list[Any]] = [[tool, round(calls, DIGITS)] for tool, calls in sums.calls.items()]
    for tool, (calls, total) in sums.centroids.items():
        # The mean, as a sum could be too large for half precision.
        tools[numbers[tool]] += [round(calls, DIGITS), _packed([part / calls for part in total])]
    words = {
        word: [[numbers[tool], round(count, DIGITS)] for tool, count in counts.items()]
        for word, counts in sorted(sums.words.items())  # a question's order would tell more than its words
    }
    document = {"kind": KIND, "format": FORMAT, "day": sums.day, "signature": _packed(sums.signature)}
    return json.dumps(document | {"tools": tools, "words": words}, separators=(",", ":")).encode()


def decode(data: bytes) -> Sums:
    """Parses a learned file. Raises ValueError, with a message that can follow the file's name."""
    try:
        document = json.loads(data)
        if document["kind"] == KIND and document["format"] == FORMAT:
            return _sums(document)
        is_newer = document["kind"] == KIND and document["format"] > FORMAT
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, struct.error):
        is_newer = False
    if is_newer:
        raise ValueError("was saved by a newer Hostler; upgrade this one")
    raise ValueError("is damaged, or is not what a router has learned; restore it from a backup")


def _sums(document: dict[str, Any]) -> Sums:
    names, calls, centroids = {-1: OTHERS}, {}, {}
    for number, (tool, count, *centroid) in enumerate(document["tools"]):
        if not isinstance(tool, str) or tool == OTHERS:
            raise ValueError
        names[number], calls[tool] = tool, _number(count)
        if centroid and (weight := _number(centroid[0])):
            centroids[tool] = Centroid(weight, array("f", [weight * part for part in _unpacked(centroid[1])]))
    if len({len(centroid.total) for centroid in centroids.values()}) > 1:
        raise ValueError
    words = {
        word: {names[tool]: _number(count, FULL_COUNT if tool >= 0 else MAX_NUMBER) for tool, count in counts}
        for word, counts in document["words"].items()
    }
    return Sums(int(_number(document["day"])), calls, words, centroids, _unpacked(document["signature"]))


def _number(value: float, most: float = MAX_NUMBER) -> float:
    if not 0 <= value <= most:
        raise ValueError
    return float(value)


def _packed(vector: Sequence[float]) -> str:
    return b64encode(struct.pack(f"<{len(vector)}e", *vector)).decode()


def _unpacked(text: str) -> tuple[float, ...]:
    data = b64decode(text, validate=True)
    vector = struct.unpack(f"<{len(data) // 2}e", data)
    if not isfinite(sum(vector)):
        raise ValueError
    return vector
