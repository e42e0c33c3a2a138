"""Checks the arguments of a call, once, for every backend."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, TypedDict, get_args

from apollia_core.llm.messages import Normalised, normalise
from apollia_core.llm.schema import OutputSchema, output_schema
from apollia_core.llm.tools import ToolLike, tool_specs
from apollia_core.schemas.limits import MAX_STOP_LENGTH, MAX_STOP_STRINGS
from apollia_core.types import Default, Effort, Request, Sampling


class Options(TypedDict, total=False):
    """The keywords of `complete`, `complete_many`, `chat` and `stream`."""

    backend: str | None
    temperature: float | None
    max_tokens: int | None
    tools: Iterable[ToolLike] | None
    tool_choice: str
    parallel_tool_calls: bool
    schema: object  # a JSON Schema, or a type that pydantic's `TypeAdapter` takes
    describe_schema: bool
    stop: str | Sequence[str] | None
    seed: int | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    thinking: bool | None
    reasoning_effort: Effort | None
    thinking_budget: int | None


_NUMBERS: dict[str, tuple[type, float, float]] = {
    "temperature": (float, 0, math.inf),
    "max_tokens": (int, 1, 2**31 - 1),
    "thinking_budget": (int, 0, 2**31 - 1),
    "seed": (int, -(2**63), 2**63 - 1),
    "top_k": (int, 0, 2**31 - 1),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repeat_penalty": (float, 0.01, math.inf),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
}


@dataclass(frozen=True, slots=True)
class Call:
    request: Request
    backend: str | None
    schema: OutputSchema | None


def prepare(messages: Iterable[Mapping[str, Any]], options: Options) -> Call:
    checked = messages if isinstance(messages, Normalised) else normalise(messages)
    if not checked:
        raise ValueError("messages is empty")
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    numbers = {name: _number(name, value) for name, value in options.items() if name in _NUMBERS}
    max_tokens, thinking_budget = numbers.pop("max_tokens", None), numbers.pop("thinking_budget", None)
    if numbers.get("seed") == -1:  # llama.cpp's and Ollama's word for a random one
        del numbers["seed"]
    effort, thinking = options.get("reasoning_effort"), _flag("thinking", options)
    if effort is not None and effort not in get_args(Effort):
        raise ValueError(f"reasoning_effort must be one of {get_args(Effort)}, got {effort!r}")
    if effort and thinking is False:
        raise ValueError("reasoning_effort cannot be given with thinking=False")

    tools = tool_specs(options.get("tools") or ())
    tool_choice = options.get("tool_choice", "auto")
    if tool_choice == "required" and not tools:
        raise ValueError("tool_choice='required' needs tools")
    if tool_choice not in ("auto", "none", "required") and all(t.name != tool_choice for t in tools):
        raise ValueError(
            f"tool_choice must be 'auto', 'required', 'none' or one of {[t.name for t in tools]}, "
            f"got {tool_choice!r}"
        )

    schema = None if options.get("schema") is None else output_schema(options["schema"])
    if schema and checked[-1]["role"] == "assistant":
        schema = replace(schema, begun=checked[-1]["content"])
    request = Request(
        messages=checked,
        tools=tools,
        tool_choice=tool_choice,
        parallel_tool_calls=_flag("parallel_tool_calls", options) is not False,
        schema=schema.json_schema if schema else None,
        sampling=Sampling(**numbers),
        max_tokens=max_tokens,
        stop=_stop_strings(options.get("stop")),
        thinking=True if effort else thinking,
        reasoning_effort=effort,
        thinking_budget=thinking_budget,
        describe_schema=_flag("describe_schema", options) is not False,
    )
    return Call(request, options.get("backend"), schema)


def _number(name: str, value: Any) -> Any:
    if value is None or isinstance(value, Default):
        return value
    kind, low, high = _NUMBERS[name]
    numeric = type(value) is kind or isinstance(value, Integral if kind is int else Real)
    if not numeric or isinstance(value, bool) or not low <= value <= high or value == math.inf:
        noun = "an integer" if kind is int else "a number"
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {noun} {span}, got {value!r}")
    return kind(value)


def _flag(name: str, options: Mapping[str, object]) -> bool | None:
    value = options.get(name)
    if not isinstance(value, bool | None):
        raise ValueError(f"{name} must be True, False or None, got {value!r}")
    return value


def _stop_strings(stop: object) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or not all(isinstance(s, str) and s for s in strings):
        raise ValueError(f"stop must be a non-empty string or a list of them, got {stop!r}")
    if len(strings) > MAX_STOP_STRINGS or max(map(len, strings), default=0) > MAX_STOP_LENGTH:
        raise ValueError(f"stop takes at most {MAX_STOP_STRINGS:,} strings of {MAX_STOP_LENGTH:,} characters")
    return tuple(strings)
