"""A model's tools as clients see them: checked, sorted, and encoded once. No I/O."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgspec

from hostler_common import exact_json
from hostler_common.errors import BackendFailed, Blame, UnknownTool
from hostler_common.patterns import EVERY_NAME, NameFilter
from hostler_node.tools.aliases import alias
from hostler_node.tools.client_context import ClientContext
from hostler_node.tools.mirrored import HeaderArguments, check_mirrored, find_header_arguments

REFRESH_SECONDS = 30
MAX_VIEWS = 64  # sets of patterns, each of which may have a ranking index

Tool = dict[str, Any]


class ToolCall(NamedTuple):
    name: str
    arguments: msgspec.Raw
    headers: Mapping[str, str] | None  # None if the client is not expected to repeat arguments in them
    patterns: NameFilter = EVERY_NAME
    context: ClientContext = ClientContext()


class ToolList:
    """An immutable list of tools. A server's new list makes a new ToolList."""

    def __init__(self, sources: Mapping[str, Iterable[Any]]) -> None:
        """`sources` has each server's tools by its name, which is "" where a backend has merged them."""
        self.sources = sources
        self.owners: dict[str, str] = {}
        self.errors: dict[str, str] = {}  # by tool, for those left out
        self.clash = ""
        self._header_arguments: dict[str, HeaderArguments] = {}
        self._views: dict[NameFilter, ToolList] = {}  # The one that was used last is last.
        tools = {}
        for server, listed in sources.items():
            for position, tool in enumerate(listed):
                if fault := _fault(tool):
                    name = tool.get("name") if isinstance(tool, dict) else None
                    self.errors[f"tool {name or f'{server}[{position}]'}"] = f"left out: {fault}"
                    continue
                name = tool["name"]
                if name in tools:
                    self.clash = _clash(name, self.owners[name], server)
                tools[name] = _repaired(tool)
                self.owners[name] = server
        self.tools: dict[str, Tool] = dict(sorted(tools.items()))

    def visible_to(self, patterns: NameFilter) -> "ToolList":
        """Returns the list as if it had no other tools, so that not even a ranking or a clash shows them."""
        if not patterns:
            return self
        view = self._views.pop(patterns, None) or ToolList(
            {
                server: [tool for tool in listed if not _fault(tool) and patterns.allows(tool["name"])]
                for server, listed in self.sources.items()
            }
        )
        self._views[patterns] = view
        if len(self._views) > MAX_VIEWS:
            del self._views[next(iter(self._views))]
        return view

    def real_name(self, name: str) -> str:
        """Returns the tool's name behind an alias that a selection gave out."""
        return name if name in self.tools else self._by_alias.get(name, name)

    @cached_property
    def _by_alias(self) -> dict[str, str]:
        return {alias(name): name for name in self.tools}

    def require_usable(self) -> "ToolList":
        if self.clash:
            raise BackendFailed(self.clash, blame=Blame.MODEL)
        return self

    def check(self, call: ToolCall) -> None:
        """Raises unless the call may be sent to a server."""
        if call.name not in self.visible_to(call.patterns).require_usable().tools:
            raise UnknownTool(call.name)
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


_lists_in_use: WeakValueDictionary[object, ToolList] = WeakValueDictionary()


def list_of(sources: Mapping[str, Iterable[Any]]) -> ToolList:
    """Returns a list of these tools. Owners whose tools are equal share one, and so its ranking index."""
    key = hash(
        tuple(
            (server, *(str(tool.get("name")) for tool in listed if isinstance(tool, dict)))
            for server, listed in sources.items()
        )
    )
    known = _lists_in_use.get(key)
    if known is None or known.sources != sources:
        known = _lists_in_use[key] = ToolList(sources)
    return known


def for_legacy(tool: Tool) -> Tool:
    """Drops an output schema that is not an object's, over which legacy clients refuse a whole listing."""
    output = tool.get("outputSchema", {"type": "object"})
    if isinstance(output, dict) and output.get("type") == "object":
        return tool
    return {key: value for key, value in tool.items() if key != "outputSchema"}


def _clash(name: str, first: str, second: str) -> str:
    remedy = 'give one of them a "prefix", or hide it with "excludeTools"'
    if not (first or second):
        cause = f"the tool {name} is offered by more than one server"
        return f'{cause}; set "router_mcp_host": "node", and {remedy}'
    if first == second:
        return f'{first} offers the tool {name} twice; hide it with "excludeTools"'
    servers = " and ".join(server or "the backend" for server in (first, second))
    return f"the tool {name} is offered by both {servers}; {remedy}"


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
