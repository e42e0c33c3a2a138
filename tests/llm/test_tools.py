from __future__ import annotations

import datetime
import functools
from typing import TYPE_CHECKING, Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from apollia_core.llm.parameters import parameters
from apollia_core.llm.tools import tool_spec, tool_specs
from apollia_core.types import ToolSpec

if TYPE_CHECKING:
    from apollia_core import Ctx


class Address(BaseModel):
    city: str


def get_delivery_status(order_id: str, ctx: Ctx, detailed: bool = False) -> Ctx:
    """Say where an order is.

    Args:
        order_id: Such as A-17.
    """


def test_a_function_is_described_by_its_signature_and_docstring():
    properties = {
        "order_id": {"type": "string", "description": "Such as A-17."},
        "detailed": {"type": "boolean", "default": False},
    }
    schema = {"type": "object", "properties": properties, "required": ["order_id"]}
    expected = ToolSpec(
        "get_delivery_status", "Say where an order is.", schema | {"additionalProperties": False}
    )
    assert tool_spec(get_delivery_status) == expected
    assert parameters(get_delivery_status).takes_ctx


def test_arguments_become_their_annotated_types():
    def ship(
        to: Address,
        on: datetime.date,
        json: Annotated[int, Field(gt=0, description="Boxes.")],
        _speed: Literal["slow", "fast"] = Field("slow", description="How fast."),
    ): ...

    described = parameters(ship)
    assert described.bind({"to": {"city": "Lyon"}, "on": "2027-01-02", "json": "2"}) == {
        "to": Address(city="Lyon"),
        "on": datetime.date(2027, 1, 2),
        "json": 2,
        "_speed": "slow",
    }
    assert [p.get("description") for p in described.schema["properties"].values()][2:] == [
        "Boxes.",
        "How fast.",
    ]
    with pytest.raises(ValueError, match=r"to\.city: Field required; on: .*; json: .*than 0; size: Extra"):
        described.bind({"to": {}, "on": "soon", "json": 0, "size": 1})


def test_methods_partials_and_callable_objects_are_tools():
    class Depot:
        def count(self, item: str, shelf: int):
            """Count an item.

            :param item: Its name.
            """

        def __call__(self, to: Address, **labels): ...

    method = tool_spec(Depot().count).input_schema["properties"]
    assert method == {"item": {"type": "string", "description": "Its name."}, "shelf": {"type": "integer"}}
    partial = tool_spec(functools.partial(Depot().count, shelf=3))
    assert (partial.name, list(partial.input_schema["properties"])) == ("count", ["item"])
    assert parameters(Depot()).bind({"to": {"city": "Lyon"}, "a": 1}) == {"to": Address(city="Lyon"), "a": 1}


def test_every_spelling_of_a_descriptor_is_the_same_tool():
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    named = {"name": "add", "description": "Add."}
    spellings = [
        named | {"input_schema": schema},
        named | {"parameters": schema},
        {"type": "function", "function": named | {"parameters": schema}},
    ]
    assert list(map(tool_spec, spellings)) == [ToolSpec("add", "Add.", schema)] * 3


def opaque(moment: datetime.tzinfo): ...


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        (get_delivery_status, "must be a list"),
        (["add"], "function or a descriptor"),
        ([lambda: 1], "<lambda>"),
        ([opaque], "'opaque' has a type with no JSON Schema"),
        ([{"description": "Add."}], "'name'"),
        ([{"name": "add"}], "'description'"),
        ([{"name": "add", "description": "", "parameters": {"type": "string"}}], "an object"),
        ([{"name": "add", "description": "", "parameters": {"required": 1}}], r"'add': .*\$\.required"),
        ([get_delivery_status] * 2, "two tools"),
    ],
)
def test_a_bad_tool_is_named_with_its_fault(tools, cause):
    with pytest.raises(ValueError, match=cause):
        tool_specs(tools)
