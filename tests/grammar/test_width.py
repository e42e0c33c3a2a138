"""The grammar takes every valid way to write a value, so that it never changes one."""

import itertools
import json
import random
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apollia_core.schemas.reading import normalised
from apollia_core.schemas.validation import misfit
from apollia_core.toolcalls import DIALECTS
from apollia_core.toolcalls.writing import write_calls
from apollia_core.types import ToolCall, ToolSpec
from tests.grammar.bench import HERMES, Bench, tool
from tests.toolcalls.replies import parse
from tests.toolcalls.strategies import SYNTAX_IDS, SYNTAXES

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
READ = ToolSpec(
    "read", "", {"properties": {"path": STRING, "limit": INTEGER, "offset": INTEGER}, "required": ["path"]}
)


@pytest.fixture(scope="module")
def bench(small_vocabulary):
    return Bench(small_vocabulary)


@pytest.mark.parametrize(
    "schema",
    [
        STRING,
        STRING | {"minLength": 11, "maxLength": 11},
        STRING | {"pattern": r"^\p{L}+[ /].*$"},
        STRING | {"pattern": "ç"},
        {"enum": ["Besançon/北😀", "Lyon"]},
    ],
)
def test_a_character_may_be_written_plainly_or_as_any_escape(bench, schema):
    value = "Besançon/北😀"
    escaped = json.dumps(value)
    for text in (
        json.dumps(value, ensure_ascii=False),
        escaped,
        escaped.replace("e7", "E7").replace("/", r"\/"),
    ):
        assert bench.fits(schema, text), text
    assert not bench.fits(schema, escaped.replace(r"\ude00", ""))  # half a character


def test_keys_and_tool_names_may_be_escaped_too(bench):
    call = json.dumps({"name": "météo", "arguments": {"città": "x"}})
    assert bench.accepts(f"<tool_call>{call}</tool_call>", HERMES, [tool("météo", città=STRING)])


@pytest.mark.parametrize(("dialect", "syntax"), SYNTAXES, ids=SYNTAX_IDS)
def test_keys_come_in_any_order_and_at_most_once(bench, dialect, syntax):
    def written(keys):
        values = {"path": "a", "limit": 20, "offset": 300, "other": 1}
        # Numbered, so that a key can repeat, and so that Gemma's writer keeps the order.
        call = ToolCall("a1b2c3d4e", "read", {f"k{at}_{key}": values[key] for at, key in enumerate(keys)})
        text = write_calls(syntax, [call])
        for at in range(len(keys)):
            text = text.replace(f"k{at}_", "")
        return text

    def accepts(keys):
        return bench.accepts(written(keys), dialect.preferring(syntax), [READ], tool_choice="required")

    for size in range(4):
        for keys in itertools.permutations(["path", "limit", "offset"], size):
            assert accepts(keys) == ("path" in keys), keys
    assert not accepts(["path", "limit", "limit"]) and not accepts(["path", "other"])


@pytest.mark.parametrize("count", [16, 64, 200])
def test_many_optional_keys_in_any_order(bench, count):
    keys = [f"key_{n}" for n in range(count)]
    schema = {"type": "object", "properties": dict.fromkeys(keys, INTEGER), "required": keys[-1:]}
    random.Random(count).shuffle(keys)
    assert bench.fits(schema, json.dumps(dict.fromkeys(keys, 1)))
    assert not bench.fits(schema, json.dumps({key: 1 for key in keys if key != schema["required"][0]}))


@pytest.mark.parametrize(
    "layout", [{"indent": 2}, {"indent": "\t"}, {"separators": (",", ":")}, {"separators": (" , ", " : ")}]
)
def test_the_model_keeps_its_own_layout(bench, layout):
    value = {"path": "a", "limit": 1}
    assert bench.fits(
        {"type": "array", "items": READ.input_schema}, "\n" + json.dumps([value, value], **layout)
    )
    for call in ({"name": "read", "arguments": value}, {"arguments": value, "name": "read"}):
        for choice in ("auto", "required"):
            text = f"<tool_call>{json.dumps(call, **layout)} </tool_call>"
            assert bench.accepts(text, HERMES, [READ], tool_choice=choice)
            assert parse(HERMES, text).calls == [("read", value)]


def test_whitespace_and_digits_cannot_run_away(bench):
    assert bench.fits({}, "[" + " " * 64 + "]") and not bench.fits({}, "[" + " " * 65 + "]")
    for schema in (INTEGER, {"type": "number"}, INTEGER | {"minimum": 0}):
        assert bench.fits(schema, "1" * 40) and not bench.fits(schema, "1" * 41)
    assert not bench.fits({"type": "number", "minimum": 0}, "0." + "1" * 41)


def test_prose_may_stand_before_between_and_after_calls(bench):
    call = write_calls(HERMES.syntaxes[0], [ToolCall("", "read", {"path": "a"})])
    assert bench.accepts(f"First.{call}\nThen.\n{call}\nDone.", HERMES, [READ])
    assert not bench.accepts(f"{call}\nThen.<tool_call>oops", HERMES, [READ])


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("pythonic", "[read(limit = 2,path='l\\'été')]"),
        ("llama3", '{"type": "function", "name": "read", "parameters": {"path": "a"}}'),
        ("mistral", '[TOOL_CALLS] [{"name": "read", "arguments": {"path": "a"}, "id": "a1b2c3d4e"}]'),
    ],
)
def test_habits_of_other_families(bench, dialect, text):
    dialect = DIALECTS[dialect]
    dialect = dialect.preferring(dialect.syntaxes[-1]) if dialect.name == "mistral" else dialect
    assert bench.accepts(text, dialect, [READ], tool_choice="required") and parse(dialect, text).calls


