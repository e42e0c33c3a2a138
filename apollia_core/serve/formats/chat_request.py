"""A Chat Completions request."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import Field

from apollia_core.llm.batches import with_own_seeds
from apollia_core.llm.messages import normalise
from apollia_core.llm.proxy import LlmProxy
from apollia_core.llm.request import Options
from apollia_core.llm.stream import LlmStream
from apollia_core.serve.bodies import Json, Objects, without_nulls
from apollia_core.serve.formats import codec
from apollia_core.serve.formats.chat import ChatWriter, WithChoices
from apollia_core.serve.parts import unsupported


class ChatRequest(WithChoices):
    # Only models that were trained on a verbosity heed it.
    ignored: ClassVar[frozenset[str]] = frozenset({"verbosity"})
    neutral: ClassVar[Json] = WithChoices.neutral | {
        "audio": None,
        "function_call": "none",
        "functions": [],
        "modalities": ["text"],
        "moderation": None,
        "web_search_options": None,
    }

    messages: Objects
    tools: Objects = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: codec.TokenLimit | None = None
    reasoning_effort: codec.AnyEffort | None = None
    logprobs: bool = False
    top_logprobs: int | None = None

    def conversation(self) -> list[Json]:
        return [_message(message, f"messages[{index}]") for index, message in enumerate(self.messages)]

    def writer(self, model: str) -> ChatWriter:
        return ChatWriter(model, self)

    def streams(self, llm: LlmProxy) -> list[LlmStream]:
        messages = normalise(self.conversation())
        return [llm.stream(messages, **options) for options in with_own_seeds(self.options(), self.n)]

    def options(self) -> Options:
        own = Options(logprobs=self.logprobs, top_logprobs=self.top_logprobs)
        if self.max_completion_tokens == 0:
            raise unsupported("max_completion_tokens", "a reply needs at least 1")
        own["max_tokens"] = codec.least_limit(self.max_tokens, self.n_predict, self.max_completion_tokens)
        return super().options() | own | self._tool_options() | codec.effort_options(self.reasoning_effort)

    def _tool_options(self) -> Options:
        tools = [_function(tool, "tools") for tool in self.tools]
        match self.tool_choice:
            case str(choice) if choice in codec.TOOL_MODES:
                pass
            case {"type": "function", "function": {"name": str(name)}}:
                return codec.calling(tools, name)
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as choice, "tools": list(allowed)},
            }:
                tools = codec.only(tools, {_function(tool, "tool_choice")["name"] for tool in allowed})
            case _:
                raise unsupported("tool_choice", "give auto, none, required, a function or allowed_tools")
        return Options(tools=tools, tool_choice=choice, parallel_tool_calls=self.parallel_tool_calls)


def _function(tool: object, param: str) -> Json:
    match tool:
        case {"type": "function", "function": {"name": str()} as function}:
            return codec.descriptor(dict(function))
    raise unsupported(param, 'a tool must be {"type": "function", "function": {"name": ...}}')


def _message(given: Json, param: str) -> Json:
    message = without_nulls(given)
    for name in ("audio", "function_call"):
        if name in message:
            raise unsupported(f"{param}.{name}", "this server does not support it")
    message.pop("provider_state", None)
    if message.get("role") in ("assistant", "tool"):
        message.setdefault("content", message.get("refusal", ""))
    if isinstance(calls := message.get("tool_calls"), list):
        message["tool_calls"] = list(map(_earlier_call, calls))
    if isinstance(content := message.get("content"), list):
        content = message["content"] = [_part(part, f"{param}.content") for part in content] or ""
    # Chat templates have no place for a speaker's name, and of all roles only users can be several.
    if message.get("role") == "user" and message.get("name") and content:
        first, *rest = content if isinstance(content, list) else [{"type": "text", "text": content}]
        named = {"type": "text", "text": f"{message['name']}: {first.get('text', '')}"}
        message["content"] = [named, *([] if "text" in first else [first]), *rest]
    return message


def _earlier_call(call: Any) -> Any:
    match call:
        case {"function": dict(function)}:
            return call | {
                "function": function | {"arguments": codec.earlier_arguments(function.get("arguments"))}
            }
    return call


def _part(part: object, param: str) -> Json:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": url} | url}:
            return codec.inline_image(url, param)
    raise unsupported(param, "this server reads only text and images")
