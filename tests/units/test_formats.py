"""Names and schemas that each provider accepts."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from hostler_node.tools.selection.formats import FORMATS

TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def needs(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def declared(provider, schema, name="t"):
    """The name and the schema that this provider is given."""
    shaped = FORMATS[provider]({"name": name, "inputSchema": schema})
    shaped = shaped.get("function", shaped)
    return shaped["name"], shaped.get("parameters") or shaped["input_schema"]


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
        ({"type": "integer", "enum": [1, 2]}, {"type": "integer", "description": "One of: 1, 2."}),
        ({"type": "array", "items": {**TEXT, "examples": ["x"]}}, {"type": "array", "items": TEXT}),
        ({"oneOf": [{**TEXT, "$comment": "x"}, NUMBER]}, {"anyOf": [TEXT, NUMBER]}),
        ({"anyOf": [TEXT, {"type": "null"}], "title": "T"}, {**TEXT, "title": "T", "nullable": True}),
        ({"allOf": [TEXT, {"maxLength": 3}], "title": "T"}, {**TEXT, "maxLength": 3, "title": "T"}),
        (
            {"allOf": [needs(a=TEXT), needs(b=NUMBER), {"required": ["ghost"]}]},
            needs(a=TEXT, b=NUMBER),
        ),
        ({"type": "float"}, NUMBER),
        ({"type": "array"}, {"type": "array", "items": TEXT}),
        ({**TEXT, "format": "uri"}, TEXT),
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


every_provider = pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini"])


@every_provider
def test_alternatives_at_the_root_become_one_object_that_says_the_rule(provider):
    schema = {
        "type": "object",
        "$defs": {"byName": needs(name=TEXT, shop=TEXT)},
        "anyOf": [needs(id=NUMBER, shop=TEXT), {"$ref": "#/$defs/byName"}],
    }
    _, flat = declared(provider, schema)
    assert flat["properties"] == {"id": NUMBER, "shop": TEXT, "name": TEXT} and "anyOf" not in flat
    assert (flat["required"], flat["description"]) == (["shop"], "Give id, or name.")


def test_older_drafts_are_fixed_and_a_good_schema_is_left_alone():
    pair, bound = {"type": "array", "items": [TEXT, NUMBER]}, {"minimum": 0, "exclusiveMinimum": True}
    old = {
        "type": "object",
        "properties": {"a": {**TEXT, "required": True}, "b": pair, "c": bound},
        "required": None,
    }
    fixed = {
        "a": TEXT,
        "b": {"type": "array", "prefixItems": [TEXT, NUMBER], "items": {}},
        "c": {"exclusiveMinimum": 0},
    }
    good = {"type": "object", "properties": fixed, "required": ["a"]}
    assert declared("anthropic", old)[1] == declared("anthropic", good)[1] == good


@every_provider
@given(
    st.sets(st.sampled_from(["orders.list", "orders_list", "2fa", "x" * 70, "x" * 71]) | st.text(min_size=1))
)
def test_names_are_accepted_and_distinct_and_one_that_is_accepted_stays(provider, names):
    rule = r"[A-Za-z_][\w.-]{0,63}" if provider == "gemini" else r"[\w-]{1,64}"
    given_names = {name: declared(provider, needs(), name)[0] for name in names}
    assert len(set(given_names.values())) == len(names)
    for name, shown in given_names.items():
        assert re.fullmatch(rule, shown, re.ASCII) and (shown == name) == bool(
            re.fullmatch(rule, name, re.ASCII)
        )


def schemas_of(inner):
    several = st.lists(inner, max_size=3)
    keywords = {
        "type": st.sampled_from(["object", "array", "string", "any", "null", ["string", "array"], None]),
        "properties": st.dictionaries(st.sampled_from("ab"), inner, max_size=2) | st.none(),
        "required": st.sampled_from([["a"], ["a", "a", "z"], True, None]),
        "examples": st.sampled_from([["x"], "x"]),
        "items": inner | several,
        "$ref": st.sampled_from(["#", "#/properties/a", "#/anyOf/0", "#/nowhere"]),
        "enum": st.sampled_from([["x", None], [1], [""]]),
        **dict.fromkeys(("allOf", "anyOf", "oneOf"), several | inner),
    }
    return st.fixed_dictionaries({}, optional=keywords)


def parts_of(schema):
    yield schema
    for inner in (*schema.get("anyOf", []), *schema.get("properties", {}).values(), schema.get("items")):
        yield from parts_of(inner) if inner is not None else ()


@given(schemas_of(st.recursive(st.sampled_from([TEXT, True, "object"]), schemas_of, max_leaves=4)))
def test_any_schema_comes_out_within_each_providers_rules(schema):
    schema["type"] = "object"
    _, standard = declared("anthropic", schema)
    Draft202012Validator.check_schema(standard)
    assert not standard.keys() & {"anyOf", "oneOf", "allOf", "enum", "$ref"} and "properties" in standard
    for part in parts_of(declared("gemini", schema)[1]):
        assert part.keys() == {"anyOf"} or part["type"] in ("object", "array", "string", "integer")
        assert ("items" in part) == (part.get("type") == "array")
        assert set(part.get("required", [])) <= part.get("properties", {}).keys()
