"""Tools as text in the system message, for templates that cannot list them."""

from __future__ import annotations

from collections.abc import Sequence
from string import Template
from typing import Any

from apollia_core.prompting.profiles import Profile
from apollia_core.prompting.turns import Turn
from apollia_core.schemas.reading import with_plain_types
from apollia_core.toolcalls.dialects import Syntax
from apollia_core.toolcalls.writing import write_calls, write_json
from apollia_core.types import JsonSchema, ToolCall, ToolSpec

_PLAIN_KEYWORDS = {"type", "properties", "required", "additionalProperties", "title", "$schema"}
_PYTHON_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "array": "list",
    "object": "dict",
}


def with_tool_prompt(
    turns: Sequence[Turn], tools: Sequence[ToolSpec], syntax: Syntax, profile: Profile
) -> list[Turn]:
    """What all requests share comes first, to be cached."""
    is_single = profile.example_calls == 1 or syntax.separator is None
    names = ["tool_name"] if is_single else ["first_tool", "second_tool"]
    example = write_calls(syntax, [ToolCall("a1b2c3d4e", name, {"key": "value"}) for name in names])
    parts = [Template(profile.tool_prompt).safe_substitute(example=example)]
    if turns and turns[0].role == "system":
        parts.append(turns[0].text)
        turns = turns[1:]
    described = [_shortened(t) if profile.short_parameters else descriptor(t)["function"] for t in tools]
    parts.append(f"You have these tools:\n<tools>{write_json(described)}</tools>")
    return [Turn("system", "\n\n".join(parts)), *turns]


def _shortened(tool: ToolSpec) -> dict[str, Any]:
    """A plain list of parameters with Python's type names, where that says it all."""
    described: dict[str, Any] = descriptor(tool)["function"]
    schema = described["parameters"]
    properties, required = schema["properties"], schema.get("required", [])
    if (
        schema.keys() <= _PLAIN_KEYWORDS
        and not schema.get("additionalProperties")
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(value, dict) for value in properties.values())
        and all(name in list(properties) for name in required)
    ):
        described["parameters"] = {name: _parameter(v, name in required) for name, v in properties.items()}
    return described


def _parameter(schema: JsonSchema, is_required: bool) -> JsonSchema:
    description = {"description": schema["description"]} if "description" in schema else {}
    if kind := _PYTHON_TYPES.get(str(schema.get("type"))):
        return description | {"type": kind} | schema | {"type": kind if is_required else f"{kind}, optional"}
    return description | schema | ({} if is_required else {"optional": True})


def descriptor(tool: ToolSpec, *, plain_types: bool = False) -> dict[str, Any]:
    """A tool in the shape that transformers hands to templates."""
    parameters = {"type": "object", "properties": {}} | tool.input_schema
    if plain_types:
        parameters = with_plain_types(parameters)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
