"""Rewrites a JSON Schema into what an LLM provider accepts. No I/O.

A provider refuses a whole request over one tool's schema. So where a rule cannot be kept, the rewritten
schema allows more than the first, and the tool's own server still checks each call.
"""

from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

MAX_REFERENCES = 64  # that are written out in one schema, which may refer to itself

_CHOICES = ("anyOf", "oneOf")
_REFUSED_AT_ROOT = ("$ref", "allOf", *_CHOICES, "enum", "const", "not")
_ONE_SCHEMA = ("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames")
_SCHEMA_LISTS = ("allOf", *_CHOICES, "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
KEYWORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("title", "description", "pattern", "format", "$ref"), str),
    **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength"), int),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), (int, float, Decimal)),
    **dict.fromkeys(("nullable", "uniqueItems", "deprecated", "readOnly"), bool),
    **dict.fromkeys(("enum", "examples"), list),
}
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_PYTHON_TYPES = {
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "str": "string",
    "float": "number",
    "int": "integer",
    "bool": "boolean",
}


class Inliner:
    """Writes out the references and `allOf`s of one schema, within a budget."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._budget = MAX_REFERENCES

    def inline(self, schema: Any, open_references: tuple[str, ...] = ()) -> tuple[Schema, tuple[str, ...]]:
        """Resolves one level of references, and returns those that are open below it.

        A dead reference allows any object.
        """
        if not isinstance(schema, dict):
            return {}, open_references
        if "$ref" not in schema and "allOf" not in schema:
            return schema, open_references
        parts = [{key: value for key, value in schema.items() if key not in ("$ref", "allOf")}]
        inner = _listed(schema.get("allOf"))
        if isinstance(reference := schema.get("$ref"), str):
            self._budget -= 1
            target = None if self._budget < 0 or reference in open_references else self._target(reference)
            inner = [{"type": "object"} if target is None else target, *inner]
            open_references = (*open_references, reference)
        below = open_references
        for part in inner:
            inlined, opened = self.inline(part, open_references)
            parts.append(inlined)
            below += opened[len(open_references) :]
        return all_of(parts), below

    def flat_root(self) -> Schema:
        """Returns the root as a plain object, with the arguments of every alternative."""
        return self._flat(self._root, ()) | {"type": "object"}

    def _flat(self, schema: Any, open_references: tuple[str, ...]) -> Schema:
        schema, open_references = self.inline(schema, open_references)
        flat = {key: value for key, value in schema.items() if key not in _REFUSED_AT_ROOT}
        for keyword in _CHOICES:
            if options := [self._flat(option, open_references) for option in _listed(schema.get(keyword))]:
                either, note = _any_of(options)
                flat = all_of([flat, either])
                if note:
                    flat["description"] = f"{flat.get('description') or ''} {note}".strip()
        return flat

    def _target(self, reference: str) -> Schema | None:
        target: Any = self._root if reference == "#" or reference.startswith("#/") else None
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = (
                    target[int(step)]
                    if step.isdecimal() and len(step) < 9 and int(step) < len(target)
                    else None
                )
            elif isinstance(target, dict):
                target = target.get(step.replace("~1", "/").replace("~0", "~"))
        return target if isinstance(target, dict) else None


def all_of(parts: Iterable[Schema]) -> Schema:
    """Properties and requirements add up. For any other keyword, the first part that has it wins."""
    merged: Schema = {}
    for part in parts:
        joined = {**part, **merged}
        if properties(part) and properties(merged):
            joined["properties"] = dict(properties(merged))
            for name, schema in properties(part).items():
                ours = joined["properties"].get(name)
                joined["properties"][name] = (
                    {**schema, **ours} if _are_schemas(schema, ours) else ours or schema
                )
        elif properties(part):
            joined["properties"] = properties(part)
        if required(part):
            joined["required"] = list(dict.fromkeys([*required(merged), *required(part)]))
        merged = joined
    return merged


def properties(schema: Schema) -> Schema:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def required(schema: Schema) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def types(schema: Schema) -> list[str]:
    """Returns a schema's types, without those that JSON Schema lacks, such as "any"."""
    given = [str(kind).lower() for kind in _listed(schema.get("type"))]
    return [kind for kind in _TYPES if kind in [_PYTHON_TYPES.get(name, name) for name in given]]


