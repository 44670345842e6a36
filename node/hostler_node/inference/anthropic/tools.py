"""Decides which of a request's tools the model is shown, where some are deferred. No I/O."""

import re
from typing import Any

import msgspec

from hostler_node.inference.chat.request import NO_PARAMETERS, Function, function_of
from hostler_node.inference.chat.text import concatenated, is_given, is_text, unsupported

_SEARCHES_TOOLS = re.compile(r"(?i)tool.?search|search.?tools?")
_ANTHROPICS_SEARCH = "tool_search_tool_"


class Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: msgspec.Raw = msgspec.Raw()
    input_schema: msgspec.Raw = msgspec.Raw()
    input_examples: msgspec.Raw = msgspec.Raw()
    defer_loading: bool | None = None
    strict: bool | None = None


class ToolChange(msgspec.Struct):
    type: str
    name: str = ""
    definition: Tool | None = None


class Tools:
    """A deferred tool is shown once it has been found. If the client has no tool to find it, it is shown."""

    def __init__(self, tools: list[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools if _is_clients(tool)}
        self._revealed: dict[str, None] = {}
        self._removed: set[str] = set()

    def reveal(self, name: str) -> None:
        self._revealed[name] = None

    def change(self, change: ToolChange, *, is_added: bool) -> None:
        if change.type not in ("tool_reference", "tool_definition"):
            raise unsupported(f"a change of tools by {change.type}")
        name = change.definition.name if change.definition else change.name
        if change.definition and _is_clients(change.definition):
            self._tools[name] = change.definition
        (self._removed.discard if is_added else self._removed.add)(name)
        self.reveal(name)

    def functions(self) -> list[Function]:
        """Those that were found come last and in that order, so that each adds to the cached prompt."""
        names = [name for name, tool in self._tools.items() if not tool.defer_loading]
        names += self._revealed if any(map(_SEARCHES_TOOLS.search, names)) else self._tools
        shown = (name for name in dict.fromkeys(names) if name in self._tools and name not in self._removed)
        return [_function(self._tools[name]) for name in shown]


def _is_clients(tool: Tool) -> bool:
    """Raises BadRequest for a tool that only Anthropic can run or describe."""
    if tool.type in (None, "custom") and tool.name:
        return True
    if (tool.type or "").startswith(_ANTHROPICS_SEARCH):  # The model is shown all that this could find.
        return False
    raise unsupported(f"a tool of the type {tool.type}" if tool.type else "a tool with no name")


def _function(tool: Tool) -> Function:
    description: Any = tool.description if is_text(tool.description) else ""
    if is_given(tool.input_examples):
        examples = str(memoryview(tool.input_examples), errors="replace")
        description = concatenated(description, f"\n\nExamples of its input: {examples}")
    parameters = tool.input_schema if is_given(tool.input_schema) else NO_PARAMETERS
    return function_of(tool.name, description, parameters, is_strict=tool.strict)
