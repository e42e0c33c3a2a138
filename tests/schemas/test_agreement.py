"""The prompt, the grammar, the validator and the binder read a Python type alike."""

import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import random
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field
from typing_extensions import TypedDict

from apollia_core.llm.parameters import parameters
from apollia_core.llm.schema import output_schema
from apollia_core.llm.tools import tool_spec
from apollia_core.prompting.tool_prompt import descriptor
from apollia_core.schemas.validation import check_call, misfit
from apollia_core.types import LlmResponse, ToolCall, Usage
from tests.grammar.bench import HERMES, Bench
from tests.toolcalls import upstream
from tests.toolcalls.replies import parse


class Unit(enum.Enum):
    METRE = "mètre"
    FOOT = "foot"


class Strict(pydantic.BaseModel, strict=True, extra="forbid"):
    unit: Unit
    on: datetime.date | None = None


class Tree(pydantic.BaseModel):
    label: str
    children: "list[Tree]" = []


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


@dataclasses.dataclass
class Point:
    x: float
    y: float = 0


class Row(TypedDict, total=False):
    name: str
    size: int


class Pair(NamedTuple):
    left: int
    right: str


INTEGERS, FLOATS = st.integers(-(2**127), 2**127), st.floats(allow_nan=False, allow_infinity=False)
TEXTS, LETTERS = (
    st.text(max_size=8),
    st.text(st.characters(categories=["L"], max_codepoint=0x9FFF), min_size=1, max_size=6),
)
ZONES = st.integers(-720, 720).map(lambda minutes: datetime.timezone(datetime.timedelta(minutes=minutes)))
JSON = st.recursive(
    st.none() | st.booleans() | INTEGERS | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=5,
)
TYPES = {
    "int": (int, INTEGERS),
    "float": (float, FLOATS),
    "str": (str, TEXTS),
    "bool": (bool, st.booleans()),
    "any": (Any, JSON),
    "optional": (int | None, st.none() | INTEGERS),
    "union": (int | str | list[bool], INTEGERS | TEXTS | st.lists(st.booleans(), max_size=2)),
    "literal": (Literal["é", 3, None], st.sampled_from(["é", 3, None])),
    "enum": (Unit, st.sampled_from(Unit)),
    "bounded int": (Annotated[int, Field(gt=-3, le=250)], st.integers(-2, 250)),
    "bounded float": (Annotated[float, Field(ge=0, le=1.5)], st.floats(0, 1.5)),
    "multiple": (Annotated[int, Field(multiple_of=5, ge=0, le=99)], st.integers(0, 19).map(lambda n: 5 * n)),
    "length": (Annotated[str, Field(min_length=2, max_length=4)], st.text(min_size=2, max_size=4)),
    "pattern": (Annotated[str, Field(pattern=r"^\w+$")], LETTERS),
    "date": (datetime.date, st.dates()),
    "time": (datetime.time, st.times(timezones=st.none() | ZONES)),
    "datetime": (datetime.datetime, st.datetimes(timezones=st.none() | ZONES)),
    "aware": (pydantic.AwareDatetime, st.datetimes(timezones=ZONES)),
    "naive": (pydantic.NaiveDatetime, st.datetimes()),
    "timedelta": (datetime.timedelta, st.timedeltas(datetime.timedelta(-9999), datetime.timedelta(9999))),
    "decimal": (decimal.Decimal, st.decimals(allow_nan=False, allow_infinity=False, places=3)),
    "fraction": (fractions.Fraction, st.fractions(max_denominator=999)),
    "complex": (complex, st.builds(complex, st.integers(-99, 99), st.integers(-99, 99))),
    "uuid": (uuid.UUID, st.uuids()),
    "uuid4": (pydantic.UUID4, st.uuids(version=4)),
    "ipv4": (ipaddress.IPv4Address, st.ip_addresses(v=4)),
    "ip": (pydantic.IPvAnyAddress, st.ip_addresses()),
    "path": (pathlib.Path, LETTERS.map(pathlib.Path)),
    "bytes": (bytes, TEXTS.map(str.encode)),
    "list": (
        Annotated[list[int], Field(min_length=1, max_length=3)],
        st.lists(INTEGERS, min_size=1, max_size=3),
    ),
    "set": (set[int], st.sets(INTEGERS, max_size=3)),
    "tuple": (tuple[int, str], st.tuples(INTEGERS, TEXTS)),
    "named tuple": (Pair, st.builds(Pair, INTEGERS, TEXTS)),
    "dict": (dict[str, float], st.dictionaries(TEXTS, FLOATS, max_size=3)),
    "int keys": (dict[int, bool], st.dictionaries(INTEGERS, st.booleans(), max_size=3)),
    "enum keys": (dict[Unit, bool], st.dictionaries(st.sampled_from(Unit), st.booleans())),
    "dataclass": (Point, st.builds(Point, FLOATS, FLOATS)),
    "typed dict": (Row, st.fixed_dictionaries({}, optional={"size": INTEGERS, "name": TEXTS})),
    "strict model": (Strict, st.builds(Strict, unit=st.sampled_from(Unit), on=st.none() | st.dates())),
    "recursive": (
        Tree,
        st.recursive(
            st.builds(Tree, label=TEXTS),
            lambda inner: st.builds(Tree, label=TEXTS, children=st.lists(inner, max_size=2)),
            max_leaves=4,
        ),
    ),
    "tagged": (
        Annotated[Cat | Dog, Field(discriminator="kind")],
        st.sampled_from([Cat(kind="cat"), Dog(kind="dog")]),
    ),
}


@pytest.fixture(scope="module")
def bench():
    return Bench(upstream.vocabulary("llama-bpe"))  # It has every byte.


def taking(kind):
    def function(value): ...

    function.__annotations__["value"] = kind
    return function


def parsed(kind, text):
    return output_schema(kind).parse(LlmResponse(text, 0, Usage(), "", "end_turn"))


@pytest.mark.parametrize("name", TYPES)
def test_any_valid_value_passes_all_four(bench, name):
    kind, values = TYPES[name]
    function, adapter = taking(kind), pydantic.TypeAdapter(kind)
    spec = tool_spec(function)
    shown = descriptor(spec)["function"]["parameters"]
    assert ("$ref" in json.dumps(shown)) == (name == "recursive")

    @settings(max_examples=20)
    @given(values, st.booleans(), st.sampled_from([None, 2]))
    def check(value, ensure_ascii, indent):
        arguments = {"value": json.loads(adapter.dump_json(value))}
        call = json.dumps(
            {"name": "function", "arguments": arguments}, ensure_ascii=ensure_ascii, indent=indent
        )
        text = f"<tool_call>{call}</tool_call>"
        assert misfit(shown, arguments) is None
        assert bench.accepts(text, HERMES, [spec], tool_choice="required"), text
        assert check_call(ToolCall("", *parse(HERMES, text).calls[0]), [spec]) is None
        assert parameters(function).bind(arguments) == {"value": value}
        reply = json.dumps(arguments["value"])
        assert bench.fits(output_schema(kind).json_schema, reply) and parsed(kind, reply) == value

    check()


@pytest.mark.parametrize("name", TYPES)
def test_whatever_the_grammar_can_finish_the_others_accept(bench, name):
    function = taking(TYPES[name][0])
    spec = tool_spec(function)
    for seed in range(8):
        constraint = bench.start(HERMES, [spec], tool_choice="function")
        text = bench.wander(random.Random(seed), constraint, ['"', "]", "}"])
        (call,) = parse(HERMES, text).calls
        assert check_call(ToolCall("", *call), [spec]) is None, text
        assert "value" in parameters(function).bind(call[1])
