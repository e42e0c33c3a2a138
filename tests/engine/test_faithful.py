"""A tool-trained model's answers, as it writes them."""

import dataclasses
import datetime
import json
from typing import Literal

import pydantic
import pytest

from apollia_core import Optimisations, Runtime, react

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def runtime(tool_model):
    with Runtime(tool_model, cache_tokens=4096) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def free(tool_model):
    with Runtime(tool_model, cache_tokens=4096, optimisations=Optimisations(grammars=False)) as runtime:
        yield runtime


def user(text):
    return {"role": "user", "content": text}


async def calls(runtime, messages, *tools, **options):
    response = await runtime.llm.complete(messages, tools=tools, temperature=0, max_tokens=80, **options)
    return [call.arguments for call in response.tool_calls]


def get_weather(city: str):
    """Get the weather in a city."""


def get_customer():
    """Look the customer up."""


async def test_an_escaped_accent_in_a_result_reaches_the_next_call(runtime):
    call = {"id": "1", "function": {"name": "get_customer", "arguments": {}}}
    messages = [
        user("Look the customer up, then get the weather in their city."),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": json.dumps({"city": "Besançon"})},
    ]
    assert await calls(runtime, messages, get_weather, get_customer, tool_choice="get_weather") == [
        {"city": "Besançon"}
    ]


@pytest.mark.parametrize("city", ["Zürich", "São Paulo", "北京"])
async def test_the_grammar_leaves_a_name_as_the_free_model_spells_it(runtime, free, city):
    asked = [user(f"What is the weather in {city}?")]
    (arguments,) = await calls(runtime, asked, get_weather)
    assert arguments["city"].isprintable() and [arguments] == await calls(free, asked, get_weather)


async def test_arguments_survive_in_the_order_that_the_model_writes_them(runtime):
    def read_file(path: str, limit: int = 100, offset: int = 0):
        """Read lines of a file."""

    (arguments,) = await calls(runtime, [user("Read app.log from offset 300 with limit 20.")], read_file)
    assert arguments == {"path": "app.log", "offset": 300, "limit": 20}


async def test_a_time_and_a_datetime_gain_no_offset(runtime):
    def wake(at: datetime.time):
        """Set the alarm."""

    def book(start: datetime.datetime):
        """Book the room."""

    assert await calls(runtime, [user("Set the alarm for 7:30 am.")], wake) == [{"at": "07:30:00"}]
    asked = [user("Book the room, starting 2025-03-15T10:30:00")]
    assert await calls(runtime, asked, book) == [{"start": "2025-03-15T10:30:00"}]


class Invoice(pydantic.BaseModel):
    issued: datetime.date


@pytest.mark.parametrize("describe_schema", [True, False])
async def test_a_date_is_not_corrupted(runtime, describe_schema):
    stream = runtime.llm.stream(
        [user("Invoice issued 15/03/2025")], schema=Invoice, temperature=0, describe_schema=describe_schema
    )
    streamed = "".join([piece async for piece in stream])
    assert json.loads(streamed) == {"issued": "2025-03-15"}
    assert stream.response.parsed.issued == datetime.date(2025, 3, 15)


async def test_the_model_reads_the_descriptions_of_a_schema(runtime):
    class Answer(pydantic.BaseModel):
        b: str = pydantic.Field(description="The colour of the car.")

    response = await runtime.llm.complete(
        [user("Ada drove her green Fiat to Turin.")], schema=Answer, temperature=0
    )
    assert response.parsed.b.lower() == "green"


@dataclasses.dataclass
class Person:
    name: str
    age: int


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        (list[Person], "List them: Ada is 36 and Tom is 71.", [Person("Ada", 36), Person("Tom", 71)]),
        (Person, "Ada is 36.", Person("Ada", 36)),
        (Literal["Rome", "Paris"], "What is the capital of France?", "Paris"),
    ],
)
async def test_a_schema_can_be_any_type(runtime, schema, text, expected):
    assert (await runtime.llm.complete([user(text)], schema=schema, temperature=0)).parsed == expected


async def test_a_begun_reply_is_continued(runtime):
    messages = [
        user("Give the capital of France as JSON."),
        {"role": "assistant", "content": '{"capital": "'},
    ]
    schema = {"type": "object", "properties": {"capital": {"type": "string"}}}
    assert (await runtime.llm.complete(messages, temperature=0, max_tokens=9)).content.startswith('Paris"')
    assert (await runtime.llm.complete(messages, temperature=0, schema=schema)).parsed == {"capital": "Paris"}
    with pytest.raises(ValueError, match="does not begin a reply that fits"):
        await runtime.llm.complete(messages, schema=list[int])


async def test_a_stop_string_does_not_cut_a_call(runtime):
    asked = [user("What is the weather in New York?")]
    assert await calls(runtime, asked, get_weather, stop=["\n", "York"]) == [{"city": "New York"}]


async def test_the_readmes_example_takes_one_call(runtime):
    asked = []

    def get_delivery_status(order_id: str) -> str:
        """Say where an order is."""
        asked.append(order_id)
        return f"Order {order_id} is in Lyon and arrives on Friday."

    ctx = runtime.context(tools=[get_delivery_status])
    answer = await react(ctx, "You track parcels.", "Where is order A-17?", temperature=0)
    assert asked == ["A-17"] and "Lyon" in answer
