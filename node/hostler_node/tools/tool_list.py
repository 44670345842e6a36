"""A model's tools as clients see them: checked, sorted, and encoded once. No I/O."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from hostler_common.errors import BackendFailed, Blame
from hostler_node.tools.mirrored import HeaderArguments, check_mirrored, find_header_arguments
from hostler_node.wire import exact_json
from hostler_node.wire.results import unknown_tool

REFRESH_SECONDS = 30

Tool = dict[str, Any]


class ToolCall(NamedTuple):
    name: str
    arguments: msgspec.Raw
    headers: Mapping[str, str] | None  # None if the client is not expected to repeat arguments in them


class ToolList:
    """Never changes. A new tool list makes a new ToolList."""

    def __init__(self, sources: Mapping[str, Iterable[Any]]) -> None:
        """`sources` has each server's tools by its name, which is "" where a backend has merged them."""
        self.sources = sources
        self.owners: dict[str, str] = {}
        self.errors: dict[str, str] = {}  # by tool, for those left out
        self.clash = ""
        self._header_arguments: dict[str, HeaderArguments] = {}
        tools = {}
        for server, listed in sources.items():
            for position, tool in enumerate(listed):
                if fault := _fault(tool):
                    name = tool.get("name") if isinstance(tool, dict) else None
                    self.errors[f"tool {name or f'{server}[{position}]'}"] = f"left out: {fault}"
                    continue
                name = tool["name"]
                if name in tools:
                    by = f"both {self.owners[name]} and {server}" if server else "more than one server"
                    self.clash = f"the tool {name} is offered by {by}; remove or rename one"
                tools[name] = _repaired(tool)
                self.owners[name] = server
        self.tools: dict[str, Tool] = dict(sorted(tools.items()))

    def require_usable(self) -> "ToolList":
        if self.clash:
            raise BackendFailed(self.clash, blame=Blame.MODEL)
        return self

    def check(self, call: ToolCall) -> None:
        """Raises unless the call may be sent to a server."""
        self.require_usable()
        if call.name not in self.tools:
            raise unknown_tool(call.name)
        if call.headers is None:
            return
        if call.name not in self._header_arguments:
            self._header_arguments[call.name] = find_header_arguments(self.tools[call.name]["inputSchema"])
        if mirrored := self._header_arguments[call.name]:
            check_mirrored(mirrored, call.arguments, call.headers)

    def encoded(self, *, modern: bool) -> bytes:
        return self._modern if modern else self._legacy

    @cached_property
    def _modern(self) -> bytes:
        return exact_json.encode(list(self.tools.values()))

    @cached_property
    def _legacy(self) -> bytes:
        return exact_json.encode(list(map(for_legacy, self.tools.values())))


def for_legacy(tool: Tool) -> Tool:
    """Legacy clients refuse a whole listing over one output schema that is not an object's."""
    output = tool.get("outputSchema", {"type": "object"})
    if isinstance(output, dict) and output.get("type") == "object":
        return tool
    return {key: value for key, value in tool.items() if key != "outputSchema"}


def _fault(tool: Any) -> str:
    if not isinstance(tool, dict) or not isinstance(tool.get("name"), str) or not tool["name"].strip():
        return "it has no name"
    schema = tool.get("inputSchema")
    if schema is not None and (not isinstance(schema, dict) or schema.get("type", "object") != "object"):
        return "its inputSchema does not describe an object"
    if not isinstance(tool.get("description") or "", str):
        return "its description is not text"
    return ""


def _repaired(tool: Tool) -> Tool:
    schema = tool.get("inputSchema") or {}
    # The TypeScript client takes a null for a fault in the whole listing.
    present = {key: value for key, value in tool.items() if value is not None or key not in _OPTIONAL}
    return {**present, "inputSchema": schema if "type" in schema else {"type": "object", **schema}}


_OPTIONAL = frozenset({"title", "description", "outputSchema", "annotations", "icons", "_meta"})
