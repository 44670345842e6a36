"""How a refusal looks to each kind of client. Nothing else turns errors into bytes."""

from math import ceil
from typing import Any

import msgspec

from hostler_common.api_paths import OLLAMA_MANAGING_PATHS, OLLAMA_PATHS
from hostler_common.errors import Downloading, MethodNotAllowed, OverLimit, Refusal, RpcError

MCP_PATH = "/router/mcp"
NULL_ID = msgspec.Raw(b"null")
RETRY_AFTER_SECONDS = 2

_OLLAMA_PATHS = (*OLLAMA_PATHS, *OLLAMA_MANAGING_PATHS, "/api/tags", "/api/ps", "/api/show", "/api/version")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: Refusal, path: str, rpc_id: msgspec.Raw = NULL_ID) -> bytes:
    body: dict[str, Any]
    if path == MCP_PATH:
        # Our own codes are HTTP's, which lie outside the range that JSON-RPC reserves.
        detail = (
            error.as_object()
            if isinstance(error, RpcError)
            else {"code": error.status, "message": error.for_caller}
        )
        body = {"jsonrpc": "2.0", "id": rpc_id, "error": detail}
    elif path.removesuffix("/").endswith(_OLLAMA_PATHS):
        # With a wrong base URL too, as Ollama's clients cannot show an error of another shape.
        body = {"error": error.for_caller}
        if error.status == 401:
            body["status"] = error.for_caller  # of a 401, the ollama command shows only this
    else:
        kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "backend_error")
        body = {"error": {"message": error.for_caller, "type": kind, "code": error.code}}
        if _names_events(path):
            body["type"] = "error"
    return msgspec.json.encode(body)


def error_headers(error: Refusal) -> list[tuple[bytes, bytes]]:
    if isinstance(error, MethodNotAllowed):
        return [(b"allow", error.allow.encode())]
    if isinstance(error, OverLimit | Downloading):
        return [(b"retry-after", b"%d" % max(ceil(error.retry_after), 1))]
    return {
        401: [(b"www-authenticate", b"Bearer")],
        408: [(b"connection", b"close")],
        415: [(b"accept-encoding", b"gzip")],
        503: [(b"retry-after", b"%d" % RETRY_AFTER_SECONDS)],
    }.get(error.status, [])


def error_event(body: bytes, path: str, *, is_sse: bool) -> bytes:
    """An error body as the last event of a stream whose status has already been sent."""
    line = body.replace(b"\n", b"").replace(b"\r", b"")
    if not is_sse:
        return line + b"\n"
    name = b"event: error\n" if _names_events(path) else b""
    return name + b"data: " + line + b"\n\n"


def _names_events(path: str) -> bool:
    return path.startswith(("/v1/messages", "/v1/responses"))
