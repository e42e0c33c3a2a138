import json

import pytest

from apollia_core.llm.schema import output_schema
from apollia_core.llm.tools import tool_spec
from apollia_core.schemas.reading import normalised, with_plain_types
from apollia_core.schemas.validation import misfit


def test_references_are_inlined_with_their_own_notes():
    schema = {
        "properties": {
            "to": {"$ref": "#/$defs/Town", "description": "Where."},
            "via": {"allOf": [{"$ref": "#/$defs/Town"}]},
        },
        "$defs": {"Town": {"type": "string", "description": "A town."}},
    }
    towns = {"to": {"type": "string", "description": "Where."}, "via": schema["$defs"]["Town"]}
    assert normalised(schema) == {"properties": towns} == normalised(normalised(schema))


def test_a_reference_beside_other_rules_keeps_both():
    schema = normalised({"$ref": "#/$defs/n", "maximum": 5, "$defs": {"n": {"maximum": 9, "minimum": 2}}})
    assert [misfit(schema, value) is None for value in (1, 3, 7)] == [False, True, False]


def test_references_that_would_multiply_stay_references():
    levels = {f"d{n}": {"prefixItems": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(20)}
    schema = {"$ref": "#/$defs/d0", "$defs": levels | {"d20": {"type": "null"}}}
    assert normalised(schema) == schema


def test_a_chain_of_references_that_would_crash_the_validator_is_refused():
    chain = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}]} for n in range(40_000)}
    with pytest.raises(ValueError, match="1000 levels deep through"):
        output_schema({"$ref": "#/$defs/d0", "$defs": chain})


@pytest.mark.parametrize(
    "schema",
    [
        {"pattern": "a{0,99999999999}"},
        {"$ref": "https://example.org/a.json"},
        {"type": "thing"},
        {"items": 1},
    ],
)
def test_a_malformed_schema_is_a_value_error(schema):
    with pytest.raises(ValueError, match="invalid JSON Schema"):
        output_schema(schema)


def test_a_pattern_that_backtracks_does_not_hang():
    assert misfit(normalised({"pattern": r"^(?!\s)(\w+\s?)+$"}), "a" * 60 + "!")


def test_a_descriptor_in_an_older_draft_is_read_and_left_unchanged():
    size = {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "nullable": True}
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "properties": {"size": size}}
    before = json.dumps(schema)
    spec = tool_spec({"name": "cut", "description": "", "parameters": schema})
    assert spec.input_schema["properties"]["size"] == {"type": ["integer", "null"], "exclusiveMinimum": 0}
    assert json.dumps(schema) == before


def test_plain_types_lose_no_choice():
    choices = [{"type": "string", "enum": ["all"]}, {"type": "integer"}]
    properties = {
        "limit": {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "null"}]},
        "pages": {"anyOf": choices},
    }
    limit, pages = with_plain_types({"type": "object", "properties": properties})["properties"].values()
    assert limit == {"type": "integer", "minimum": 1, "nullable": True}
    assert pages["type"] == ["integer", "string"] and '"all"' in pages["description"]
