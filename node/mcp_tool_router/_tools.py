"""Reads the text of a tool, whichever SDK or API it was written for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_SCHEMA_PARTS = 2000  # also ends the walk of a schema that contains itself

_SCHEMA_KEYS = ("inputSchema", "input_schema", "parameters", "parameters_json_schema", "parametersJsonSchema")
_CHILDREN = ("items", "anyOf", "any_of", "oneOf", "allOf", "prefixItems", "additionalProperties")
_DEFINITIONS = ("$defs", "definitions", "defs")
_MAPPINGS = (dict, Mapping)  # dict first, as it is much the quicker check
_NESTING = frozenset((*_CHILDREN, *_DEFINITIONS))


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


def read_tool(tool: Any) -> ToolText:
    if _get(tool, "name") is None and _get(tool, "function") is not None:
        tool = _get(tool, "function")
    name, description = _get(tool, "name"), _get(tool, "description")
    if not isinstance(name, str) or not name:
        raise TypeError(
            f"expected an MCP, OpenAI, Anthropic or Gemini tool with a name, not this {type(tool).__name__}"
        )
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
    """A tool's name, and all of its text that is searched."""
    text = read_tool(tool)
    return text.name, " ".join(filter(None, text))
