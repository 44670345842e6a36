"""The two tools that stand in for a whole catalog in search mode. No I/O."""

from collections.abc import Collection
from typing import Any

import msgspec

from hostler_common import exact_json
from hostler_common.errors import BadRequest
from hostler_common.rpc.selection import SEARCH_TOOL
from hostler_node.tools.tool_list import Tool, ToolList, for_legacy
from hostler_node.wire.results import ToolResult

SEARCH = SEARCH_TOOL
CALL = "call_tool"

_STAND_INS: list[Tool] = [
    {
        "name": SEARCH,
        "description": "Find tools for a task. Gives their definitions, best first. Run one with call_tool.",
        "inputSchema": {
            "type": "object",
            "properties": {"query": {"type": "string", "description": "The task, in plain words"}},
            "required": ["query"],
        },
        "annotations": {"readOnlyHint": True},
    },
    {
        "name": CALL,
        "description": "Run a tool that search_tools found.",
        "inputSchema": {
            "type": "object",
            "properties": {
                "name": {"type": "string", "description": "The tool's name"},
                "arguments": {"type": "object", "description": "Arguments that fit the tool's inputSchema"},
            },
            "required": ["name"],
        },
    },
]


class SearchArguments(msgspec.Struct):
    query: str


class CallParams(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)

    def argument_object(self) -> msgspec.Raw:
        first = exact_json.first_byte(self.arguments)
        if first not in (b"{", b"n", b""):
            raise msgspec.ValidationError("`arguments` must be an object")
        return self.arguments if first == b"{" else msgspec.Raw(b"{}")


class InnerCall(CallParams, forbid_unknown_fields=True):
    """LLMs put a tool's arguments beside its name, and the tool would then run without them."""


def inner_call(arguments: msgspec.Raw) -> CallParams:
    try:
        return msgspec.json.decode(arguments, type=InnerCall)
    except msgspec.ValidationError as error:
        shape = '{"name": "TOOL", "arguments": {...}}'
        raise msgspec.ValidationError(f"{error}. Nothing was run; send {shape}") from None


def require_known(names: Collection[str], tool_list: ToolList, parameter: str) -> None:
    if unknown := sorted(set(names) - tool_list.tools.keys()):
        raise BadRequest(f"{parameter} names tools that this model lacks: {', '.join(unknown)[:300]}")


def search_listing(tool_list: ToolList, always_visible: Collection[str], *, modern: bool) -> bytes:
    require_known(always_visible, tool_list, "always_visible")
    visible = [tool_list.tools[name] for name in set(always_visible) - {SEARCH, CALL}]
    tools = sorted([*visible, *_STAND_INS], key=lambda tool: tool["name"])
    return exact_json.encode(tools if modern else list(map(for_legacy, tools)))


def search_result(tools: list[Tool]) -> ToolResult:
    content: list[Any] = [{"type": "text", "text": exact_json.encode(tools).decode()}]
    return ToolResult(
        exact_json.encode({"content": content, "structuredContent": {"result": tools}, "isError": False})
    )
