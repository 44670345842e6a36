"""What a tool call gives back."""

from typing import Any, NamedTuple

import msgspec

from hostler_common import exact_json
from hostler_common.errors import BackendFailed, Phase, RpcError
from hostler_mcp.redaction import Redactor


class ToolResult(NamedTuple):
    body: bytes
    rpc_error: str = ""  # The name of its class in errors.py, if the body is a JSON-RPC error.
    is_tool_error: bool = False


class _Status(msgspec.Struct):
    isError: Any = False


def text_result(text: str, *, is_error: bool = False) -> ToolResult:
    body = msgspec.json.encode({"content": [{"type": "text", "text": text}], "isError": is_error})
    return ToolResult(body, is_tool_error=is_error)


def relayed_result(body: bytes, redactor: Redactor) -> ToolResult:
    """Returns a server's result, untouched unless it reports an error, which may quote its secrets."""
    try:
        if is_error := bool(msgspec.json.decode(body, type=_Status).isError):
            body = exact_json.encode(redactor.json(exact_json.decode(body)))
    except (ValueError, RecursionError) as error:
        raise BackendFailed(
            "the MCP server's result is not a usable JSON object", phase=Phase.RUNNING
        ) from error
    return ToolResult(body, is_tool_error=is_error)


def relayed_error(error: dict[str, Any], redactor: Redactor) -> ToolResult:
    return ToolResult(exact_json.encode(redactor.json(error)), rpc_error=RpcError.__name__)
