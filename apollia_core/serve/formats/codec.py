"""What a wire format provides, and the parameters that all of them share."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import Field

from apollia_core.llm.proxy import LlmProxy
from apollia_core.llm.request import Options
from apollia_core.llm.stream import LlmStream
from apollia_core.serve.bodies import Fields, Json, without_nulls
from apollia_core.serve.parts import ApiError, typed, unsupported
from apollia_core.types import (
    CallDelta,
    Effort,
    LlmResponse,
    LogprobsDelta,
    ReasoningDelta,
    TextDelta,
    TokenLogprob,
    ToolCall,
    Usage,
)

# The pieces of a call never hold its last brace. That comes with the `ToolCall`, once it is known to fit.
Piece: TypeAlias = TextDelta | ReasoningDelta | LogprobsDelta | CallDelta | ToolCall
AnyEffort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TokenLimit: TypeAlias = Annotated[int, Field(ge=-2)]  # To llama-server and Ollama, below 0 is no limit.

ANY_OBJECT = {"type": "object", "additionalProperties": True}
TOOL_MODES = ("auto", "none", "required")
_EFFORTS: dict[str, Effort] = {"minimal": "low", "low": "low", "medium": "medium"}
_PASSED_ON = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "min_p", "logit_bias")


class Writer(ABC):
    """Writes the replies to one request. `choice` counts them, in a format that can have several."""

    @abstractmethod
    def whole(self, responses: Sequence[LlmResponse]) -> Json: ...

    @abstractmethod
    def piece(self, choice: int, piece: Piece) -> bytes: ...

    @abstractmethod
    def cut_call(self, choice: int) -> bytes:
        """Tell a client that the call which it has begun to read is not to be run."""

    @abstractmethod
    def ending(self, responses: Sequence[LlmResponse]) -> bytes: ...

    def failure(self, details: Json) -> bytes:
        return typed("error", error=details)


class TemplateOptions(Fields):
    enable_thinking: bool | None = None


class StructuredOutputs(Fields):
    choice: list[str] | None = None
    regex: str | None = None
    grammar: str | None = None


class Generation(Fields):
    """A request for replies. `LlmProxy` checks the values. These include llama-server's and vLLM's."""

    neutral: ClassVar[Json] = {"ignore_eos": False, "min_tokens": 0, "mirostat": 0, "typical_p": 1}

    model: str | None = None
    stream: bool = False
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    logit_bias: Json | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    thinking_budget_tokens: int | None = None
    thinking_token_budget: int | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    structured_outputs: StructuredOutputs = StructuredOutputs()

    @abstractmethod
    def conversation(self) -> list[Json]: ...

    @abstractmethod
    def writer(self, model: str) -> Writer: ...

    @property
    def replies_per_prompt(self) -> int:
        return 1

    def streams(self, llm: LlmProxy) -> list[LlmStream]:
        return [llm.stream(self.conversation(), **self.options())]

    def options(self) -> Options:
        passed: Any = {name: value for name in _PASSED_ON if (value := getattr(self, name)) is not None}
        budget = (
            self.thinking_token_budget if self.thinking_budget_tokens is None else self.thinking_budget_tokens
        )
        held = self.structured_outputs
        options: Options = passed | Options(
            top_k=self.top_k and max(self.top_k, 0),
            repeat_penalty=self.repetition_penalty if self.repeat_penalty is None else self.repeat_penalty,
            thinking=self.chat_template_kwargs.enable_thinking,
            thinking_budget=None if budget == -1 else budget,
            choices=held.choice,
            regex=held.regex,
            grammar=held.grammar,
            stream_arguments=self.stream,
        )
        return options


def effort_options(effort: AnyEffort | None) -> Options:
    if effort is None:
        return Options()
    return (
        Options(thinking=False)
        if effort == "none"
        else Options(reasoning_effort=_EFFORTS.get(effort, "high"))
    )


def least_limit(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None and limit >= 0), default=None)


def stop_strings(stop: Any) -> Any:
    """An empty one, which some clients always send, stops nothing."""
    return [each for each in stop if each != ""] if isinstance(stop, list) else stop or None


def schema_of(kind: object, described: object, param: str) -> Json | None:
    """The schema of a format of this kind, from the object that holds it."""
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema") or not isinstance(described, dict):
        raise unsupported(param, "give the type text, json_object, or json_schema with one")
    schema = without_nulls(described).get("schema", ANY_OBJECT)
    if not isinstance(schema, dict):
        raise ApiError(400, f"the schema of {param} must be an object", param=param)
    return schema


def descriptor(fields: Json) -> Json:
    return {"description": "", **without_nulls(fields)}


def calling(tools: list[Json], name: str) -> Options:
    """Options for exactly one call of this tool."""
    if name in TOOL_MODES:  # `LlmProxy` would not read it as a name.
        tools, name = only(tools, {name}), "required"
    return Options(tools=tools, tool_choice=name, parallel_tool_calls=False)


def only(tools: list[Json], names: set[str]) -> list[Json]:
    if missing := names - {tool.get("name") for tool in tools}:
        raise ApiError(400, f"tool_choice names {min(missing)!r}, which is not in tools", param="tool_choice")
    return [tool for tool in tools if tool.get("name") in names]


def earlier_arguments(arguments: object) -> object:
    """A history may hold a call that was cut off. The model is shown what there is of it."""
    if not isinstance(arguments, str) or not arguments.strip():
        return arguments if isinstance(arguments, dict) else {}
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(arguments), dict):
            return value
    return {"unreadable_arguments": arguments}


def inline_image(url: object, param: str) -> Json:
    """Whatever the backend could take, so that no client can have a URL fetched."""
    if not (isinstance(url, str) and url[:5].lower() == "data:"):
        raise unsupported(param, "this server fetches no URL: send the image itself, in base64")
    return {"type": "image_url", "image_url": url}


def logprob_entry(token: TokenLogprob, *, with_top: bool = True) -> Json:
    entry = {"token": token.token, "logprob": max(token.logprob, -9999.0), "bytes": list(token.utf8)}
    if with_top:
        entry["top_logprobs"] = [logprob_entry(other, with_top=False) for other in token.top]
    return entry


def total_usage(responses: Sequence[LlmResponse], replies_per_prompt: int = 1) -> Usage:
    """A prompt counts once, however many replies it has."""
    firsts = [response.usage for response in responses[::replies_per_prompt]]
    written = sum(response.usage.completion_tokens for response in responses)
    return Usage(sum(u.prompt_tokens for u in firsts), written, sum(u.cached_tokens for u in firsts))
