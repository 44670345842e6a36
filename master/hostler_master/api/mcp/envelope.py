"""Checks an MCP request of either era. No I/O.

A request is modern if its `_meta` names a protocol version, or its version header is not a legacy one.
Ids and parameters stay raw bytes throughout.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from hostler_common.apis.mcp import CLIENT_CAPABILITIES_KEY, METHODS, decode_header
from hostler_common.errors import RpcError
from hostler_common.exact_json import first_byte
from hostler_common.json_depth import MAX_JSON_VALUES, count_values, require_few_values

MODERN = "2026-07-28"
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
MAX_BATCH = 64

_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
_METHODS = {
    True: {"server/discover", "tools/list", "tools/call", *METHODS},
    False: {"initialize", "ping", "tools/list", "tools/call", *METHODS},
}
_NAMED_BY = {"tools/call": "name", **{name: row.named_by for name, row in METHODS.items() if row.named_by}}
_LISTINGS = {"tools/list", *(name for name, row in METHODS.items() if row.items)}
_CALL_PARAMS = {"name", "arguments", "_meta", "task", "inputResponses", "requestState"}

Raw = msgspec.Raw
Headers = Mapping[bytes, bytes]


class Envelope(msgspec.Struct):
    jsonrpc: str = ""
    id: Raw = msgspec.field(default_factory=Raw)
    method: str | None = None
    params: Raw = msgspec.field(default_factory=Raw)
    result: Raw = msgspec.field(default_factory=Raw)
    error: Raw = msgspec.field(default_factory=Raw)


class _Params(msgspec.Struct):
    name: Any = None
    uri: Any = None
    arguments: Raw = msgspec.field(default_factory=Raw)
    cursor: Any = None
    protocolVersion: Any = None
    meta: dict[str, Any] | None = msgspec.field(default=None, name="_meta")


class CallParams(msgspec.Struct):
    """All that says what a tool call does."""

    name: Raw = Raw()
    arguments: Raw = Raw()
    inputResponses: Raw = Raw()
    requestState: Raw = Raw()


class _Call(msgspec.Struct):
    method: Literal["tools/call"]
    params: CallParams


class _Cancellation(msgspec.Struct):
    requestId: str | int


@dataclass(slots=True)
class RpcMessage:
    id: Raw
    method: str
    modern: bool
    params: Raw
    asked_version: Any = None
    tool: Any = None  # text, in a `tools/call`
    progress_token: str | int | None = None


_decode_body = msgspec.json.Decoder(Envelope | list[Raw]).decode
_decode_params = msgspec.json.Decoder(_Params | None).decode
_decode_id = msgspec.json.Decoder(str | int).decode
decode_members = msgspec.json.Decoder(dict[str, Raw]).decode


def bound_values(body: bytes) -> None:
    """Raises TooLarge for too many values. A tool call's arguments are never built, so they do not count."""
    if len(body) <= MAX_JSON_VALUES:
        return
    try:
        arguments = msgspec.json.decode(body, type=_Call).params.arguments
    except ValueError:
        arguments = Raw()
    if len(body) - len(arguments) > MAX_JSON_VALUES:
        require_few_values(body, exempt=count_values(arguments))


def decode(body: bytes) -> Envelope | list[Raw]:
    try:
        decoded: Envelope | list[Raw] = _decode_body(body)
    except msgspec.ValidationError as error:
        raise RpcError(RpcError.INVALID_REQUEST, f"Invalid request: {error}") from error
    except ValueError as error:
        raise RpcError(RpcError.PARSE, f"Parse error: {error}") from error
    return decoded


def check_batch(batch: list[Raw], headers: Headers) -> None:
    if headers.get(b"mcp-protocol-version", b"2025-03-26") != b"2025-03-26":
        raise RpcError(RpcError.INVALID_REQUEST, "only protocol version 2025-03-26 has batches")
    if not 0 < len(batch) <= MAX_BATCH:
        raise RpcError(RpcError.INVALID_REQUEST, f"a batch holds 1 to {MAX_BATCH} messages")


def usable_id(envelope: Envelope) -> Raw | None:
    try:
        _decode_id(envelope.id)
    except ValueError:
        return None
    return envelope.id


def cancelled_id(envelope: Envelope) -> str | int | None:
    """Returns the id of the request that a message cancels, if it is such a message."""
    if envelope.method == "notifications/cancelled":
        with suppress(ValueError):
            return msgspec.json.decode(envelope.params, type=_Cancellation).requestId
    return None


