"""Checks an MCP request of either era, and wraps its result. No I/O.

A request is modern if its `_meta` names a protocol version, or its version header is not a legacy one.
Ids, parameters and results stay raw bytes throughout.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from hostler_common import __version__
from hostler_common.errors import BackendFailed, Phase, RpcError
from hostler_common.mcp_headers import decode_header

MODERN = "2026-07-28"
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
MAX_BATCH = 64

_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
_CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
_SERVER_KEY = "io.modelcontextprotocol/serverInfo"
_SERVER = {"name": "hostler", "version": __version__}
_METHODS = {
    True: {"server/discover", "tools/list", "tools/call"},
    False: {"initialize", "ping", "tools/list", "tools/call"},
}
_BAD_REQUEST_CODES = (RpcError.HEADER_MISMATCH, RpcError.MISSING_CAPABILITY, RpcError.UNSUPPORTED_VERSION)
# Tools may change at any moment, and the list is for key holders only.
_CACHE_HINTS = {"ttlMs": 0, "cacheScope": "private"}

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
    arguments: Raw = msgspec.field(default_factory=Raw)
    cursor: Any = None
    protocolVersion: Any = None
    meta: dict[str, Any] | None = msgspec.field(default=None, name="_meta")


class _Code(msgspec.Struct):
    code: int
    message: str


@dataclass(slots=True)
class Message:
    id: Raw
    method: str
    modern: bool
    params: Raw
    asked_version: Any = None
    tool: Any = None  # text, in a `tools/call`


_decode_body = msgspec.json.Decoder(Envelope | list[Raw]).decode
_decode_params = msgspec.json.Decoder(_Params | None).decode
_decode_id = msgspec.json.Decoder(str | int).decode
_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.encode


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


def check(envelope: Envelope, headers: Headers) -> Message | None:
    """The request, or None for a message that needs no answer. Raises RpcError."""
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
    except ValueError as error:
        status = 400 if modern_header else 200
        raise RpcError(RpcError.INVALID_PARAMS, f"Invalid params: {error}", status=status) from error
    modern = modern_header or _VERSION_KEY in (params.meta or ())
    if modern:
        _check_modern(envelope.method, params, version, headers)
    if envelope.method not in _METHODS[modern]:
        message = f"Method not found: {envelope.method[:100]}"
        raise RpcError(RpcError.UNKNOWN_METHOD, message, status=404 if modern else 200)
    if fault := _params_fault(envelope.method, params):
        raise RpcError(RpcError.INVALID_PARAMS, f"Invalid params: {fault}", status=200)
    return Message(envelope.id, envelope.method, modern, envelope.params, params.protocolVersion, params.name)


def handshake_result(message: Message) -> bytes:
    """For `initialize`, `server/discover` and `ping`, which reach no node."""
    result: dict[str, Any] = {}
    if message.method == "initialize":
        version = message.asked_version if message.asked_version in LEGACY else LEGACY[0]
        result = {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": _SERVER}
    elif message.method == "server/discover":
        result = _complete(
            {"supportedVersions": [MODERN, *LEGACY], "capabilities": {"tools": {}}, **_CACHE_HINTS}
        )
    return _answer(message, result)


def listing_result(message: Message, tools: bytes) -> bytes:
    result = {"tools": Raw(tools)}
    return _answer(message, _complete({**result, **_CACHE_HINTS}) if message.modern else result)


def call_result(message: Message, body: bytes) -> bytes:
    try:
        result: dict[str, Any] = _decode_members(body)
        result.setdefault("content", [])
        if message.modern:
            meta = result.get("_meta", Raw())
            return _answer(message, _complete(result, _decode_members(meta) if _is_object(meta) else {}))
    except (ValueError, RecursionError) as error:
        raise BackendFailed("the tool's result is not a JSON object", phase=Phase.RUNNING) from error
    if not _is_object(result.get("structuredContent")):  # legacy clients accept nothing else there
        result.pop("structuredContent", None)
    return _answer(message, result)


def relayed_error(message: Message, body: bytes) -> tuple[int, bytes]:
    """The HTTP status and body for a JSON-RPC error from a node or an MCP server."""
    try:
        code = msgspec.json.decode(body, type=_Code).code
    except (ValueError, RecursionError) as error:
        raise BackendFailed("the MCP server's error is malformed", phase=Phase.RUNNING) from error
    status = 400 if message.modern and code in _BAD_REQUEST_CODES else 200
    return status, _encode({"jsonrpc": "2.0", "id": message.id, "error": Raw(body)})


def describe_error(body: bytes) -> str:
    """For the record, and so without the error's own message, which may quote arguments."""
    try:
        error = msgspec.json.decode(body, type=_Code)
    except (ValueError, RecursionError):
        return "the MCP server's error is malformed"
    if error.message.startswith("Unknown tool"):
        return "there is no such tool, or it is outside the key's patterns"
    return f"the call was answered with the JSON-RPC error {error.code}"


def _check_modern(method: str, params: _Params, version: str | None, headers: Headers) -> None:
    meta = params.meta or {}
    if not isinstance(meta.get(_VERSION_KEY), str) or not isinstance(meta.get(_CAPABILITIES_KEY), dict):
        message = f"Invalid params: _meta needs {_VERSION_KEY} and {_CAPABILITIES_KEY}"
        legacy = f"; without them, MCP-Protocol-Version must be one of {', '.join(LEGACY)}"
        raise RpcError(RpcError.INVALID_PARAMS, message + legacy)
    mirrored = [
        ("MCP-Protocol-Version", version, meta[_VERSION_KEY]),
        ("Mcp-Method", _header(headers, b"mcp-method"), method),
    ]
    if method == "tools/call" and isinstance(params.name, str):
        name = _header(headers, b"mcp-name")
        mirrored.append(("Mcp-Name", name and decode_header(name), params.name))
    for header, sent, expected in mirrored:
        if sent != expected:
            raise RpcError(
                RpcError.HEADER_MISMATCH, f"the {header} header is missing, or differs from the body"
            )
    if version != MODERN:
        data = {"supported": [MODERN, *LEGACY], "requested": version}
        raise RpcError(RpcError.UNSUPPORTED_VERSION, "Unsupported protocol version", data=data)


def _params_fault(method: str, params: _Params) -> str:
    if method == "tools/list" and params.cursor is not None:
        return "the whole list comes in one page, so no cursor is valid"
    if method == "tools/call":
        if not isinstance(params.name, str):
            return '"name" must be a string'
        if params.arguments and not _is_object(params.arguments) and bytes(params.arguments) != b"null":
            return '"arguments" must be an object'
    return ""


def _is_object(value: Raw | None) -> bool:
    return value is not None and bytes(memoryview(value)[:1]) == b"{"


def _header(headers: Headers, name: bytes) -> str | None:
    value = headers.get(name)
    return None if value is None else value.decode("latin-1").strip()


def _complete(result: dict[str, Any], meta: Mapping[str, Any] = {}) -> dict[str, Any]:
    return {**result, "resultType": "complete", "_meta": {**meta, _SERVER_KEY: _SERVER}}


def _answer(message: Message, result: Mapping[str, Any]) -> bytes:
    return _encode({"jsonrpc": "2.0", "id": message.id, "result": result})
