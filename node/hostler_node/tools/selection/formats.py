"""An MCP tool as each provider's API accepts it. No I/O."""

import re
from collections.abc import Callable

from hostler_node.tools.aliases import PLAIN_NAME, alias, argument_alias
from hostler_node.tools.selection.gemini import for_gemini
from hostler_node.tools.selection.schemas import Schema, standard, with_patterns_described
from hostler_node.tools.tool_list import Tool

_GEMINI_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}")
# llama-server turns a pattern into a grammar, and older builds refuse a chat over any other.
_PORTABLE_PATTERN = re.compile(r"\^(?:[^\\]|\\[^pP])*\$")


def _portable(tool: Tool) -> Schema:
    schema: Schema = with_patterns_described(standard(tool["inputSchema"]), _PORTABLE_PATTERN.fullmatch)
    return schema


def _declaration(tool: Tool, names: re.Pattern[str], key: str, schema: Schema) -> Tool:
    name = tool["name"] if names.fullmatch(tool["name"]) else alias(tool["name"])
    return {"name": name, "description": tool.get("description", ""), key: schema}


def _openai(tool: Tool) -> Tool:
    function = _declaration(tool, PLAIN_NAME, "parameters", _portable(tool))
    return {"type": "function", "function": function}


def _anthropic(tool: Tool) -> Tool:
    schema = _portable(tool)
    schema["properties"] = {argument_alias(name): part for name, part in schema["properties"].items()}
    if "required" in schema:
        schema["required"] = list(map(argument_alias, schema["required"]))
    return _declaration(tool, PLAIN_NAME, "input_schema", schema)


FORMATS: dict[str, Callable[[Tool], Tool]] = {
    "mcp": lambda tool: tool,
    "openai": _openai,
    "anthropic": _anthropic,
    "gemini": lambda tool: _declaration(tool, _GEMINI_NAME, "parameters", for_gemini(tool["inputSchema"])),
}
