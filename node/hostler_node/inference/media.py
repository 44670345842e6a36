"""Refuses a request that would have an engine open a file or fetch a URL. No I/O.

Engines take a picture, a sound or a video by its location, and run inside the private network. They
differ in where a request may name one, so every object in the body is looked at.
"""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from hostler_common.errors import BadRequest

_LOCATIONS = {
    f"{kind}{ending}" for kind in ("image", "audio", "video") for ending in ("", "s", "_url", "_data")
}
_LOCATIONS |= {"file_url", "input_audio", "input_video"}
# These hold a program's own data, or the schema of it, which no engine opens.
_DATA = {"tools", "functions", "arguments", "metadata", "response_format", "json_schema", "format", "schema"}
_DATA |= {"guided_json", "structured_outputs", "output_config", "output_format", "chat_template_kwargs"}

_SIGNS = (b"image", b"audio", b"video", b"url")
_POSSIBLE_KEY = re.compile(rb'(?:image|audio|video|url)(?:s|_data)?"\s*:')
_ESCAPED_LETTER = re.compile(rb"\\u00[4-7]")
# SGLang opens anything that begins with a slash. A JPEG in base64 begins /9j/, and an MP3 // or /+.
_INLINE = re.compile(r"data:|(?:/9j/|//[A-Za-z0-9+/]{64}|/\+|(?!/))[A-Za-z0-9+/=\s]*\Z")
# Narrower than a URL may be, so that no parser could find another host in it.
_PLAIN_URL = re.compile(r"https?://([A-Za-z0-9.-]+|\[[0-9A-Fa-f:]+\])(?::\d+)?(?:/[!-\[\]-~]*)?")


class _Seen(NamedTuple):
    """All that is kept of a JSON object."""

    own: list[str]  # its `url` and `data`, which are locations if the key above it says so
    found: list[tuple[str, str]]  # each key and location beneath it


def require_inline_media(body: bytes, allowed_hosts: Collection[str]) -> None:
    """Raises BadRequest."""
    if not _may_name_media(body):
        return
    try:
        # Every pair is seen, as engines differ in which of a repeated key they take.
        seen = json.loads(body, object_pairs_hook=_look_at, parse_int=len, parse_float=len)
    except (ValueError, RecursionError) as error:
        raise BadRequest("the body must be a JSON object") from error
    for key, location in seen.found:
        url = _PLAIN_URL.fullmatch(location)
        if not (url and url[1].lower().strip("[]") in allowed_hosts):
            raise BadRequest(
                f"{key}: engines here open no file and fetch no URL; send the content as a data: URL "
                "or in base64, or ask an admin to add the URL's host to models.media_hosts on the nodes"
            )


def _may_name_media(body: bytes) -> bool:
    has_key = any(sign in body for sign in _SIGNS) and _POSSIBLE_KEY.search(body)
    return bool(has_key or _ESCAPED_LETTER.search(body))


def _look_at(pairs: list[tuple[str, Any]]) -> _Seen:
    seen = _Seen([], [])
    # Anthropic's tool_use has the tool's own arguments under `input`.
    is_tool_use = [value for key, value in pairs if key == "type"] == ["tool_use"]
    for key, value in pairs:
        if key in _DATA or (key == "input" and is_tool_use):
            continue
        for item in _flattened(value):
            if isinstance(item, _Seen):
                seen.found.extend(item.found)
                if key in _LOCATIONS or key == "source":
                    seen.found.extend((key, location) for location in item.own)
            elif key in _LOCATIONS and not _INLINE.match(item):
                seen.found.append((key, item))
            elif key == "url" or (key == "data" and not _is_text_source(pairs)):
                seen.own.extend([] if _INLINE.match(item) else [item])
    return seen


def _is_text_source(pairs: list[tuple[str, Any]]) -> bool:
    """Anthropic's document of plain text has that text under `data`."""
    return [value for key, value in pairs if key == "type"] == ["text"]


def _flattened(value: Any) -> list[str | _Seen]:
    if isinstance(value, str | _Seen):
        return [value]
    return [each for item in value for each in _flattened(item)] if isinstance(value, list) else []
