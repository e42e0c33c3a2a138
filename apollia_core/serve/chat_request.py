"""A Chat Completions request, as the arguments of `LlmProxy`, which checks their values."""

from __future__ import annotations

import json
from typing import Any, Literal, Self, get_args

from pydantic import Field

from apollia_core.llm.request import Options
from apollia_core.serve.bodies import Fields, Json, Objects, parameters, without_nulls
from apollia_core.serve.parts import ApiError, unsupported
from apollia_core.types import Effort

# They concern billing, tracing or speed, and leave the reply as it is.
_WITHOUT_EFFECT = {
    "cache_prompt",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Taken only with the value that asks for nothing. None marks those that have no such value.
_NEUTRAL: Json = {
    "audio": None,
    "function_call": "none",
    "functions": [],
    "logit_bias": {},
    "logprobs": False,
    "modalities": ["text"],
    "moderation": None,
    "n": 1,
    "top_logprobs": 0,
    "verbosity": "medium",
    "web_search_options": None,
}
_ANY_OBJECT = {"type": "object", "additionalProperties": True}
_EFFORTS: dict[str | None, Effort] = {"minimal": "low", "xhigh": "high", **{e: e for e in get_args(Effort)}}
_MODES = ("auto", "none", "required")


class StreamOptions(Fields):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # Padding, which changes no reply.


class TemplateOptions(Fields):
    enable_thinking: bool | None = None


class ChatRequest(Fields):
    model: str | None = None
    messages: Objects
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    tools: Objects = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json | None = None
    max_completion_tokens: int | None = Field(default=None, ge=1)
    max_tokens: int | None = Field(default=None, ge=1)
    stop: Any = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    # llama-server's and vLLM's additions.
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    thinking_budget_tokens: int | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    @classmethod
    def read(cls, body: bytes) -> Self:
        given = parameters(body)
        for name in sorted(given.keys() & _NEUTRAL.keys()):
            if given.pop(name) != (neutral := _NEUTRAL[name]):
                only = "" if neutral is None else f", except as {json.dumps(neutral)}"
                raise unsupported(name, f"this server does not support it{only}")
        return cls.model_validate({name: given[name] for name in given if name not in _WITHOUT_EFFECT})

    def conversation(self) -> list[Json]:
        return [_message(message, f"messages[{index}]") for index, message in enumerate(self.messages)]

    def options(self) -> Options:
        limits = [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit]
        options = self._tool_options() | Options(
            schema=_schema(self.response_format),
            max_tokens=min(limits, default=None),
            stop=self.stop,
            thinking=False if self.reasoning_effort == "none" else self.chat_template_kwargs.enable_thinking,
            reasoning_effort=_EFFORTS.get(self.reasoning_effort),
            thinking_budget=self.thinking_budget_tokens,
            top_p=self.top_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=self.seed,
            top_k=self.top_k,
            min_p=self.min_p,
            repeat_penalty=self.repetition_penalty if self.repeat_penalty is None else self.repeat_penalty,
        )
        if self.temperature is not None:
            options["temperature"] = self.temperature
        return options

    def _tool_options(self) -> Options:
        tools = [_function(tool, "tools") for tool in self.tools]
        parallel = self.parallel_tool_calls
        match self.tool_choice:
            case str(choice) if choice in _MODES:
                pass
            case {"type": "function", "function": {"name": str(choice)}}:
                parallel = False
                if choice in _MODES:  # `LlmProxy` would not read it as a name.
                    tools, choice = _only(tools, {choice}), "required"
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as choice, "tools": list(allowed)},
            }:
                tools = _only(tools, {_function(tool, "tool_choice")["name"] for tool in allowed})
            case _:
                raise unsupported("tool_choice", "give auto, none, required, a function or allowed_tools")
        return Options(tools=tools, tool_choice=choice, parallel_tool_calls=parallel)


def _function(tool: object, param: str) -> Json:
    match tool:
        case {"type": "function", "function": {"name": str()} as function}:
            return {"description": "", **without_nulls(dict(function))}
    raise unsupported(param, 'a tool must be {"type": "function", "function": {"name": ...}}')


def _only(tools: list[Json], names: set[str]) -> list[Json]:
    if missing := names - {tool["name"] for tool in tools}:
        raise ApiError(400, f"tool_choice names {min(missing)!r}, which is not in tools", param="tool_choice")
    return [tool for tool in tools if tool["name"] in names]


def _schema(response_format: Json | None) -> Json | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:  # llama-server's clients add a schema.
            described = response_format
        case {"type": "json_schema", "json_schema": dict(described)}:
            pass
        case _:
            raise unsupported("response_format", "give the type text, json_object, or json_schema with one")
    schema = without_nulls(described).get("schema", _ANY_OBJECT)
    if not isinstance(schema, dict):
        raise ApiError(400, "the schema of response_format must be an object", param="response_format")
    return schema


def _message(given: Json, param: str) -> Json:
    message = without_nulls(given)
    for name in ("audio", "function_call"):
        if name in message:
            raise unsupported(f"{param}.{name}", "this server does not support it")
    message.pop("provider_state", None)
    if message.get("role") == "assistant":
        message.setdefault("content", message.get("refusal", ""))
    if isinstance(content := message.get("content"), list):
        content = message["content"] = "\n\n".join([_text(part, param) for part in content])
    # Chat templates have no place for a speaker's name, and of all roles only users can be several.
    if message.get("role") == "user" and message.get("name") and isinstance(content, str):
        message["content"] = f"{message['name']}: {content}"
    return message


def _text(part: object, param: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    # Whatever the backend could take, so that no client can have a URL fetched.
    raise unsupported(f"{param}.content", 'this server reads text only, as {"type": "text", "text": ...}')
