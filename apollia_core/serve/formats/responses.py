"""The replies of OpenAI's Responses API: a list of items, each of which is streamed in turn."""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import Mapping, Sequence

from pydantic_core import to_json

from apollia_core.serve.bodies import Json
from apollia_core.serve.formats import codec
from apollia_core.serve.parts import typed
from apollia_core.types import CallDelta, LlmResponse, LogprobsDelta, ReasoningDelta, TextDelta, ToolCall

_UNFINISHED = {"max_tokens": "max_output_tokens", "refusal": "content_filter"}
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}


class ResponsesWriter(codec.Writer):
    """`origins` has, for each tool, the fields by which the client knows a call of it."""

    def __init__(self, model: str, request: Json, origins: Mapping[str, Json]) -> None:
        self._response: Json = request | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }
        self._origins = origins
        self._numbers = itertools.count()
        self._has_begun = False
        self._output: list[Json] = []
        self._index = -1
        self._item: Json | None = None  # the one being written
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._sent_logprobs = 0

    def whole(self, responses: Sequence[LlmResponse]) -> Json:
        (response,) = responses
        pieces: list[codec.Piece] = [LogprobsDelta(response.logprobs or [])]
        pieces += [ReasoningDelta(response.reasoning)] if response.reasoning else []
        pieces += [TextDelta(response.content)] if response.content else []
        for call in response.tool_calls:
            pieces += [CallDelta(call.id, call.name, to_json(call.arguments).decode()), call]
        for piece in pieces:
            self.piece(0, piece)
        self._close()
        return self._final(response)

    def piece(self, choice: int, piece: codec.Piece) -> bytes:
        match piece:
            case LogprobsDelta(tokens):
                self._logprobs += map(codec.logprob_entry, tokens)
                return b""
            case TextDelta(text):
                events = self._open({"type": "message", "role": "assistant", "content": []})
                logprobs, self._sent_logprobs = self._logprobs[self._sent_logprobs :], len(self._logprobs)
                return events + self._add("output_text", text, content_index=0, logprobs=logprobs)
            case ReasoningDelta(text):
                events = self._open({"type": "reasoning", "summary": []})
                return events + self._add("reasoning_summary_text", text, summary_index=0)
            case CallDelta(id, name, text):
                origin = self._origins.get(name, {"type": "function_call", "name": name})
                if origin["type"] == "custom_tool_call":  # Its input is known once its JSON is whole.
                    return self._open(origin | {"call_id": id, "input": ""})
                events = self._open(origin | {"call_id": id, "arguments": ""})
                return events + self._add("function_call_arguments", text)
        return self._close(piece)

    def cut_call(self, choice: int) -> bytes:
        """Clients run a call when its item is done, so this one never is."""
        self._item = None
        return b""

    def ending(self, responses: Sequence[LlmResponse]) -> bytes:
        events = self._begin() + self._close()
        final = self._final(responses[0])
        return events + self._event(final["status"], response=final)

    def failure(self, details: Json) -> bytes:
        """Codex reads the first of these, and the SDKs raise on the second."""
        error = {"code": details["code"] or "server_error", "message": details["message"]}
        response = self._response | {"status": "failed", "output": self._output, "error": error}
        events = self._begin() + self._event("failed", response=response)
        return events + typed("error", sequence_number=next(self._numbers), error=details | error, **error)

    def _begin(self) -> bytes:
        if self._has_begun:
            return b""
        self._has_begun, response = True, self._response | {"status": "in_progress"}
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def _open(self, item: Json) -> bytes:
        if self._item and self._item["type"] == item["type"]:
            return b""
        events = self._begin() + self._close()
        item_id = f"{_PREFIXES[item['type']]}_{secrets.token_hex(12)}"
        self._item, self._pieces = item | {"id": item_id, "status": "in_progress"}, []
        self._index += 1
        events += self._event("output_item.added", output_index=self._index, item=self._item)
        if item["type"] == "message":
            events += self._inner("content_part.added", content_index=0, part=_output_text("", []))
        elif item["type"] == "reasoning":
            events += self._inner("reasoning_summary_part.added", summary_index=0, part=_summary(""))
        return events

    def _add(self, kind: str, text: str, **fields: object) -> bytes:
        self._pieces.append(text)
        return self._inner(f"{kind}.delta", delta=text, **fields)

    def _close(self, call: ToolCall | None = None) -> bytes:
        if (item := self._item) is None:
            return b""
        text = "".join(self._pieces)
        if item["type"] == "message":
            item["content"] = [part := _output_text(text, self._logprobs)]
            events = self._inner("output_text.done", content_index=0, text=text, logprobs=self._logprobs)
            events += self._inner("content_part.done", content_index=0, part=part)
            self._logprobs, self._sent_logprobs = [], 0
        elif item["type"] == "reasoning":
            item["summary"] = [part := _summary(text)]
            events = self._inner("reasoning_summary_text.done", summary_index=0, text=text)
            events += self._inner("reasoning_summary_part.done", summary_index=0, part=part)
        elif item["type"] == "function_call":
            item["arguments"] = text
            events = self._inner("function_call_arguments.done", name=item["name"], arguments=text)
        else:
            item["input"] = text = str(call.arguments.get("input", "")) if call else ""
            events = self._inner("custom_tool_call_input.delta", delta=text)
            events += self._inner("custom_tool_call_input.done", input=text)
        item["status"], self._item = "completed", None
        self._output.append(item)
        return events + self._event("output_item.done", output_index=self._index, item=item)

    def _final(self, response: LlmResponse) -> Json:
        usage, unfinished = response.usage, _UNFINISHED.get(response.stop_reason)
        return self._response | {
            "status": "incomplete" if unfinished else "completed",
            "incomplete_details": unfinished and {"reason": unfinished},
            "output": self._output,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},  # They are not counted apart.
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _inner(self, kind: str, **fields: object) -> bytes:
        assert self._item
        return self._event(kind, item_id=self._item["id"], output_index=self._index, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        return typed(f"response.{kind}", sequence_number=next(self._numbers), **fields)


def _output_text(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}