def check(envelope: Envelope, headers: Headers) -> RpcMessage | None:
    """Returns the request, or None for a message that needs no answer. Raises RpcError."""
    version = _header(headers, b"mcp-protocol-version")
    modern_header = version is not None and version not in LEGACY
    if envelope.jsonrpc != "2.0":
        raise RpcError(RpcError.INVALID_REQUEST, 'Invalid request: "jsonrpc" must be "2.0"')
    if envelope.method is None:
        if (envelope.result or envelope.error) and not modern_header:
            return None
        raise RpcError(RpcError.INVALID_REQUEST, 'Invalid request: it has no "method"')
    if not envelope.id:
        return None
    if usable_id(envelope) is None:
        raise RpcError(RpcError.INVALID_REQUEST, 'Invalid request: "id" must be a string or an integer')
    try:
        params = (_decode_params(envelope.params) if envelope.params else None) or _Params()
        fault = _params_fault(envelope.method, params, envelope.params)
    except ValueError as error:
        status = 400 if modern_header else 200
        raise RpcError(RpcError.INVALID_PARAMS, f"Invalid params: {error}", status=status) from error
    modern = modern_header or _VERSION_KEY in (params.meta or ())
    if modern:
        _check_modern(envelope.method, params, version, headers)
    if envelope.method not in _METHODS[modern]:
        raise unknown_method(envelope.method, modern)
    if fault:
        raise RpcError(RpcError.INVALID_PARAMS, f"Invalid params: {fault}", status=200)
    token = (params.meta or {}).get("progressToken")
    return RpcMessage(
        envelope.id,
        envelope.method,
        modern,
        envelope.params if is_object(envelope.params) else Raw(b"{}"),
        params.protocolVersion,
        params.name,
        token if type(token) in (str, int) else None,
    )


def unknown_method(method: str, modern: bool) -> RpcError:
    return RpcError(
        RpcError.UNKNOWN_METHOD, f"Method not found: {method[:100]}", status=404 if modern else 200
    )


def _check_modern(method: str, params: _Params, version: str | None, headers: Headers) -> None:
    meta = params.meta or {}
    if not isinstance(meta.get(_VERSION_KEY), str) or not isinstance(meta.get(CLIENT_CAPABILITIES_KEY), dict):
        message = f"Invalid params: _meta needs {_VERSION_KEY} and {CLIENT_CAPABILITIES_KEY}"
        legacy = f"; without them, MCP-Protocol-Version must be one of {', '.join(LEGACY)}"
        raise RpcError(RpcError.INVALID_PARAMS, message + legacy)
    mirrored = [
        ("MCP-Protocol-Version", version, meta[_VERSION_KEY]),
        ("Mcp-Method", _header(headers, b"mcp-method"), method),
    ]
    if method in _NAMED_BY and isinstance(target := getattr(params, _NAMED_BY[method]), str):
        name = _header(headers, b"mcp-name")
        mirrored.append(("Mcp-Name", name and decode_header(name), target))
    for header, sent, expected in mirrored:
        if sent != expected:
            raise RpcError(
                RpcError.HEADER_MISMATCH, f"the {header} header is missing, or differs from the body"
            )
    if version != MODERN:
        data = {"supported": [MODERN, *LEGACY], "requested": version}
        raise RpcError(RpcError.UNSUPPORTED_VERSION, "Unsupported protocol version", data=data)


def _params_fault(method: str, params: _Params, raw: Raw) -> str:
    if method in _LISTINGS and params.cursor is not None:
        return "the whole list comes in one page, so no cursor is valid"
    if method in _NAMED_BY and not isinstance(getattr(params, _NAMED_BY[method]), str):
        return f'"{_NAMED_BY[method]}" must be a string'
    if method in ("tools/call", "prompts/get") and not is_object(params.arguments):
        if params.arguments and bytes(params.arguments) != b"null":
            return '"arguments" must be an object'
        if stray := sorted(decode_members(raw).keys() - _CALL_PARAMS):  # it would run without them
            return f'put {", ".join(stray)[:200]} inside "arguments"'
    return ""


def is_object(value: Raw | None) -> bool:
    return value is not None and first_byte(value) == b"{"


def _header(headers: Headers, name: bytes) -> str | None:
    value = headers.get(name)
    return None if value is None else value.decode("latin-1").strip()
