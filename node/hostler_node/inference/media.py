"""Refuses a request that would have an engine open a file or fetch a URL. No I/O.

Engines take a picture, a sound or a video by its location, and run inside the private network. They
differ in where a request may name one, so every object in the body is looked at.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from hostler_common.errors import BadRequest
from hostler_common.exact_json import first_byte

_LOCATIONS = {
    f"{kind}{ending}" for kind in ("image", "audio", "video") for ending in ("", "s", "_url", "_data")
}
_LOCATIONS |= {"file_url", "input_audio", "input_video"}
# These hold a program's own data, or the schema of it, which no engine opens.
_DATA = {"tools", "functions", "arguments", "metadata", "response_format", "json_schema", "format", "schema"}
_DATA |= {"guided_json", "structured_outputs", "output_config", "output_format", "chat_template_kwargs"}

# The end of any key above. It begins with the quote, as a search for one byte is fast.
_ENDINGS = (b"image", b"audio", b"video", b"url", b"images", b"audios", b"videos", b"_data", b"ource")
_POSSIBLE_KEY = re.compile(rb'"(?=\s*:)(?i:%s)' % b"|".join(b'(?<=%s")' % ending for ending in _ENDINGS))
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_LONG_BYTES, _MAX_URL_BYTES = 1024, 64 * 1024
# It finds the first few characters of a data URL, or of a string that is all base64.
_CONTENT_OPENING = re.compile(
    rb'"(data:|(?=(?:[A-Za-z0-9+/= ]++|\\[/nrt]|\\u00(?:2[BbFf]|3[Dd]))*+")(?:\\u....|\\?.){4})'
)
_ESCAPED_LETTER = re.compile(rb"\\u00[4-7]")
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]*")
# Narrower than a URL may be, so that no parser could find another host in it.
_PLAIN_URL = re.compile(r"https?://([A-Za-z0-9.-]+|\[[0-9A-Fa-f:]+\])(?::\d+)?(?:/[!-\[\]-~]*)?")


class _Tools(msgspec.Struct):
    tools: msgspec.Raw = msgspec.Raw()


class _Seen(NamedTuple):
    """What is kept of one JSON object while a body is searched."""

    found: list[tuple[str, str]]  # each key and location beneath it
    # These are locations only if the object turns out to be in a certain place.
    urls: list[str]
    data: list[str]
    is_text: bool  # as Anthropic's document of plain text is, which has that text under `data`
    tool_input: list[tuple[str, str]]  # what was found in the arguments of Anthropic's tool_use


_NOTHING = _Seen([], [], [], False, [])  # Most objects share this one.


def require_inline_media(body: bytes, allowed_hosts: Collection[str]) -> None:
    """Raises BadRequest if the body names media by a path, or by a URL on a host that is not allowed."""
    if not _may_name_media(body):
        return
    try:
        # Every pair is seen, as engines differ in which of a repeated key they take.
        seen = json.loads(
            _without_long_strings(body), object_pairs_hook=_look_at, parse_int=len, parse_float=len
        )
    except (ValueError, RecursionError) as error:
        raise BadRequest("the body must be a JSON object") from error
    for key, location in (*seen.found, *seen.tool_input):
        url = _PLAIN_URL.fullmatch(location)
        if not (url and url[1].lower().strip("[]") in allowed_hosts):
            raise BadRequest(
                f"{key}: engines here open no file and fetch no URL; send the content as a data: URL, "
                "or ask an admin to add the URL's host to models.media_hosts on the nodes"
            )


def _may_name_media(body: bytes) -> bool:
    """Searches all but the schemas of the tools, in which every agent has an argument such as `url`."""
    if _ESCAPED_LETTER.search(body):
        return True
    if (found := _POSSIBLE_KEY.search(body)) is None:
        return False
    with suppress(ValueError, RecursionError):
        tools = msgspec.json.decode(body, type=_Tools).tools
        # If this finds a copy of them, the search goes on through the real ones, and so finds the key again.
        start = body.find(tools, 0, found.end() + len(tools)) if first_byte(tools) == b"[" else -1
        if 0 <= start < found.start():
            return _POSSIBLE_KEY.search(body, start + len(tools)) is not None
    return True


def _without_long_strings(body: bytes) -> bytes:
    """Gives each long string a short stand-in that is judged alike, as decoding can quadruple its size."""
    pieces, kept = [], 0
    for string in _STRING.finditer(body):
        start, end = string.span()
        is_url = body.startswith(b"http", start + 1) and end - start < _MAX_URL_BYTES
        if end - start > _LONG_BYTES and not is_url:
            opening = _CONTENT_OPENING.match(body, start, end)
            pieces += [body[kept:start], b'"%s"' % opening[1] if opening else b'"?"']
            kept = end
    return b"".join([*pieces, body[kept:]])


def _look_at(pairs: list[tuple[str, Any]]) -> _Seen:
    kinds = [value for key, value in pairs if key == "type"]
    seen = _Seen([], [], [], kinds == ["text"], [])
    for typed, value in pairs:
        key = typed.casefold()  # servers in Go read a key in any letter case
        found = seen.tool_input if key == "input" and kinds == ["tool_use"] else seen.found
        for item in () if key in _DATA else _flattened(value):
            if isinstance(item, _Seen):
                found += item.found
                if key in _LOCATIONS or key == "source":
                    data = [] if key == "source" and item.is_text else item.data
                    found += [(key, location) for location in (*item.urls, *data)]
            elif key in _LOCATIONS and not _is_content(key, item):
                found.append((key, item))
            elif key in ("url", "data") and not _is_content(key, item):
                (seen.urls if key == "url" else seen.data).append(item)
    return _NOTHING if seen == _NOTHING else seen


def _is_content(key: str, text: str) -> bool:
    """Returns whether a text is inline media.

    Bare base64 can spell a path too. It passes only under keys where no engine would open it.
    """
    if key in ("image", "images", "image_data"):
        # SGLang opens what begins with a slash. A JPEG begins /9j/, which is no folder.
        may_be_bare = not text.startswith("/") or text.startswith("/9j/")
    else:
        may_be_bare = key == "data"
    return not text or text.startswith("data:") or (may_be_bare and _BASE64.fullmatch(text) is not None)


def _flattened(value: Any) -> list[str | _Seen]:
    if isinstance(value, str | _Seen):
        return [value]
    return [each for item in value for each in _flattened(item)] if isinstance(value, list) else []
