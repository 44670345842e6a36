"""Gives the model each kind of tool in the Responses API as a plain function. No I/O."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import msgspec

from hostler_common.errors import BadRequest
from hostler_node.inference.chat.request import NO_PARAMETERS, Function, function_of
from hostler_node.inference.chat.text import concatenated, is_given, is_text, unsupported
from hostler_node.tools.aliases import PLAIN_NAME, alias

SEARCH = "tool_search"
INPUT = "input"  # A custom tool takes any text, which the model gives as this argument.

_ANY_TEXT = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}


class _Format(msgspec.Struct):
    syntax: str = ""
    definition: str = ""


class Tool(msgspec.Struct):
    type: str
    name: str = ""
    description: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()
    strict: bool | None = None
    defer_loading: bool | None = None
    format: _Format | None = None
    tools: "list[Tool]" = []
    execution: str = "server"
    external_web_access: bool | None = None


class Callee(NamedTuple):
    """A tool as the client knows it."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str = ""


class Tools:
    """A deferred tool is shown once it has been found. If the client has no tool to find it, it is shown."""

    def __init__(self, *, ignores_web_search: bool) -> None:
        self.callees: dict[str, Callee] = {}  # by the name that the model is given
        self._names: dict[tuple[str, str], str] = {}  # the reverse, by namespace and name
        self._functions: dict[str, Function] = {}
        self._deferred: dict[str, Function] = {}
        self._ignores_web_search = ignores_web_search

    def add(self, tools: Iterable[Tool], *, are_found: bool = False) -> list[str]:
        """Returns the functions' names. Raises BadRequest for a tool that only OpenAI can run or describe."""
        names = []
        for tool in tools:
            if tool.type == "namespace":
                for position, inner in enumerate(tool.tools):
                    about = tool.description if position == 0 else None
                    names.append(self._add(inner, are_found, tool.name, about))
            elif tool.type == SEARCH:
                if tool.execution == "client":  # For any other, the model is shown all that it could find.
                    self._functions[self.name_for(Callee("tool_search", SEARCH))] = _function(tool, SEARCH)
            elif not (tool.type.startswith("web_search") and self._may_ignore_search(tool)):
                names.append(self._add(tool, are_found))
        return names

    def name_for(self, callee: Callee) -> str:
        """Returns the name that the model knows a tool by."""
        key = callee.namespace, callee.name
        if (name := self._names.get(key)) is None:
            name = callee.name
            if callee.namespace:
                name = f"{callee.namespace.rstrip('_')}__{callee.name.lstrip('_')}"
            if name in self.callees or (callee.namespace and not PLAIN_NAME.fullmatch(name)):
                name = alias(f"{callee.namespace}.{callee.name}")
            self._names[key], self.callees[name] = name, callee
        return name

    def functions(self) -> list[Function]:
        can_search = SEARCH in self._functions
        return list((self._functions if can_search else self._functions | self._deferred).values())

    def _may_ignore_search(self, tool: Tool) -> bool:
        return self._ignores_web_search or tool.external_web_access is False

    def _add(self, tool: Tool, is_found: bool, namespace: str = "", about: msgspec.Raw | None = None) -> str:
        """`about` describes the namespace."""
        if tool.type not in ("function", "custom"):
            raise unsupported(f"a tool of the type {tool.type}")
        if not tool.name:
            raise BadRequest("a tool has no name; in this API, it stands beside the tool's type")
        name = self.name_for(Callee("custom" if tool.type == "custom" else "function", tool.name, namespace))
        function = _function(tool, name)
        if about is not None and is_text(about) and is_given(about):
            function["description"] = concatenated(function["description"], f"\n\nAbout {namespace}: ", about)
        (self._deferred if tool.defer_loading and not is_found else self._functions)[name] = function
        return name


def _function(tool: Tool, name: str) -> Function:
    description: Any = tool.description if is_text(tool.description) else ""
    parameters: Any = tool.parameters if is_given(tool.parameters) else NO_PARAMETERS
    if tool.type == "custom":
        parameters = _ANY_TEXT
        if tool.format and tool.format.definition:
            rule = f"\n\nIts {INPUT} must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
            description = concatenated(description, rule)
    return function_of(name, description, parameters, is_strict=tool.strict)
