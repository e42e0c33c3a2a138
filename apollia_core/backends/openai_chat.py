"""The Chat Completions format, which vLLM, llama-server and most other servers speak."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from apollia_core.backends.decoder import Decoder, known_reason
from apollia_core.backends.failures import from_event
from apollia_core.backends.images import with_images_after_results
from apollia_core.backends.pricing import Tokens
from apollia_core.backends.wire import (
    Json,
    chosen_tool,
    function,
    image_url,
    present,
    result_text,
    sampling_fields,
    token_logprobs,
    wire_name,
)
from apollia_core.types import Message, Request, StopReason, TokenLogprob

_STOP_REASONS: dict[str, StopReason] = {
    **dict.fromkeys(
        ["stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence"], "end_turn"
    ),
    "length": "max_tokens",
    "model_length": "max_tokens",
    "content_filter": "refusal",
}
_MAX_ID_LENGTH = 40
_SAMPLING = {name: name for name in ("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty")}
_EXTENDED = {name: name for name in ("top_k", "min_p", "repeat_penalty")}


def body(request: Request, own_state: Callable[[Message], Json], *, reasons: bool, extended: bool) -> Json:
    """`extended` is for a server other than OpenAI's, which may have the settings that OpenAI lacks."""
    result: Json = {"stream_options": {"include_usage": True}}
    if request.raw_prompt is not None:
        result |= present(prompt=request.raw_prompt, logprobs=request.logprobs)
    else:
        messages = with_images_after_results(request.messages)
        result["messages"] = [_message(message, own_state(message)) for message in messages]
        if request.logprobs is not None:
            result |= present(logprobs=True, top_logprobs=request.logprobs or None)
    result |= sampling_fields(request.sampling, _SAMPLING | _EXTENDED if extended else _SAMPLING, "OpenAI")
    result |= present(
        reasoning_effort="none" if reasons and request.thinking is False else request.reasoning_effort,
        logit_bias={str(token): bias for token, bias in (request.logit_bias or {}).items()},
    )
    if reasons:
        result |= present(max_completion_tokens=request.max_tokens)
    else:
        result |= present(max_tokens=request.max_tokens, stop=list(request.stop))
    if extended:
        result |= _extensions(request)
    if request.tools:
        name = chosen_tool(request)
        tools = [function(tool) for tool in request.tools]
        # Said as "required" of one tool, which more servers understand than a choice by name.
        result["tools"] = [{"type": "function", "function": t} for t in tools if name in (None, t["name"])]
        result["tool_choice"] = "required" if name else request.tool_choice
        result["parallel_tool_calls"] = request.parallel_tool_calls
    return result


def _extensions(request: Request) -> Json:
    """Under llama-server's names and vLLM's. Each is sent only when the caller set it."""
    pattern = request.pattern
    return present(
        repetition_penalty=request.sampling.repeat_penalty,
        thinking_budget_tokens=request.thinking_budget,
        thinking_token_budget=request.thinking_budget,
        chat_template_kwargs=present(enable_thinking=None if request.reasoning_effort else request.thinking),
        structured_outputs=pattern
        and ({"choice": pattern.choices} if pattern.choices else {pattern.kind: pattern.source}),
    )


def _message(message: Message, state: Json) -> Json:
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
        | present(extra_content=state.get("extra_content", {}).get(call["id"]))
        for call in message.get("tool_calls", ())
    ]
    return {"role": role, "content": content} | present(tool_calls=calls, **state.get("reasoning", {}))


@dataclass(slots=True)
class _Call:
    id: str | None = None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra_content: object = None  # Gemini's signature, which it needs back


class ChatDecoder(Decoder):
    def __init__(self, request: Request, *, cuts_at_stop: bool) -> None:
        super().__init__(request, cuts_at_stop=cuts_at_stop)
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}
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
            if logprobs := choice.get("logprobs"):
                self.add_logprobs(token_logprobs(logprobs.get("content")) or _in_columns(logprobs))
            self._delta(choice.get("delta") or {"content": choice.get("text")})
            if reason := choice.get("finish_reason"):
                self.stop_reason = "refusal" if self._refused else known_reason(reason.lower(), _STOP_REASONS)

    def _delta(self, delta: Json) -> None:
        name = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if reasoning := delta.get(name):
            self._reasoning.setdefault(name, []).append(reasoning)
            self.add_reasoning(reasoning)
        self._content(delta.get("content"), self.add_text)
        if refusal := delta.get("refusal"):
            self._refused = True
            self.add_text(refusal)
        for piece in delta.get("tool_calls") or ():
            written = piece.get("function") or {}
            call = self._call_of(piece.get("index"), piece.get("id"), written.get("name"))
            call.id = call.id or piece.get("id")
            call.name = call.name or written.get("name") or ""
            call.extra_content = call.extra_content or piece.get("extra_content")
            arguments = written.get("arguments") or ""
            call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))

    def _content(self, content: str | list[Json] | None, add: Callable[[str | None], None]) -> None:
        if isinstance(content, str | None):
            return add(content)
        for block in content:  # Mistral's shape
            if block["type"] == "thinking":
                self._content(block["thinking"], self.add_reasoning)
            else:
                add(block["text"])

    def _call_of(self, index: int | None, id: str | None, name: str | None) -> _Call:
        """Some servers give no index, and some give every call the index 0."""
        call = self._by_index.get(index)
        if index is None and id:
            call = next((other for other in self._calls if other.id == id), None)
        starts_another = call and name and call.name and (id != call.id if id else index is None)
        if call is None or starts_another:
            self._calls.append(call := _Call())
        self._by_index[index] = self._by_index[None] = call
        return call

    def finish(self) -> None:
        super().finish()
        extras: Json = {}
        for number, call in enumerate(self._calls, 1):  # Not before: their pieces may interleave.
            cut, before = self.stop_reason == "max_tokens" and number == len(self._calls), len(self.calls)
            self.add_call(call.id, call.name, "".join(call.arguments), cut=cut)
            extras |= {added.id: call.extra_content for added in self.calls[before:] if call.extra_content}
        reasoning = {name: "".join(text) for name, text in self._reasoning.items()}
        self.state = present(reasoning=reasoning, extra_content=extras)


def _in_columns(logprobs: Json) -> list[TokenLogprob]:
    """The shape of `/completions`."""
    tokens = logprobs.get("tokens") or []
    rows = zip(tokens, logprobs.get("token_logprobs") or [], strict=True)
    tops = logprobs.get("top_logprobs") or [{}] * len(tokens)
    return [
        TokenLogprob(token.encode(), logprob, top=tuple(TokenLogprob(t.encode(), p) for t, p in top.items()))
        for (token, logprob), top in zip(rows, tops, strict=True)
    ]
