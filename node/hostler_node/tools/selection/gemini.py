"""Reduces a JSON Schema to the subset of OpenAPI that Gemini accepts. No I/O."""

from decimal import Decimal
from typing import Any

from hostler_node.tools.selection.schemas import (
    KEYWORD_TYPES,
    Inliner,
    Schema,
    all_of,
    properties,
    required,
    types,
)

MAX_PARTS = 5000  # each alternative gets a copy of its siblings, so nested ones multiply

_KEYWORDS = {
    *("title", "description", "pattern", "nullable", "default"),
    *("minimum", "maximum", "minItems", "maxItems", "minLength", "maxLength"),
}
_FORMATS = {"string": ("enum", "date-time"), "integer": ("int32", "int64"), "number": ("float", "double")}
_VALUE_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    Decimal: "number",
    list: "array",
    dict: "object",
}


def for_gemini(root: Schema) -> Schema:
    inliner, budget = Inliner(root), MAX_PARTS

    def reduce(given: Any, open_references: tuple[str, ...]) -> Schema:
        nonlocal budget
        budget -= 1
        schema, open_references = inliner.inline(given, open_references)
        kinds = [kind for kind in types(schema) if kind != "null"]
        options = schema.get("anyOf") or schema.get("oneOf")
        if not isinstance(options, list):
            options = [{"type": kind} for kind in kinds] if len(kinds) > 1 else []
        if options and budget > 0:
            return either(schema, options, open_references)
        kind = kinds[0] if kinds else _implied_type(schema)
        reduced = {"type": kind, **_plain_keywords(schema, kind)}
        if kind == "array":
            items = schema.get("prefixItems") or schema.get("items")
            items = {"anyOf": items} if isinstance(items, list) else items
            reduced["items"] = reduce(items, open_references) if budget > 0 else {"type": "string"}
        if kind == "object" and "properties" in schema and budget > 0:
            inner = {name: reduce(part, open_references) for name, part in properties(schema).items()}
            reduced["properties"] = inner
            if isinstance(schema.get("required"), list):
                reduced["required"] = [name for name in required(schema) if name in inner]
        return reduced

    def either(schema: Schema, options: list[Any], open_references: tuple[str, ...]) -> Schema:
        """Returns one schema for several options. Nothing may stand beside `anyOf`, and null is no type."""
        shared = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf")}
        reduced, is_nullable = [], False
        for option in options:
            inlined, below = inliner.inline(option, open_references)
            if types(inlined) == ["null"]:
                is_nullable = True
                continue
            one = reduce(all_of([inlined, shared]), below)
            reduced += [part for part in one.get("anyOf", [one]) if part not in reduced]
        if is_nullable or "null" in types(schema):
            reduced = [{**part, "nullable": True} for part in reduced or [{"type": "string"}]]
        return reduced[0] if len(reduced) == 1 else {"anyOf": reduced}

    return reduce(Inliner(root).flat_root(), ("#",))


def _choices(schema: Schema) -> list[Any]:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return [choice for choice in choices if choice is not None] if isinstance(choices, list) else []


def _implied_type(schema: Schema) -> str:
    """Guesses a missing type. Gemini has no schema for "anything", and text comes nearest."""
    if "properties" in schema or "items" in schema:
        return "object" if "properties" in schema else "array"
    return next((_VALUE_TYPES.get(type(choice), "string") for choice in _choices(schema)), "string")


def _plain_keywords(schema: Schema, kind: str) -> Schema:
    kept = {
        key: value
        for key, value in schema.items()
        if key in _KEYWORDS and isinstance(value, KEYWORD_TYPES.get(key, object))
    }
    if "null" in types(schema):
        kept["nullable"] = True
    if schema.get("format") in _FORMATS.get(kind, ()):
        kept["format"] = schema["format"]
    choices = _choices(schema)
    if choices and kind == "string" and all(isinstance(choice, str) and choice for choice in choices):
        kept["enum"] = choices
    elif choices:  # only text that is not empty may be listed
        listed = ", ".join('""' if choice == "" else str(choice) for choice in choices[:50])
        kept["description"] = f"{kept.get('description', '')} One of: {listed}.".strip()
    return kept
