"""The Chat Completions format, which vLLM, llama-server and most other servers speak."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from apollia_core.backends.decoder import Decoder, known_reason
from apollia_core.backends.failures import from_event
from apollia_core.backends.pricing import Tokens
from apollia_core.backends.wire import Json, chosen_tool, function, image_url, present, result_text, wire_name
from apollia_core.types import Message, Request, StopReason

_STOP_REASONS: dict[str, StopReason] = {
    **dict.fromkeys(
        ["stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence"], "end_turn"
    ),
    "length": "max_tokens",
    "model_length": "max_tokens",
    "content_filter": "refusal",
}
_MAX_ID_LENGTH = 40


def body(request: Request, own_state: Callable[[Message], Json], *, reasons: bool) -> Json:
    sampling = request.sampling
    result: Json = {
        "messages": [_message(m) | own_state(m).get("reasoning", {}) for m in request.messages],
        "stream_options": {"include_usage": True},
    }
    result |= present(reasoning_effort=request.reasoning_effort)
    if reasons:
        result |= present(max_completion_tokens=request.max_tokens)
    else:
        result |= present(
            max_tokens=request.max_tokens,
            stop=list(request.stop),
            seed=sampling.seed,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
        )
    if request.tools:
        name = chosen_tool(request)
        tools = [function(tool) for tool in request.tools]
        # Said as "required" of one tool, which more servers understand than a choice by name.
        result["tools"] = [{"type": "function", "function": t} for t in tools if name in (None, t["name"])]
        result["tool_choice"] = "required" if name else request.tool_choice
        result["parallel_tool_calls"] = request.parallel_tool_calls
    return result


def extensions(request: Request) -> Json:
    """Settings that OpenAI lacks and other servers take. Each is sent only when the caller set it."""
    sampling = request.sampling
    return present(
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        repeat_penalty=sampling.repeat_penalty,  # llama-server's name
        repetition_penalty=sampling.repeat_penalty,  # vLLM's
        thinking_budget_tokens=request.thinking_budget,
        thinking_token_budget=request.thinking_budget,
        chat_template_kwargs=present(enable_thinking=request.thinking),
    )


def _message(message: Message) -> Json:
    role, content = message["role"], message["content"]
    if role == "tool":
        call_id = wire_name(message["tool_call_id"], _MAX_ID_LENGTH)
        return {"role": role, "tool_call_id": call_id, "content": result_text(message)}
    if not isinstance(content, str):
        content = [
            part if part["type"] == "text" else {"type": "image_url", "image_url": {"url": image_url(part)}}
            for part in content
        ]
    calls = [
        {
            "id": wire_name(call["id"], _MAX_ID_LENGTH),
            "type": "function",
            "function": {
                "name": wire_name(call["function"]["name"]),
                "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
            },
        }
        for call in message.get("tool_calls", ())
    ]
    return {"role": role, "content": content} | present(tool_calls=calls)


@dataclass(slots=True)
class _Call:
    id: str | None = None
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class ChatDecoder(Decoder):
    def __init__(self, request: Request, *, cuts_at_stop: bool) -> None:
        super().__init__(request, cuts_at_stop=cuts_at_stop)
        self._calls: dict[object, _Call] = {}
        self._reasoning: dict[str, list[str]] = {}  # by the name that this server has for it
        self._refused = False

    def feed(self, chunk: Json) -> None:
        if chunk.get("error"):
            raise from_event(chunk)
        if usage := chunk.get("usage"):
            details = usage.get("prompt_tokens_details") or {}
            read, written = details.get("cached_tokens") or 0, details.get("cache_write_tokens") or 0
            self.tokens = Tokens(usage["prompt_tokens"], usage["completion_tokens"], read, written)
        for choice in chunk.get("choices") or ():
            self._delta(choice.get("delta") or {})
            if reason := choice.get("finish_reason"):
                self.stop_reason = "refusal" if self._refused else known_reason(reason.lower(), _STOP_REASONS)

    def _delta(self, delta: Json) -> None:
        name = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if reasoning := delta.get(name):
            self._reasoning.setdefault(name, []).append(reasoning)
            self.add_reasoning(reasoning)
        self.add_text(delta.get("content"))
        if refusal := delta.get("refusal"):
            self._refused = True
            self.add_text(refusal)
        for piece in delta.get("tool_calls") or ():
            call = self._calls.setdefault(piece.get("index", piece.get("id")), _Call())
            written = piece.get("function") or {}
            call.id = call.id or piece.get("id")
            call.name = call.name or written.get("name") or ""
            call.arguments.append(written.get("arguments") or "")

    def finish(self) -> None:
        super().finish()
        for number, call in enumerate(self._calls.values(), 1):  # Not before: their pieces may interleave.
            cut = self.stop_reason == "max_tokens" and number == len(self._calls)
            self.add_call(call.id, call.name, "".join(call.arguments), cut=cut)
        if self._reasoning:
            self.state = {"reasoning": {name: "".join(text) for name, text in self._reasoning.items()}}
