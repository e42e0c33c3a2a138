"""Tools, calls and results as plain chat, for templates that know none of them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from apollia_core.toolcalls.dialects import Syntax
from apollia_core.toolcalls.writing import write_calls, write_json
from apollia_core.types import JsonSchema, Message, ToolCall, ToolSpec

_INSTRUCTIONS = (
    "You are a specialist in function calling. You get a question and some functions. "
    "Decide whether any of the functions can do what is asked.\n"
    "If so, write one call for each thing that is asked, in this format and with no other text:\n{example}\n"
    "If not, or if the question lacks a required parameter, say so and refuse."
)
_EXAMPLES = [ToolCall("a1b2c3d4e", name, {"key": "value"}) for name in ("first_tool", "second_tool")]
_SHORT_EXAMPLE = ToolCall("a1b2c3d4e", "tool_name", {"key": "value"})
_PLAIN_KEYWORDS = {"type", "properties", "required", "additionalProperties", "title", "$schema"}
_PYTHON_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "array": "list",
    "object": "dict",
}
_AFTER_RESULTS = "Answer my question in plain text, using this result."
_AFTER_ERROR = "Correct the call, or tell me in plain text what went wrong."


def with_tool_prompt(
    messages: Sequence[Message], tools: Sequence[ToolSpec], syntax: Syntax, *, short: bool
) -> list[Message]:
    """Put the tools in the system message. What all requests share comes first, to be cached."""
    examples = [_SHORT_EXAMPLE] if short else _EXAMPLES[: 1 if syntax.separator is None else 2]
    parts = [_INSTRUCTIONS.format(example=write_calls(syntax, examples))]
    if messages and messages[0]["role"] == "system":
        parts.append(messages[0]["content"])
        messages = messages[1:]
    described = [_shortened(tool) if short else descriptor(tool)["function"] for tool in tools]
    parts.append(f"You have these tools:\n<tools>{write_json(described)}</tools>")
    return [{"role": "system", "content": "\n\n".join(parts)}, *messages]


def optional_parameters(tool: ToolSpec) -> set[str] | None:
    """None if the schema says more than a list of parameters can."""
    schema = tool.input_schema
    properties, required = schema.get("properties", {}), schema.get("required", [])
    is_plain = (
        schema.keys() <= _PLAIN_KEYWORDS
        and not schema.get("additionalProperties")
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(value, dict) for value in properties.values())
        and all(name in list(properties) for name in required)
    )
    return set(properties) - set(required) if is_plain else None


def _shortened(tool: ToolSpec) -> dict[str, Any]:
    """A plain list of parameters with Python's type names, where that says it all."""
    described: dict[str, Any] = descriptor(tool)["function"]
    if (optional := optional_parameters(tool)) is not None:
        properties = described["parameters"]["properties"]
        described["parameters"] = {
            name: _parameter(value, name not in optional) for name, value in properties.items()
        }
    return described


def _parameter(schema: JsonSchema, is_required: bool) -> JsonSchema:
    description = {"description": schema["description"]} if "description" in schema else {}
    if kind := _PYTHON_TYPES.get(str(schema.get("type"))):
        return description | {"type": kind} | schema | {"type": kind if is_required else f"{kind}, optional"}
    return description | schema | ({} if is_required else {"optional": True})


def descriptor(tool: ToolSpec) -> dict[str, Any]:
    """A tool in the shape that transformers hands to templates."""
    parameters = {"type": "object", "properties": {}} | tool.input_schema
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def calls_of(message: Message) -> list[ToolCall]:
    return [
        ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
        for call in message.get("tool_calls", ())
    ]


def calls_as_text(messages: Sequence[Message], syntax: Syntax) -> list[Message]:
    """Write calls exactly as the grammar had the model write them, so that their tokens stay cached."""
    return [
        {key: value for key, value in message.items() if key != "tool_calls"}
        | {"content": message["content"] + write_calls(syntax, calls)}
        if (calls := calls_of(message))
        else message
        for message in messages
    ]


def results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Turn each run of results into a user turn, joined to the next: roles may have to alternate."""
    plain: list[Message] = []
    for is_input, group in itertools.groupby(messages, lambda message: message["role"] in ("tool", "user")):
        turns = list(group)
        if not is_input or all(turn["role"] == "user" for turn in turns):
            plain += turns
            continue
        parts = [_result(turn) if turn["role"] == "tool" else turn["content"] for turn in turns]
        if turns[-1]["role"] == "tool":
            parts.append(_AFTER_ERROR if any(turn.get("is_error") for turn in turns) else _AFTER_RESULTS)
        plain.append({"role": "user", "content": "\n\n".join(parts)})
    return plain


def with_answer_leads(messages: Sequence[Message], answer_lead: str) -> tuple[list[Message], str]:
    """Start each reply to successful results with `answer_lead`, and return the next reply's lead."""
    led, lead = [], ""
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        turns = list(group)
        if lead and turns[0]["role"] == "assistant":
            turns[0] = turns[0] | {"content": lead + turns[0]["content"]}
        lead = answer_lead if is_result and not any(turn.get("is_error") for turn in turns) else ""
        led += turns
    return led, lead


def _result(message: Message) -> str:
    outcome = "failed" if message.get("is_error") else "returned"
    return f"{message.get('name') or 'The function'} {outcome}:\n{message['content']}"
