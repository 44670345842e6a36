"""JSON that keeps every digit of every number."""

from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec

decode = msgspec.json.Decoder(float_hook=Decimal).decode
encode = msgspec.json.Encoder(decimal_format="number").encode
members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode  # an object, one level deep
_BYTES = [bytes([number]) for number in range(256)]  # A slice would cost three times as much.


def first_byte(value: msgspec.Raw | None) -> bytes:
    """Returns the byte that tells a value's type, or nothing for a value that was left out."""
    return _BYTES[memoryview(value)[0]] if value else b""


def scalar_at(value: msgspec.Raw, path: tuple[str, ...]) -> msgspec.Raw:
    """Returns what is at a path of keys, and builds nothing else. A list, an object or nothing gives null."""
    for key in path:
        value = _member_reader(key)(value) if first_byte(value) == b"{" else msgspec.Raw()
    return msgspec.Raw(b"null") if first_byte(value) in b"[{" else value


@lru_cache(256)
def _member_reader(key: str) -> Callable[[msgspec.Raw], Any]:
    member = ("member", msgspec.Raw, msgspec.field(default_factory=msgspec.Raw, name=key))
    try:
        shape: Any = msgspec.defstruct("Object", [member])
    except ValueError:  # A field's name cannot have a quote, a backslash or a control character.
        return lambda value: members(value).get(key, msgspec.Raw())
    return lambda value: msgspec.json.decode(value, type=shape).member
