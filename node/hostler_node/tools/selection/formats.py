"""An MCP tool in the shape that each provider's SDK takes. No I/O."""

from collections.abc import Callable
from typing import Any

from hostler_node.tools.tool_list import Tool

_GEMINI_KEYWORDS = frozenset(
    {"type", "format", "title", "description", "nullable", "required", "default", "pattern"}
    | {"minimum", "maximum", "minItems", "maxItems", "minLength", "maxLength"}
)
# References are written out in full, and a schema may refer to itself.
_MAX_REFERENCES = 64


def _declaration(tool: Tool, key: str, schema: Any) -> Tool:
    return {"name": tool["name"], "description": tool.get("description", ""), key: schema}


def _gemini(tool: Tool) -> Tool:
    """Gemini refuses keywords outside its subset of OpenAPI."""
    root = tool["inputSchema"]
    definitions = {
        f"#/{place}/{name}": schema
        for place in ("$defs", "definitions")
        if isinstance(root.get(place), dict)
        for name, schema in root[place].items()
    }
    budget = _MAX_REFERENCES

    def reduce(schema: Any, open_references: tuple[str, ...]) -> dict[str, Any]:
        nonlocal budget
        if not isinstance(schema, dict):
            return {}
        if isinstance(reference := schema.get("$ref"), str):
            budget -= 1
            if budget < 0 or reference in open_references or not isinstance(definitions.get(reference), dict):
                return {"type": "object"}
            beside = {key: value for key, value in schema.items() if key != "$ref"}
            return reduce(definitions[reference] | beside, (*open_references, reference))
        reduced = {key: value for key, value in schema.items() if key in _GEMINI_KEYWORDS}
        if isinstance(types := reduced.get("type"), list):
            reduced["type"] = next((kind for kind in types if kind != "null"), "null")
            reduced["nullable"] = "null" in types
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(choices, list) and all(isinstance(choice, str) for choice in choices):
            reduced["enum"] = choices
        if isinstance(properties := schema.get("properties"), dict):
            reduced["properties"] = {
                name: reduce(inner, open_references) for name, inner in properties.items()
            }
        if "items" in schema:
            reduced["items"] = reduce(schema["items"], open_references)
        if isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
            reduced["anyOf"] = [reduce(option, open_references) for option in options]
        return reduced

    return _declaration(tool, "parameters", reduce(root, ()))


FORMATS: dict[str, Callable[[Tool], Tool]] = {
    "mcp": lambda tool: tool,
    "openai": lambda tool: {
        "type": "function",
        "function": _declaration(tool, "parameters", tool["inputSchema"]),
    },
    "anthropic": lambda tool: _declaration(tool, "input_schema", tool["inputSchema"]),
    "gemini": _gemini,
}
