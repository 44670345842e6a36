"""Reads parts of a request, and keeps its texts as the JSON strings that were sent. No I/O.

Decoding a text would cost time, and one emoji would make all of it four times as large.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import msgspec

from hostler_common.errors import BadRequest
from hostler_common.exact_json import first_byte

T = TypeVar("T")
Text = msgspec.Raw

ABSENT = msgspec.Raw()
_EMPTY = msgspec.Raw(b'""')
_BLANK_LINE = rb"\n\n"
# msgspec would work out a type such as `list[Block]` anew for each message.
_decoder: Callable[[Any], msgspec.json.Decoder[Any]] = cache(msgspec.json.Decoder)


def decode(data: bytes | msgspec.Raw, kind: type[T], place: str) -> T:
    """Raises BadRequest, naming `place`."""
    try:
        decoded: T = _decoder(kind).decode(data or b"null")
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"{place} is malformed: {str(error)[-300:]}") from None
    return decoded


def unsupported(what: str, remedy: str = "leave it out") -> BadRequest:
    return BadRequest(f"{what[:200]} is not supported; {remedy}")


def is_given(value: msgspec.Raw | None) -> bool:
    """Returns whether a member asks for anything. Clients write what they lack as null, false or empty."""
    return bool(value) and (
        len(value or b"") > 5 or bytes(value or b"") not in (b"null", b"false", b"[]", b"{}", b'""')
    )


def is_text(value: msgspec.Raw) -> bool:
    return first_byte(value) == b'"'


def text_in(value: msgspec.Raw, place: str) -> Text:
    if not is_text(value):
        raise BadRequest(f"{place} must be a string")
    return value


def as_text(text: str) -> Text:
    return msgspec.Raw(msgspec.json.encode(text))


def joined(texts: Sequence[Text], separator: bytes = _BLANK_LINE) -> Text:
    if len(texts) < 2:
        return texts[0] if texts else _EMPTY
    inner = separator.join([memoryview(text)[1:-1] for text in texts if len(text) > 2])
    return msgspec.Raw(b'"%s"' % inner)


def concatenated(*texts: Text | str) -> Text:
    return joined([as_text(text) if isinstance(text, str) else text for text in texts], b"")
