"""Tools, calls and results as plain chat, for templates that know none of them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from apollia_core.toolcalls.dialects import DIALECTS, Syntax
from apollia_core.toolcalls.writing import write_calls, write_json
from apollia_core.types import Message, ToolCall, ToolSpec

# The system prompt that SmolLM2 was trained on, from its model card (Hugging Face, Apache-2.0). Keep it to
# the letter, trailing spaces included: with a paraphrase the model calls tools that do not fit the question.
_INTRODUCTION = (
    "You are an expert in composing functions. You are given a question and a set of possible functions. \n"
    "Based on the question, you will need to make one or more function/tool calls to achieve the purpose. \n"
    "If none of the functions can be used, point it out and refuse to answer. \n"
    "If the given question lacks the parameters required by the function, also point it out.\n\n"
    "You have access to the following tools:\n"
)
_LIST_FORMAT = (
    "The output MUST strictly adhere to the following format, and NO other text MUST be included.\n"
    "The example format is as follows. Please make sure the parameter type is correct. "
    "If no function call is needed, please make the tool calls an empty list '[]'.\n"
    '<tool_call>[\n{"name": "func_name1", "arguments": {"argument1": "value1", "argument2": "value2"}},\n'
    "... (more tool calls as required)\n]</tool_call>"
)
_EXAMPLE = ToolCall("a1b2c3d4e", "func_name", {"argument1": "value1", "argument2": "value2"})
_AFTER_RESULTS = "Answer my question in plain text, using this result."
ANSWER_LEAD = "Here is the answer in plain words:\n\n"
_AFTER_ERROR = "Correct the call, or tell me in plain text what went wrong."


def with_tool_prompt(messages: Sequence[Message], tools: Sequence[ToolSpec], syntax: Syntax) -> list[Message]:
    """Put the tools in the system message. What all requests share comes first, to be cached."""
    prompt = f"{_INTRODUCTION}<tools>{write_json([descriptor(tool) for tool in tools])}</tools>\n\n"
    is_list = syntax in DIALECTS["smollm2"].syntaxes
    prompt += _LIST_FORMAT if is_list else f"Write a call in this format:\n{write_calls(syntax, [_EXAMPLE])}"
    if messages and messages[0]["role"] == "system":
        prompt, messages = f"{prompt}\n\n{messages[0]['content']}", messages[1:]
    return [{"role": "system", "content": prompt}, *messages]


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


def with_answer_leads(messages: Sequence[Message]) -> tuple[list[Message], str]:
    """Start each reply to successful results with a lead into prose, and return the next reply's lead."""
    led, lead = [], ""
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        turns = list(group)
        if lead and turns[0]["role"] == "assistant":
            turns[0] = turns[0] | {"content": lead + turns[0]["content"]}
        lead = ANSWER_LEAD if is_result and not any(turn.get("is_error") for turn in turns) else ""
        led += turns
    return led, lead


def _result(message: Message) -> str:
    outcome = "failed" if message.get("is_error") else "returned"
    return f"{message.get('name') or 'The function'} {outcome}:\n{message['content']}"
