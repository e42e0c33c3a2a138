"""`/v1/chat/completions`: the events of a reply, in OpenAI's shape."""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic_core import to_json

from apollia_core.errors import IncompleteOutput
from apollia_core.lanes import Lane
from apollia_core.llm.proxy import LlmProxy
from apollia_core.llm.stream import LlmStream
from apollia_core.serve.bodies import Json
from apollia_core.serve.chat_request import ChatRequest
from apollia_core.serve.parts import ApiError, Part, document, events, unknown_model
from apollia_core.serve.settings import Settings
from apollia_core.types import LlmResponse, ReasoningDelta, StopReason, TextDelta, ToolCall, Usage

_FINISH_REASONS: dict[StopReason, str] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "refusal": "content_filter",
}
_LARGE_BODY = 64 * 1024  # Checking this much of new schemas would hold up every other stream.
_SLOW = re.compile(rb"pattern|\$ref")  # So can a few of these.
_READING = Lane(8)


async def answer(llm: LlmProxy, settings: Settings, body: bytes) -> AsyncGenerator[Part, None]:
    def prepare() -> tuple[ChatRequest, LlmStream]:
        request = ChatRequest.read(body)
        if not settings.names_chat_model(request.model):
            raise unknown_model(request.model, settings.chat_model)
        return request, llm.stream(request.conversation(), **request.options())

    request, stream = (
        await _READING.run(prepare) if len(body) > _LARGE_BODY or _SLOW.search(body) else prepare()
    )
    writer = _Writer(settings.chat_model, request)
    try:
        async with aclosing(stream.events()) as reply:
            async for event in reply:
                if request.stream and isinstance(event, TextDelta | ReasoningDelta | ToolCall):
                    yield writer.piece(event)
    except IncompleteOutput as error:
        if error.response.stop_reason == "end_turn":  # JSON that was cut off is told by its finish_reason.
            raise ApiError(500, str(error), code="invalid_output") from None
    response = stream.response
    assert response is not None
    if response.malformed_calls and response.stop_reason in ("end_turn", "tool_use"):
        message = f"the model wrote a tool call that cannot be used: {response.malformed_calls[0].reason}"
        raise ApiError(500, message, code="malformed_tool_call")
    yield writer.ending(response) if request.stream else writer.whole(response)


class _Writer:
    def __init__(self, model: str, request: ChatRequest) -> None:
        self._envelope: Json = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk" if request.stream else "chat.completion",
            "created": int(time.time()),
            "model": model,
        }
        self._sends_usage = request.stream_options.include_usage
        if self._sends_usage:
            self._envelope["usage"] = None
        self._opening: Json = {"role": "assistant", "content": ""}
        self._calls = 0

    def whole(self, response: LlmResponse) -> Part:
        message: Json = {"role": "assistant", "content": response.content, "refusal": None}
        if response.reasoning:
            message["reasoning_content"] = response.reasoning
        if response.tool_calls:
            message["content"] = response.content or None
            message["tool_calls"] = [_call(call) for call in response.tool_calls]
        choices = _choices("message", message, response.stop_reason)
        return document(self._envelope | {"choices": choices, "usage": _usage(response.usage)})

    def piece(self, event: TextDelta | ReasoningDelta | ToolCall) -> Part:
        if isinstance(event, ToolCall):
            self._calls += 1
            return events(self._chunk({"tool_calls": [{"index": self._calls - 1, **_call(event)}]}))
        field = "content" if isinstance(event, TextDelta) else "reasoning_content"
        return events(self._chunk({field: event.text}))

    def ending(self, response: LlmResponse) -> Part:
        chunks = [self._chunk({}, response.stop_reason)]
        if self._sends_usage:
            chunks.append(to_json(self._envelope | {"choices": [], "usage": _usage(response.usage)}))
        return events(*chunks, b"[DONE]")

    def _chunk(self, delta: Json, stop_reason: StopReason | None = None) -> bytes:
        delta, self._opening = self._opening | delta, {}
        return to_json(self._envelope | {"choices": _choices("delta", delta, stop_reason)})


def _choices(field: str, value: Json, stop_reason: StopReason | None) -> list[Json]:
    finish_reason = _FINISH_REASONS[stop_reason] if stop_reason else None
    return [{"index": 0, field: value, "logprobs": None, "finish_reason": finish_reason}]


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": to_json(call.arguments).decode()}
    return {"id": call.id, "type": "function", "function": function}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
