"""Arguments that modern MCP clients repeat in `Mcp-Param-*` headers. No I/O."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import msgspec

from hostler_common import exact_json
from hostler_common.apis.mcp import decode_header
from hostler_common.errors import RpcError

HeaderArguments = dict[tuple[str, ...], str]  # the path of each argument, and its header


def find_header_arguments(schema: Any, path: tuple[str, ...] = ()) -> HeaderArguments:
    properties = schema.get("properties")
    header_arguments: HeaderArguments = {}
    for name, inner in properties.items() if isinstance(properties, dict) else ():
        if isinstance(inner, dict):
            if isinstance(header := inner.get("x-mcp-header"), str):
                header_arguments[(*path, name)] = f"mcp-param-{header.lower()}"
            header_arguments |= find_header_arguments(inner, (*path, name))
    return header_arguments


def check_mirrored(
    header_arguments: HeaderArguments, arguments: msgspec.Raw, headers: Mapping[str, str]
) -> None:
    for path, header in header_arguments.items():
        value = exact_json.decode(exact_json.scalar_at(arguments, path))
        if not _agrees(value, headers.get(header)):
            raise RpcError(
                RpcError.HEADER_MISMATCH, f"the {header} header must match the argument {'.'.join(path)}"
            )


def _agrees(value: Any, header: str | None) -> bool:
    if header is None:
        return value is None
    text = decode_header(header)
    if isinstance(value, bool):
        return text == str(value).lower()
    if isinstance(value, int | Decimal):
        return (
            text is not None and re.fullmatch(r"-?\d+(\.\d+)?", text) is not None and Decimal(text) == value
        )
    return text is not None and text == value
