"""Changes the model ID in JSON bodies and streams, and leaves every other byte alone. No I/O."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from hostler_common import exact_json
from hostler_common.errors import BadRequest
from hostler_common.lines import LineBuffer

_KEY = re.compile(rb'\s*[{,]\s*"(?:[^"\\]|\\.)*+"\s*:\s*')
_END = re.compile(rb"\s*\}\s*\Z")


def _replace(
    data: bytes, members: dict[str, msgspec.Raw], changes: Mapping[str, bytes], *, is_whole: bool = True
) -> bytes:
    """Splices new values into an object. `members` is that object, decoded one level deep, or part of it."""
    pieces: list[bytes | memoryview] = []
    view = memoryview(data)  # slices of the bytes would copy a large body once more
    kept = position = 0
    for key, value in members.items():
        prefix = _KEY.match(data, position)
        if prefix is None or not data.startswith(value, prefix.end()):
            break
        position = prefix.end() + len(value)
        if key in changes:
            pieces += [view[kept : prefix.end()], changes[key]]
            kept = position
    else:
        if is_whole and _END.match(data, position) and changes.keys() <= members.keys():
            return b"".join([*pieces, view[kept:]])
    # A key is new, repeated or dropped, so only the spacing of the top level is lost.
    return msgspec.json.encode(members | {key: msgspec.Raw(value) for key, value in changes.items()})


def rewrite_request(
    body: bytes,
    local_id: str | None,
    template_kwargs: Mapping[str, Any],
    client_wins: bool,
    *,
    stream_options: Mapping[str, bool] = {},
    own_fields: Mapping[str, Any] = {},
) -> bytes:
    """Names `local_id` if it is given, merges the model's template arguments, and adds `stream_options`.

    `own_fields` are those that the engine needs set. With `local_id`, the body names no other model: servers
    differ in which of a repeated key they take, and those in Go read a key in any letter case.
    """
    if local_id is None and not template_kwargs and not stream_options and not own_fields:
        return body
    fields = own_fields if local_id is None else {**own_fields, "model": local_id}
    changes = {key: msgspec.json.encode(value) for key, value in fields.items()}
    try:
        members = exact_json.members(body)
        count = len(members)
        if template_kwargs:
            theirs = _inner_object(members, "chat_template_kwargs")
            merged = {**template_kwargs, **theirs} if client_wins else {**theirs, **template_kwargs}
            changes["chat_template_kwargs"] = msgspec.json.encode(merged)
        if stream_options:
            options = {**_inner_object(members, "stream_options"), **stream_options}
            changes["stream_options"] = msgspec.json.encode(options)
    except ValueError as error:
        raise BadRequest("the body, and any chat_template_kwargs in it, must be a JSON object") from error
    if local_id is not None:
        members = {
            key: value for key, value in members.items() if key == "model" or key.casefold() != "model"
        }
    return _replace(body, members, changes, is_whole=len(members) == count)


def with_system_prompt(body: bytes, prompt: str) -> bytes:
    """Gives a chat a system message, unless it opens with one. A malformed chat is left for the engine."""
    with suppress(ValueError, LookupError):
        members = exact_json.members(body)
        messages = msgspec.json.decode(members["messages"], type=list[msgspec.Raw])
        if bytes(exact_json.scalar_at(messages[0], ("role",))) not in (b'"system"', b'"developer"'):
            changed = msgspec.json.encode([{"role": "system", "content": prompt}, *messages])
            return _replace(body, members, {"messages": changed})
    return body


def _inner_object(members: Mapping[str, msgspec.Raw], key: str) -> dict[str, msgspec.Raw]:
    inner: dict[str, msgspec.Raw] | None = msgspec.json.decode(
        members.get(key, b"null"), type=dict[str, msgspec.Raw] | None
    )
    return inner or {}


class ReplyRewriter:
    """Puts the public ID in a reply: a whole body, or an SSE or NDJSON stream cut anywhere."""

    stream_type: str | None = None
    body_type: str | None = None
    is_done = False

    def __init__(self, public_id: str, max_line: int, envelope: str = "") -> None:
        """`envelope` is the member of a stream's events that has a `model` of its own."""
        self._envelope = envelope
        self._id = msgspec.json.encode(public_id)
        self._correct = b'"model":' + self._id
        self._stream = LineBuffer(max_line)

    def body(self, data: bytes) -> bytes:
        return data if self._is_correct(data) else self._object(data)

    def feed(self, chunk: bytes) -> bytes:
        """Returns the lines that this chunk completes."""
        return self._lines(self._stream.feed(chunk))

    def finish(self) -> bytes:
        return self._lines(self._stream.finish())

    def _is_correct(self, data: bytes) -> bool:
        return data.count(b'"model"') == data.count(self._correct)

    def _lines(self, lines: bytes) -> bytes:
        return lines if self._is_correct(lines) else b"\n".join(map(self._line, lines.split(b"\n")))

    def _line(self, line: bytes) -> bytes:
        if b'"model"' not in line:
            return line
        prefix = b"data:" if line.startswith(b"data:") else b""
        return prefix + self._object(line[len(prefix) :], self._envelope)

    def _object(self, data: bytes, envelope: str = "") -> bytes:
        try:
            members = exact_json.members(data)
        except (ValueError, RecursionError):
            return data
        changes = (
            {envelope: self._object(bytes(members[envelope]))} if envelope and envelope in members else {}
        )
        if "model" in members:
            changes["model"] = self._id
        return _replace(data, members, changes) if changes else data
