"""Reads what an MCP server sends, with every digit of its numbers. No I/O."""

from contextlib import suppress
from typing import Any

from hostler_common.json_depth import is_too_deep
from hostler_node.wire import exact_json
from mcp_tool_router._servers.text import well_formed


def decoded(text: bytes) -> Any:
    """None if it is too deep or not strict JSON. The SDK's parser may still make something of it."""
    if not is_too_deep(text):
        with suppress(ValueError):
            return exact_json.decode(well_formed(text))
    return None


def plain_result(message: Any, request_id: int) -> dict[str, Any] | None:
    """None unless the message is this request's result, and nothing else."""
    is_reply = isinstance(message, dict) and message.keys() == {"jsonrpc", "id", "result"}
    is_ours = is_reply and message["jsonrpc"] == "2.0" and message["id"] == request_id
    return message["result"] if is_ours and isinstance(message["result"], dict) else None
