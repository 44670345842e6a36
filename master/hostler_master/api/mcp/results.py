"""Wraps what a node gives as the JSON-RPC reply that a client of either era expects. No I/O."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from hostler_common import __version__
from hostler_common.apis.mcp import METHODS
from hostler_common.errors import BackendFailed, Phase, RpcError, SetupNeeded, UnknownTool
from hostler_common.exact_json import first_byte
from hostler_master.api.mcp.envelope import LEGACY, MODERN, RpcMessage, decode_members, is_object

_SERVER_KEY = "io.modelcontextprotocol/serverInfo"
_SERVER = {"name": "hostler", "version": __version__}
_MODERN_STATUSES = {
    **dict.fromkeys(
        (RpcError.HEADER_MISMATCH, RpcError.MISSING_CAPABILITY, RpcError.UNSUPPORTED_VERSION), 400
    ),
    RpcError.UNKNOWN_METHOD: 404,
}
# What a server offers may change at any moment, and is for key holders only.
_CACHE_HINTS = {"ttlMs": 0, "cacheScope": "private"}

_NO_SPACES = str.maketrans("", "", " \t\r\n")
_encode = msgspec.json.encode


class _Part(msgspec.Struct):
    text: str = ""


class _Code(msgspec.Struct):
    code: int
    message: str


def handshake_result(message: RpcMessage, capabilities: Iterable[str] = ()) -> bytes:
    """Returns the reply to `initialize`, `server/discover` or `ping`."""
    result: dict[str, Any] = {}
    offered: dict[str, Any] = {name: {} for name in capabilities}
    if message.method == "initialize":
        version = message.asked_version if message.asked_version in LEGACY else LEGACY[0]
        result = {"protocolVersion": version, "capabilities": offered, "serverInfo": _SERVER}
    elif message.method == "server/discover":
        result = _modern({"supportedVersions": [MODERN, *LEGACY], "capabilities": offered, **_CACHE_HINTS})
    return _answer(message, result)


def listing_result(message: RpcMessage, tools: bytes) -> bytes:
    result = {"tools": Raw(tools)}
    return _answer(message, _modern({**result, **_CACHE_HINTS}) if message.modern else result)


def call_result(message: RpcMessage, body: bytes) -> bytes:
    result = _members(body)
    if _asks_for_input(message, result):
        return _answer(message, _modern(result, "input_required"))
    result.setdefault("content", [])
    if message.modern:
        return _answer(message, _modern(result))
    structured = result.get("structuredContent", Raw())
    if not is_object(structured):  # legacy clients accept nothing else there
        result.pop("structuredContent", None)
    if first_byte(structured) not in b"n":
        result["content"] = _with_as_text(result["content"], structured)
    return _answer(message, result)


def _with_as_text(content: Raw | list[Any], structured: Raw) -> Raw | list[Any]:
    """Adds a structured result to the content, if a legacy client would otherwise not see it."""
    if is_object(structured) and len(content) > len("[  ]"):
        return content  # as most results do
    try:
        parts = msgspec.json.decode(_encode(content), type=list[Raw] | None) or []
        text = msgspec.json.format(structured, indent=-1).decode()
        texts = (msgspec.json.decode(part, type=_Part).text for part in parts)
        is_there = any(each.translate(_NO_SPACES) == text.translate(_NO_SPACES) for each in texts)
    except ValueError as error:
        raise BackendFailed("the server's result is malformed", phase=Phase.RUNNING) from error
    return content if is_there else [*parts, {"type": "text", "text": text}]


def method_result(message: RpcMessage, body: bytes) -> bytes:
    """Returns the reply to any of METHODS."""
    result = {key: value for key, value in _members(body).items() if key not in _CACHE_HINTS}
    if _asks_for_input(message, result):
        return _answer(message, _modern(result, "input_required"))
    hints = _CACHE_HINTS if METHODS[message.method].has_cache_hints else {}
    return _answer(message, _modern({**result, **hints}) if message.modern else result)


def setup_result(message: RpcMessage, text: str) -> bytes:
    """Says what a person must set up. For a call it is a tool's error, which every client shows."""
    if message.method == "tools/call":
        return call_result(message, _encode({"content": [{"type": "text", "text": text}], "isError": True}))
    error = RpcError(SetupNeeded.status, text).as_object()
    return _encode({"jsonrpc": "2.0", "id": message.id, "error": error})


def relayed_error(message: RpcMessage, body: bytes) -> tuple[int, bytes]:
    """Returns the HTTP status and body for a JSON-RPC error from a node or an MCP server."""
    try:
        code = msgspec.json.decode(body, type=_Code).code
    except (ValueError, RecursionError) as error:
        raise BackendFailed("the MCP server's error is malformed", phase=Phase.RUNNING) from error
    is_of_a_tool = code == RpcError.UNKNOWN_METHOD and message.method == "tools/call"  # and not of our route
    status = _MODERN_STATUSES.get(code, 200) if message.modern and not is_of_a_tool else 200
    return status, _encode({"jsonrpc": "2.0", "id": message.id, "error": Raw(body)})


def describe_error(kind: str, body: bytes) -> str:
    """Describes a JSON-RPC error for the record, without its own message, which may quote arguments."""
    try:
        error = msgspec.json.decode(body, type=_Code)
    except (ValueError, RecursionError):
        return "the MCP server's error is malformed"
    if kind == UnknownTool.__name__:
        return "there is no such tool, or it is outside the key's patterns"
    return f"the request was answered with the JSON-RPC error {error.code}"


def _members(body: bytes | Raw) -> dict[str, Any]:
    try:
        return decode_members(body)
    except (ValueError, RecursionError) as error:
        raise BackendFailed("the server's result is not a JSON object", phase=Phase.RUNNING) from error


def _asks_for_input(message: RpcMessage, result: Mapping[str, Any]) -> bool:
    return message.modern and bytes(result.get("resultType", b"")) == b'"input_required"'


def _modern(result: dict[str, Any], kind: str = "complete") -> dict[str, Any]:
    meta = _members(result["_meta"]) if is_object(result.get("_meta")) else {}
    return {**result, "resultType": kind, "_meta": {**meta, _SERVER_KEY: _SERVER}}


def _answer(message: RpcMessage, result: Mapping[str, Any]) -> bytes:
    return _encode({"jsonrpc": "2.0", "id": message.id, "result": result})