DECIMALS = st.builds(
    lambda digits, power: Decimal(digits).scaleb(power), st.integers(-1200, 1200), st.integers(-12, 4)
)


@settings(max_examples=60)
@given(
    st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]),
    DECIMALS,
    st.lists(DECIMALS, max_size=6),
)
def test_a_bound_lets_through_exactly_the_numbers_within_it(bench, keyword, bound, others):
    step = Decimal(1).scaleb(bound.as_tuple().exponent - 1)
    for kind in ("number", "integer"):
        schema = {"type": kind, keyword: float(bound)}
        for value in [bound, bound + step, bound - step, bound * 10, bound / 10, -bound, Decimal(0), *others]:
            texts = (
                [f"{value + 0:f}", f"{value:e}" if value else "0.0"]
                if kind == "number"
                else [str(int(value))]
            )
            for text in texts:
                assert bench.fits(schema, text) == (misfit(schema, json.loads(text)) is None), (schema, text)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (STRING | {"pattern": r"^(?<word>\p{Lu}\p{L}+)$"}, ["Été"], ["été", "A1"]),
        (STRING | {"pattern": r"^(?P<a>[\w-.]+)\_\d{,2}\Z"}, ["a-b.c_12"], ["é_1", "a_123"]),
        (STRING | {"pattern": r"(^a$)|(^b)"}, ["a", "bc"], ["ac", "cb"]),
        (STRING | {"pattern": r'^[^"\n]\\$'}, ["é\\"], ['"\\', "\n\\"]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, [1e-9, 2], [0, -1]),
        ({"type": "number", "maximum": 1, "exclusiveMaximum": False}, [1, 1e-300], [1.01, 1e20]),
        (
            {"type": "array", "items": [STRING, INTEGER], "additionalItems": False},
            [["a", 1], ["a"]],
            [[1], ["a", 1, 2]],
        ),
        (
            {"type": "array", "items": [STRING], "additionalItems": INTEGER, "minItems": 3},
            [["a", 1, 2]],
            [["a", 1]],
        ),
        (STRING | {"nullable": True}, [None, "a"], [1]),
        (STRING | {"enum": ["a"], "nullable": True}, [None, "a"], ["b"]),
        ({"$ref": "#/definitions/n", "nullable": True, "definitions": {"n": INTEGER}}, [None, 1], ["a"]),
        ({"type": "object", "properties": {"a": INTEGER | {"required": True}}}, [{"a": 1}], [{}]),
        (
            {
                "allOf": [{"properties": {"a": INTEGER}}, {"properties": {"a": {"minimum": 2}, "b": STRING}}],
                "type": "object",
            },
            [{"b": "", "a": 2}],
            [{"a": 1}, {"a": 2.5}],
        ),
        (
            {"type": "object", "properties": {"a": INTEGER}, "additionalProperties": STRING},
            [{"x": "", "a": 1, "y": ""}],
            [{"a": ""}, {"x": 1}],
        ),
        (
            {"type": "object", "patternProperties": {"^x": INTEGER}, "additionalProperties": False},
            [{"xa": 1}],
            [{"a": 1}],
        ),
        ({"enum": [{"a": [1, None]}, 2.0, True]}, [{"a": [1, None]}, 2, 2.0, True], [{"a": [1]}, False]),
        (INTEGER | {"multipleOf": 5}, [15], [16]),
        (
            STRING | {"format": "date"},
            ["2024-02-29", "1503-03-20"],
            ["2025-02-29", "15/03/2025", "0000-01-01"],
        ),
        (STRING | {"format": "time"}, ["10:30:00", "10:30:00+01:00"], ["25:00:00"]),
        (STRING | {"format": "date-time"}, ["2025-03-15T10:30:00", "2025-03-15T10:30:00.5Z"], ["2025-03-15"]),
        (STRING | {"format": "uri"}, ["https://example.org/Besançon"], ["no scheme"]),
        (STRING | {"format": "made-up"}, ["anything"], [1]),
    ],
)
def test_the_grammar_and_the_validator_read_a_schema_alike(bench, schema, valid, invalid):
    schema = normalised(schema)
    for value in [*valid, *invalid]:
        expected = any(value is other for other in valid)
        verdicts = [bench.fits(schema, json.dumps(value, ensure_ascii=ascii_)) for ascii_ in (True, False)]
        assert [*verdicts, misfit(schema, value) is None] == [expected] * 3, value


def test_only_what_has_no_other_spelling_is_forced(bench):
    constraint = bench.start(HERMES, [tool("weather_forecast", place=STRING)], tool_choice="required")
    assert constraint.forced() == [] and bench.text(constraint.likely([])).endswith('{"place":')
    for token in bench.tokens('<tool_call>{"name":"weather'):
        constraint.advance(token)
    assert bench.text(constraint.forced()) == "_forecast" and constraint.likely([]) == []
