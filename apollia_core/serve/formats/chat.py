"""The replies of Chat Completions, and what `/v1/completions` shares with them."""

from __future__ import annotations

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from apollia_core.llm.request import Options
from apollia_core.serve.bodies import Fields, Json
from apollia_core.serve.formats import codec
from apollia_core.serve.parts import data
from apollia_core.types import (
    CallDelta,
    LlmResponse,
    LogprobsDelta,
    ReasoningDelta,
    StopReason,
    TextDelta,
    TokenLogprob,
)

FINISH_REASONS: dict[StopReason, str] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "refusal": "content_filter",
}
# Some clients mend unfinished JSON and run it. In a string or out of one, this leaves brackets that clash.
_SPOILT = ' [}" [} (cut off)'


class StreamOptions(Fields):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # Padding, which changes no reply.
    continuous_usage_stats: bool | None = None


class WithChoices(codec.Generation):
    n: int = 1
    max_tokens: codec.TokenLimit | None = None
    n_predict: codec.TokenLimit | None = None
    stop: Any = None
    response_format: Json | None = None
    stream_options: StreamOptions = StreamOptions()

    @property
    def replies_per_prompt(self) -> int:
        return self.n

    def options(self) -> Options:
        form = self.response_format or {"type": "text"}
        # llama-server's clients put a schema beside the type json_object.
        described = form.get("json_schema") if form.get("type") == "json_schema" else form
        return super().options() | Options(
            schema=codec.schema_of(form.get("type"), described, "response_format"),
            max_tokens=codec.least_limit(self.max_tokens, self.n_predict),
            stop=codec.stop_strings(self.stop),
        )


class ChatWriter(codec.Writer):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, request: WithChoices) -> None:
        self._envelope: Json = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_kind if request.stream else self.whole_kind,
            "created": int(time.time()),
            "model": model,
        }
        self._replies_per_prompt = request.n
        self._sends_usage = request.stream_options.include_usage
        if self._sends_usage:
            self._envelope["usage"] = None
        self._begun: set[int] = set()
        self._open_calls: set[int] = set()
        self._calls = Counter[int]()

    def whole(self, responses: Sequence[LlmResponse]) -> Json:
        choices = [
            self._choice(index, self._message(response), response.logprobs, response.stop_reason)
            for index, response in enumerate(responses)
        ]
        return self._envelope | {"choices": choices, "usage": self._usage(responses)}

    def piece(self, choice: int, piece: codec.Piece) -> bytes:
        match piece:
            case TextDelta(text):
                return self._chunk(choice, {"content": text})
            case ReasoningDelta(text):
                return self._chunk(choice, {"reasoning_content": text})
            case LogprobsDelta(tokens):
                return self._chunk(choice, {}, tokens)
            case CallDelta(id, name, text):
                is_new = choice not in self._open_calls
                self._open_calls.add(choice)
                return self._call_chunk(
                    choice, _call(id, name, text) if is_new else {"function": {"arguments": text}}
                )
        self._open_calls.remove(choice)
        self._calls[choice] += 1
        return b""

    def cut_call(self, choice: int) -> bytes:
        return self._call_chunk(choice, {"function": {"arguments": _SPOILT}})

    def ending(self, responses: Sequence[LlmResponse]) -> bytes:
        chunks = [self._chunk(index, {}, None, each.stop_reason) for index, each in enumerate(responses)]
        if self._sends_usage:
            chunks.append(data(self._envelope | {"choices": [], "usage": self._usage(responses)}))
        return b"".join([*chunks, b"data: [DONE]\n\n"])

    def failure(self, details: Json) -> bytes:
        return b"".join(map(self.cut_call, self._open_calls)) + data({"error": details})

    def _message(self, response: LlmResponse) -> Json:
        message: Json = {"role": "assistant", "content": response.content, "refusal": None}
        if response.reasoning:
            message["reasoning_content"] = response.reasoning
        if response.tool_calls:
            message["content"] = response.content or None
            message["tool_calls"] = [
                _call(c.id, c.name, to_json(c.arguments).decode()) for c in response.tool_calls
            ]
        return {"message": message}

    def _delta(self, choice: int, delta: Json) -> Json:
        opening = {} if choice in self._begun else {"role": "assistant", "content": ""}
        self._begun.add(choice)
        return {"delta": opening | delta}

    def _logprobs(self, choice: int, tokens: Sequence[TokenLogprob]) -> Json:
        return {"content": [codec.logprob_entry(token) for token in tokens], "refusal": None}

    def _call_chunk(self, choice: int, call: Json) -> bytes:
        return self._chunk(choice, {"tool_calls": [{"index": self._calls[choice], **call}]})

    def _chunk(
        self,
        choice: int,
        delta: Json,
        tokens: Sequence[TokenLogprob] | None = None,
        reason: StopReason | None = None,
    ) -> bytes:
        return data(
            self._envelope | {"choices": [self._choice(choice, self._delta(choice, delta), tokens, reason)]}
        )

    def _choice(
        self, index: int, content: Json, tokens: Sequence[TokenLogprob] | None, reason: StopReason | None
    ) -> Json:
        logprobs = None if tokens is None else self._logprobs(index, tokens)
        return {
            "index": index,
            **content,
            "logprobs": logprobs,
            "finish_reason": reason and FINISH_REASONS[reason],
        }

    def _usage(self, responses: Sequence[LlmResponse]) -> Json:
        usage = codec.total_usage(responses, self._replies_per_prompt)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


def _call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
