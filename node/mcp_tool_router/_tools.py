"""Reads the text of a tool, whichever SDK or API it was written for."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_SCHEMA_PARTS = 2000  # also ends the walk of a schema that contains itself

_SCHEMA_KEYS = ("inputSchema", "input_schema", "parameters", "parameters_json_schema", "parametersJsonSchema")
_CHILDREN = ("items", "anyOf", "any_of", "oneOf", "allOf", "prefixItems", "additionalProperties")
_DEFINITIONS = ("$defs", "definitions", "defs")
_MAPPINGS = (dict, Mapping)  # dict first, as it is much the quicker check
_NESTING = frozenset((*_CHILDREN, *_DEFINITIONS))
_WRAPPERS = ("function", "custom")  # OpenAI's chat tools hold their definition under their type
_ANTHROPIC_BUILT_IN = re.compile(r"[a-z_\d]+_20\d{6}")  # its type ends in a date
_GEMINI_BUILT_INS = """
google_search googleSearch google_search_retrieval googleSearchRetrieval code_execution codeExecution
url_context urlContext file_search fileSearch google_maps googleMaps computer_use computerUse
""".split()


class ToolText(NamedTuple):
    name: str
    description: str
    choices: str  # enum values
    parameter_names: str
    parameter_descriptions: str


def _get(holder: Any, key: str) -> Any:
    return holder.get(key) if isinstance(holder, _MAPPINGS) else getattr(holder, key, None)


def _schema_of(tool: Any) -> Any:
    # Looking in `__dict__` first avoids the deprecated aliases that some SDKs warn about.
    for holder in (getattr(tool, "__dict__", tool), tool):
        for key in _SCHEMA_KEYS:
            if (schema := _get(holder, key)) is not None:
                return schema
    return None


def built_in_name(tool: Any) -> str | None:
    """Returns the name of a provider's own tool, such as web search, which has no text to rank by."""
    kind, name = _get(tool, "type"), _get(tool, "name")
    if isinstance(name, str):
        return name if isinstance(kind, str) and _ANTHROPIC_BUILT_IN.fullmatch(kind) else None
    if isinstance(kind, str):
        is_users_own = kind.lower() in ("", "object", *_WRAPPERS) or _wrapped(tool) is not None
        return None if is_users_own else kind
    if _get(tool, "function_declarations") or _get(tool, "functionDeclarations"):
        return None
    return next((key for key in _GEMINI_BUILT_INS if _get(tool, key) is not None), None)


def is_nameless_built_in(tool: Any) -> bool:
    return _get(tool, "name") is None and built_in_name(tool) is not None


def _wrapped(tool: Any) -> Any:
    return next((inner for key in _WRAPPERS if (inner := _get(tool, key)) is not None), None)


def read_tool(tool: Any, place: str = "") -> ToolText:
    """`place` says where it stands in a list, for the error."""
    if _get(tool, "name") is None:
        if built_in := built_in_name(tool):
            return ToolText(built_in, "", "", "", "")
        tool = _wrapped(tool) or tool
    name, description = _get(tool, "name"), _get(tool, "description")
    if not isinstance(name, str) or not name:
        expected = "expected an MCP, OpenAI, Anthropic or Gemini tool with a name"
        raise TypeError(f"{place}{expected}, not this {type(tool).__name__}; name it, or remove it")
    choices: list[str] = []
    names: list[str] = []
    descriptions: list[str] = []
    parts = [_schema_of(tool)]
    for part in parts:  # grows as it is walked
        if not isinstance(part, dict):
            part = part if isinstance(part, Mapping) else getattr(part, "__dict__", {})
        if isinstance(text := part.get("description"), str):
            descriptions.append(text)
        if "enum" in part and isinstance(values := part["enum"], list | tuple):
            choices += [str(value) for value in values if value is not None]
        if "const" in part:
            choices.append(str(part["const"]))
        if len(parts) < MAX_SCHEMA_PARTS:
            if "properties" in part and isinstance(properties := part["properties"], _MAPPINGS):
                names += map(str, properties)
                parts += properties.values()
            if not _NESTING.isdisjoint(part):
                parts += _nested(part)
    description = description if isinstance(description, str) else ""
    return ToolText(name, description, " ".join(choices), " ".join(names), " ".join(descriptions))


def _nested(schema: Mapping[str, Any]) -> list[Any]:
    parts: list[Any] = []
    for key in _CHILDREN:
        if child := schema.get(key):
            parts += child if isinstance(child, list) else [child]
    for key in _DEFINITIONS:
        if isinstance(definitions := schema.get(key), Mapping):
            parts += definitions.values()
    return parts


def describe_tool(tool: Any) -> tuple[str, str]:
    """Returns a tool's name, and all of its text that is searched."""
    text = read_tool(tool)
    return text.name, " ".join(filter(None, text))
