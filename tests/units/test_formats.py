"""Gemini takes only a subset of JSON Schema."""

import json

import pytest

from hostler_node.tools.selection.formats import FORMATS

TEXT = {"type": "string"}


def reduced(schema, **root):
    tool = {"name": "t", "inputSchema": {"type": "object", "properties": {"p": schema}, **root}}
    parameters = FORMATS["gemini"](tool)["parameters"]
    assert parameters.keys() == {"type", "properties"}
    return parameters["properties"]["p"]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({**TEXT, "maxLength": 3, "additionalProperties": False, "x-odd": 1}, {**TEXT, "maxLength": 3}),
        ({"type": ["null", "integer"]}, {"type": "integer", "nullable": True}),
        ({**TEXT, "const": "only"}, {**TEXT, "enum": ["only"]}),
        ({**TEXT, "enum": ["a", "b"]}, {**TEXT, "enum": ["a", "b"]}),
        ({"type": "integer", "enum": [1, 2]}, {"type": "integer"}),
        ({"type": "array", "items": {**TEXT, "examples": ["x"]}}, {"type": "array", "items": TEXT}),
        ({"oneOf": [{**TEXT, "$comment": "x"}, True]}, {"anyOf": [TEXT, {}]}),
        ({"$ref": "https://elsewhere.invalid/schema"}, {"type": "object"}),
    ],
)
def test_a_schema_keeps_what_gemini_knows(schema, expected):
    assert reduced(schema) == expected


@pytest.mark.parametrize("place", ["$defs", "definitions"])
def test_a_reference_is_written_out_and_a_cycle_ends(place):
    link = {"$ref": f"#/{place}/link"}
    definitions = {"link": {"type": "object", "description": "general", "properties": {"next": link}}}
    assert reduced({**link, "description": "particular"}, **{place: definitions}) == {
        "type": "object",
        "description": "particular",
        "properties": {"next": {"type": "object"}},
    }


def test_references_that_double_at_each_level_stay_small():
    definitions = {
        str(level): {"properties": {name: {"$ref": f"#/$defs/{level + 1}"} for name in "ab"}}
        for level in range(14)
    }
    assert len(json.dumps(reduced({"$ref": "#/$defs/0"}, **{"$defs": definitions}))) < 10_000
