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
from apollia_core.schemas import limits
from apollia_core.types import Default, Effort, Pattern, Request, Sampling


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
    choices: Sequence[str] | None
    regex: str | None
    grammar: str | None  # in Lark
    logprobs: bool
    top_logprobs: int | None
    logit_bias: Mapping[int, float] | None
    stream_arguments: bool
    unchosen: frozenset[str]  # See `Request`.


_PATTERNS = frozenset({"choices", "regex", "grammar"})
_NUMBERS: dict[str, tuple[type, float, float]] = {
    "temperature": (float, 0, math.inf),
    "max_tokens": (int, 1, 2**31 - 1),
    "thinking_budget": (int, 0, 2**31 - 1),
    "top_logprobs": (int, 0, limits.MAX_TOP_LOGPROBS),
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
    return _call(checked, None, options)


def prepare_raw(prompt: str | Sequence[int], options: Options) -> Call:
    """A call that continues `prompt`, with no chat template."""
    for name in ("tools", "thinking", "reasoning_effort", "thinking_budget"):
        if options.get(name):
            raise ValueError(f"{name} needs messages: a raw prompt has no chat template")
    raw = prompt if isinstance(prompt, str) else tuple(token_ids(prompt))
    if not raw:
        raise ValueError("the prompt is empty")
    return _call(Normalised(), raw, options)


def token_ids(tokens: Iterable[int]) -> list[int]:
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
        raise ValueError(f"tokens must be a list of ids, not {type(tokens).__name__}")
    ids = list(tokens)
    for kind in set(map(type, ids)):
        if kind is bool or not issubclass(kind, Integral):
            raise ValueError(f"a token id is an integer, not {kind.__name__}")
    return list(map(int, ids))


def _call(checked: Normalised, raw_prompt: str | tuple[int, ...] | None, options: Options) -> Call:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    numbers = {name: _number(name, value) for name, value in options.items() if name in _NUMBERS}
    max_tokens, thinking_budget = numbers.pop("max_tokens", None), numbers.pop("thinking_budget", None)
    alternatives = numbers.pop("top_logprobs", None)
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
    if schema and checked and checked[-1]["role"] == "assistant":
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
        stream_arguments=bool(_flag("stream_arguments", options)),
        unchosen=options.get("unchosen", frozenset()),
        logprobs=alternatives or (0 if _flag("logprobs", options) else None),
        logit_bias=_logit_bias(options.get("logit_bias")),
        pattern=_pattern(options) if not _PATTERNS.isdisjoint(options) else None,
        raw_prompt=raw_prompt,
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
    if len(strings) > limits.MAX_STOP_STRINGS or max(map(len, strings), default=0) > limits.MAX_STOP_LENGTH:
        raise ValueError(
            f"stop takes at most {limits.MAX_STOP_STRINGS:,} strings of {limits.MAX_STOP_LENGTH:,} characters"
        )
    return tuple(strings)


def _logit_bias(given: object) -> dict[int, float] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping) or len(given) > limits.MAX_BIASED_TOKENS:
        raise ValueError(f"logit_bias must be a dict of at most {limits.MAX_BIASED_TOKENS:,} token ids")
    for token, bias in given.items():
        if not (str(token).isdecimal() and isinstance(bias, Real) and -100 <= float(bias) <= 100):
            raise ValueError(
                f"logit_bias maps token ids to numbers from -100 to 100, got {token!r}: {bias!r}"
            )
    return {int(token): float(bias) for token, bias in given.items()} or None


def _pattern(options: Mapping[str, Any]) -> Pattern | None:
    given = sorted(name for name in (*_PATTERNS, "schema") if options.get(name) is not None)
    if len(given) > 1:
        raise ValueError(f"{given[0]} and {given[1]} cannot be given together")
    if given in ([], ["schema"]):
        return None
    value = options[given[0]]
    if given == ["choices"]:
        is_list = isinstance(value, list | tuple) and 0 < len(value) <= limits.MAX_CHOICES
        if not is_list or not all(isinstance(choice, str) and choice for choice in value):
            raise ValueError(f"choices must be a list of 1 to {limits.MAX_CHOICES:,} non-empty strings")
        pattern = Pattern("choices", choices=tuple(dict.fromkeys(value)))
    elif isinstance(value, str) and value:
        pattern = Pattern("regex" if given == ["regex"] else "grammar", value)
    else:
        raise ValueError(f"{given[0]} must be a non-empty string, got {value!r}")
    if len(pattern.source) + sum(map(len, pattern.choices)) > limits.MAX_PATTERN_CHARACTERS:
        raise ValueError(f"{pattern.kind} takes at most {limits.MAX_PATTERN_CHARACTERS:,} characters")
    return pattern
