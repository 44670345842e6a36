"""Arguments that modern MCP clients repeat in `Mcp-Param-*` headers. No I/O."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import msgspec

from hostler_common.errors import RpcError
from hostler_common.mcp_headers import decode_header
from hostler_node.wire import exact_json

Marks = dict[tuple[str, ...], str]  # the path of each argument, and its header


def find_marks(schema: Any, path: tuple[str, ...] = ()) -> Marks:
    properties = schema.get("properties")
    marks: Marks = {}
    for name, inner in properties.items() if isinstance(properties, dict) else ():
        if isinstance(inner, dict):
            if isinstance(header := inner.get("x-mcp-header"), str):
                marks[(*path, name)] = f"mcp-param-{header.lower()}"
            marks |= find_marks(inner, (*path, name))
    return marks


def check_mirrored(marks: Marks, arguments: msgspec.Raw, headers: Mapping[str, str]) -> None:
    decoded = exact_json.decode(arguments)
    for path, header in marks.items():
        value = decoded
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        if not _agrees(value, headers.get(header)):
            raise RpcError(
                RpcError.HEADER_MISMATCH, f"the {header} header must match the argument {'.'.join(path)}"
            )


def _agrees(value: Any, header: str | None) -> bool:
    if header is None:
        return value is None or isinstance(value, dict | list)
    text = decode_header(header)
    if isinstance(value, bool):
        return text == str(value).lower()
    if isinstance(value, int | Decimal):
        return (
            text is not None and re.fullmatch(r"-?\d+(\.\d+)?", text) is not None and Decimal(text) == value
        )
    return text is not None and text == value
