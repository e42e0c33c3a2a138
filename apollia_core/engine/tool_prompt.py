"""Tools, calls and results as plain chat, for templates that know none of them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from apollia_core.toolcalls.dialects import Syntax
from apollia_core.toolcalls.writing import write_calls, write_json
from apollia_core.types import Message, ToolCall, ToolSpec

_EXAMPLE = ToolCall("a1b2c3d4e", "func_name", {"argument1": "value1", "argument2": "value2"})
_INSTRUCTIONS = """\
You are an expert in composing functions. You are given a question and a set of possible functions.
Make one function call for each thing that the question asks, in this format:
{example}
Leave out optional arguments that the question does not mention.
If none of the functions fits the question, call none and answer in plain text.

You have access to the following tools:
"""
_AFTER_RESULTS = "Answer my question in plain text, using this result."
_AFTER_ERROR = "Correct the call, or tell me in plain text what went wrong."


def with_tool_prompt(messages: Sequence[Message], tools: Sequence[ToolSpec], syntax: Syntax) -> list[Message]:
    """Put the tools in the system message. What all requests share comes first, to be cached."""
    described = [
        {"name": tool.name, "description": tool.description, "parameters": _compact(tool.input_schema)}
        for tool in tools
    ]
    prompt = _INSTRUCTIONS.format(example=write_calls(syntax, [_EXAMPLE]))
    prompt += f"<tools>{write_json(described)}</tools>"
    if messages and messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{prompt}\n\n{messages[0]['content']}"}, *messages[1:]]
    return [{"role": "system", "content": prompt}, *messages]


def _compact(schema: Any) -> Any:
    return schema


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
    """Turn each run of results into a user turn. It absorbs the user's next, as roles may have to alternate."""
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


def _result(message: Message) -> str:
    outcome = "failed" if message.get("is_error") else "returned"
    return f"{message.get('name') or 'The function'} {outcome}:\n{message['content']}"