def argument_names(schema: Schema) -> Iterable[str]:
    return properties(Inliner(schema).flat_root())


def standard(root: Schema) -> Schema:
    """Returns a schema for OpenAI and Anthropic: valid under draft 2020-12, with a plain object as root."""
    if not root.keys().isdisjoint(_REFUSED_AT_ROOT):
        root = Inliner(root).flat_root()
    fixed: Schema = _fixed({**root, "properties": properties(root)})
    return fixed


def with_patterns_described(schema: Any, keeps: Callable[[str], object] = lambda pattern: False) -> Any:
    """Moves each `pattern` that `keeps` rejects into its description, where the model still reads it."""
    if isinstance(schema, list):
        return [with_patterns_described(part, keeps) for part in schema]
    if not isinstance(schema, dict):
        return schema
    moved = dict(schema)
    for key in moved.keys() & {*_ONE_SCHEMA, *_SCHEMA_LISTS}:
        moved[key] = with_patterns_described(moved[key], keeps)
    for key in moved.keys() & _SCHEMA_MAPS:
        if isinstance(inner := moved[key], dict):
            moved[key] = {name: with_patterns_described(part, keeps) for name, part in inner.items()}
    if isinstance(pattern := moved.get("pattern"), str) and not keeps(pattern):
        del moved["pattern"]
        moved["description"] = f"{moved.get('description') or ''} It must match /{pattern}/.".lstrip()
    return moved


def _fixed(schema: Any) -> Any:
    """Undoes what older drafts, OpenAPI and careless generators write."""
    if not isinstance(schema, dict):
        return schema if isinstance(schema, bool) else {}
    fixed = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
    fixed = {key: value for key, value in fixed.items() if isinstance(value, KEYWORD_TYPES.get(key, object))}
    if isinstance(fixed.get("items"), list):
        fixed["prefixItems"] = fixed.pop("items")
        fixed["items"] = fixed.pop("additionalItems", {})
    for key in fixed.keys() & _ONE_SCHEMA:
        fixed[key] = _fixed(fixed[key])
    for key in fixed.keys() & _SCHEMA_LISTS:
        fixed[key] = list(map(_fixed, _listed(fixed[key]))) or [{}]
    for key in fixed.keys() & _SCHEMA_MAPS:
        inner = fixed[key] if isinstance(fixed[key], dict) else {}
        fixed[key] = {name: _fixed(part) for name, part in inner.items()}
    for bound in ("Minimum", "Maximum"):
        exclusive, inclusive = f"exclusive{bound}", bound.lower()
        if isinstance(fixed.get(exclusive), bool) and fixed.pop(exclusive) and inclusive in fixed:
            fixed[exclusive] = fixed.pop(inclusive)
    kinds = types(fixed)
    if "type" in fixed and sorted(map(str, _listed(fixed["type"]))) != sorted(kinds):
        fixed["type"] = kinds[0] if len(kinds) == 1 else kinds
    if not kinds:
        fixed.pop("type", None)
    if "array" in kinds:
        fixed.setdefault("items", {})  # OpenAI insists on it
    flagged = [
        name
        for name, part in properties(schema).items()
        if _are_schemas(part) and part.get("required") is True
    ]
    if "required" in fixed or flagged:
        fixed["required"] = list(dict.fromkeys([*required(schema), *flagged]))
        if not fixed["required"] and schema.get("required") != []:
            del fixed["required"]
    return fixed


def _any_of(options: list[Schema]) -> tuple[Schema, str]:
    """Returns one object that allows each option, and a sentence for the rule that it cannot express."""
    variants: dict[str, list[Any]] = {}
    for option in options:
        for name, schema in properties(option).items():
            if schema not in variants.setdefault(name, []):
                variants[name].append(schema)
    always = [name for name in required(options[0]) if all(name in required(option) for option in options)]
    either = {
        "properties": {
            name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in variants.items()
        },
        "required": always,
    }
    extras = [" and ".join(name for name in required(option) if name not in always) for option in options]
    return either, f"Give {', or '.join(dict.fromkeys(extras))}." if all(extras) else ""


def _are_schemas(*values: Any) -> bool:
    return all(isinstance(value, dict) for value in values)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
