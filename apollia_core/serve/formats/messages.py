"""Anthropic's Messages API."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field

from apollia_core.llm.request import Options
from apollia_core.serve.bodies import Fields, Json, Objects, without_nulls
from apollia_core.serve.formats import codec
from apollia_core.serve.parts import ApiError, typed, unsupported
from apollia_core.types import CallDelta, LlmResponse, ReasoningDelta, TextDelta, ToolCall

_MODES = {"auto": "auto", "any": "required", "none": "none"}
_SIGNATURE = "unsigned"  # Clients drop reasoning that has none.


class OutputConfig(Fields):
    effort: codec.AnyEffort | None = None
    format: Json | None = None


class MessagesRequest(codec.Generation):
    # Editing the context only saves room: a prompt that is too long is still refused.
    ignored: ClassVar[frozenset[str]] = frozenset({"context_management"})
    neutral: ClassVar[Json] = codec.Generation.neutral | {"container": None, "mcp_servers": []}

    messages: Objects
    system: str | Objects = ""
    max_tokens: codec.TokenLimit | None = None
    stop_sequences: Any = None
    tools: Objects = Field(default_factory=list)
    tool_choice: Json = Field(default_factory=lambda: {"type": "auto"})
    thinking: Json | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None
    thread: Json | None = None

    def writer(self, model: str) -> MessagesWriter:
        return MessagesWriter(model)

    def conversation(self) -> list[Json]:
        if self.thread:  # On this code, Anthropic's SDKs send the whole conversation instead.
            message = "thread: this server stores nothing, so send all the messages"
            raise ApiError(400, message, param="thread", details={"error_code": "thread_unsupported_request"})
        messages = [
            {"role": message.get("role"), "content": _content(message.get("content"), f"messages[{index}]")}
            for index, message in enumerate(self.messages)
        ]
        return [{"role": "system", "content": self.system}, *messages] if self.system else messages

    def options(self) -> Options:
        form = self.output_config.format or self.output_format or {"type": "text"}
        own = Options(
            schema=codec.schema_of(form.get("type"), form, "output_config.format"),
            max_tokens=codec.least_limit(self.max_tokens),
            stop=codec.stop_strings(self.stop_sequences),
        )
        return super().options() | own | self._tool_options() | self._thinking_options()

    def _thinking_options(self) -> Options:
        effort = codec.effort_options(self.output_config.effort)
        match self.thinking:
            case None:
                return effort
            case {"type": "disabled"}:
                return Options(thinking=False)
            case {"type": "enabled" | "adaptive"}:
                return Options(thinking=True, thinking_budget=self.thinking.get("budget_tokens")) | effort
        raise unsupported("thinking", "give the type enabled, adaptive or disabled")

    def _tool_options(self) -> Options:
        tools = [codec.descriptor(tool) for tool in self.tools]
        for tool in tools:
            if tool.get("type", "custom") != "custom":
                why = f"this server knows no built-in tool, such as {tool['type']!r}: give an input_schema"
                raise unsupported("tools", why)
        parallel = Options(parallel_tool_calls=not self.tool_choice.get("disable_parallel_tool_use"))
        match self.tool_choice:
            case {"type": "tool", "name": str(name)}:
                return codec.calling(tools, name)
            case {"type": str(mode)} if mode in _MODES:
                return Options(tools=tools, tool_choice=_MODES[mode]) | parallel
        raise unsupported("tool_choice", "give the type auto, any, none or tool")


def _content(content: Any, param: str) -> Any:
    """`LlmProxy` reads these blocks itself, and would pass on an image's URL."""
    if not isinstance(content, list):
        return content
    blocks = [without_nulls(block) if isinstance(block, dict) else block for block in content]
    for block in blocks:
        match block:
            case {"type": "image", "source": {"type": "base64"}}:
                pass
            case {"type": "image" | "image_url"}:
                codec.inline_image(None, param)
            case {"type": "tool_result", "content": inner}:
                block["content"] = _content(inner, param)
    return blocks


class MessagesWriter(codec.Writer):
    def __init__(self, model: str) -> None:
        self._message = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._index = -1
        self._open_kind: str | None = None

    def whole(self, responses: Sequence[LlmResponse]) -> Json:
        (response,) = responses
        blocks: list[Json] = []
        if response.reasoning:
            blocks.append({"type": "thinking", "thinking": response.reasoning, "signature": _SIGNATURE})
        if response.content:
            blocks.append({"type": "text", "text": response.content})
        blocks += [
            {"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments}
            for c in response.tool_calls
        ]
        return self._message | {"content": blocks, **_stop(response), "usage": _usage(response)}

    def piece(self, choice: int, piece: codec.Piece) -> bytes:
        match piece:
            case TextDelta(text):
                return self._open("text", text="") + self._delta("text_delta", text=text)
            case ReasoningDelta(text):
                return self._open("thinking", thinking="", signature="") + self._delta(
                    "thinking_delta", thinking=text
                )
            case CallDelta(id, name, text):
                return self._open("tool_use", id=id, name=name, input={}) + self._delta(
                    "input_json_delta", partial_json=text
                )
        return self._close() if isinstance(piece, ToolCall) else b""

    def cut_call(self, choice: int) -> bytes:
        """Anthropic's SDKs read half a call's arguments as if they were all, so only an error is safe."""
        raise ApiError(500, "a tool call was cut off or broken: raise max_tokens", code="malformed_tool_call")

    def ending(self, responses: Sequence[LlmResponse]) -> bytes:
        (response,) = responses
        events = self._begin() + self._close()
        return (
            events
            + typed("message_delta", delta=_stop(response), usage=_usage(response))
            + typed("message_stop")
        )

    def _begin(self) -> bytes:
        if self._index >= 0:
            return b""
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": 0, "output_tokens": 0}  # The counts come at the end.
        return typed("message_start", message=self._message | empty | {"usage": usage})

    def _open(self, kind: str, **fields: object) -> bytes:
        if self._open_kind == kind:
            return b""
        events = self._begin() + self._close()
        self._open_kind, self._index = kind, self._index + 1
        return events + typed(
            "content_block_start", index=self._index, content_block={"type": kind, **fields}
        )

    def _delta(self, kind: str, **fields: object) -> bytes:
        return typed("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def _close(self) -> bytes:
        kind, self._open_kind = self._open_kind, None
        signed = self._delta("signature_delta", signature=_SIGNATURE) if kind == "thinking" else b""
        return signed + typed("content_block_stop", index=self._index) if kind else b""


def _stop(response: LlmResponse) -> Json:
    return {"stop_reason": response.stop_reason, "stop_sequence": response.stop_sequence}


def _usage(response: LlmResponse) -> Json:
    usage = response.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
