"""The Responses format. Nothing is stored at OpenAI: reasoning comes back encrypted, and is sent again."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress

from apollia_core.backends.decoder import Decoder
from apollia_core.backends.failures import from_event
from apollia_core.backends.pricing import Tokens
from apollia_core.backends.wire import (
    Json,
    chosen_tool,
    closed_object,
    function,
    image_url,
    present,
    refuse,
    result_text,
    sampling_fields,
    token_logprobs,
    wire_name,
)
from apollia_core.types import JsonSchema, Message, Request

_MIN_OUTPUT_TOKENS = 16


def body(request: Request, own_state: Callable[[Message], Json], *, reasons: bool, is_plain: bool) -> Json:
    """Whether a model `reasons` or `is_plain` is known only of OpenAI's own."""
    refuse("logit_bias", request.logit_bias, 'only Chat Completions has it: pass api="chat"')
    items = [item for m in request.messages for item in own_state(m).get("items") or _items(m)]
    result: Json = {"input": items, "store": False}
    result |= sampling_fields(
        request.sampling, {"temperature": "temperature", "top_p": "top_p"}, "the Responses API"
    )
    if request.max_tokens:
        result["max_output_tokens"] = max(request.max_tokens, _MIN_OUTPUT_TOKENS)
    if reasons:
        result["include"] = ["reasoning.encrypted_content"]
    if request.logprobs is not None:
        result["include"] = [*result.get("include", ()), "message.output_text.logprobs"]
        result["top_logprobs"] = request.logprobs
    if request.reasoning_effort or (request.thinking and not is_plain):
        result["reasoning"] = {"effort": request.reasoning_effort or "medium", "summary": "auto"}
    elif request.thinking is False and not is_plain:
        result["reasoning"] = {"effort": "none"}
    if request.tools:
        name = chosen_tool(request)
        result["tools"] = [{"type": "function", "strict": False, **function(t)} for t in request.tools]
        result["tool_choice"] = {"type": "function", "name": name} if name else request.tool_choice
        result["parallel_tool_calls"] = request.parallel_tool_calls
    return result


def object_schema(schema: JsonSchema) -> JsonSchema:
    """The API takes only an object at the root. Anything else is wrapped, and unwrapped by the decoder."""
    if schema.get("type") == "object":
        return schema
    value = {keyword: rule for keyword, rule in schema.items() if keyword != "$defs"}
    return closed_object(value=value) | present(**{"$defs": schema.get("$defs")})


def _items(message: Message) -> list[Json]:
    role, content = message["role"], message["content"]
    if not isinstance(content, str):
        content = [
            {"type": "input_text", "text": part["text"]}
            if part["type"] == "text"
            else {"type": "input_image", "image_url": image_url(part), "detail": "auto"}
            for part in content
        ]
    if role == "tool":
        output = result_text(message) if isinstance(content, str) else content
        return [
            {"type": "function_call_output", "call_id": wire_name(message["tool_call_id"]), "output": output}
        ]
    calls = [
        {
            "type": "function_call",
            "call_id": wire_name(call["id"]),
            "name": wire_name(call["function"]["name"]),
            "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
        }
        for call in message.get("tool_calls", ())
    ]
    return [{"role": role, "content": content}, *calls] if content or not calls else calls


class ResponsesDecoder(Decoder):
    def __init__(self, request: Request) -> None:
        super().__init__(request, cuts_at_stop=True)
        self._wrapped = request.schema is not None and object_schema(request.schema) is not request.schema
        self._wrapper: list[str] = []
        self._items: list[Json] = []
        self._refused = False

    def feed(self, chunk: Json) -> None:
        if chunk.get("logprobs") and chunk["type"] == "response.output_text.delta":
            self.add_logprobs(token_logprobs(chunk["logprobs"]))
        match chunk.get("type", "error"):
            case "response.output_text.delta" if self._wrapped:
                self._wrapper.append(chunk["delta"])
            case "response.output_text.delta":
                self.add_text(chunk["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self.add_reasoning(chunk["delta"])
            case "response.refusal.delta":
                self._refused = True
                self.add_text(chunk["delta"])
            case "response.output_item.done":  # In ".added" the encrypted reasoning is not yet whole.
                self._item(chunk["item"])
            case "response.completed" | "response.incomplete":
                self._end(chunk["response"])
            case "response.failed":
                raise from_event(chunk["response"])
            case "error":
                raise from_event(chunk)

    def _item(self, item: Json) -> None:
        self._items.append(present(**item) | ({"summary": []} if item.get("summary") == [] else {}))
        if item["type"] == "function_call":
            cut = item.get("status") == "incomplete"
            self.add_call(item["call_id"], item["name"], item["arguments"], cut=cut)

    def _end(self, response: Json) -> None:
        reason = (response.get("incomplete_details") or {}).get("reason")
        if self._refused or reason == "content_filter":
            self.stop_reason = "refusal"
        else:
            self.stop_reason = (
                "max_tokens" if reason or response.get("status") == "incomplete" else "end_turn"
            )
        if usage := response.get("usage"):
            details = usage.get("input_tokens_details") or {}
            read, written = details.get("cached_tokens") or 0, details.get("cache_write_tokens") or 0
            self.tokens = Tokens(usage["input_tokens"], usage["output_tokens"], read, written)

    def finish(self) -> None:
        if text := "".join(self._wrapper):
            with suppress(ValueError, LookupError, TypeError):  # Left as it is, it fails the schema.
                text = json.dumps(json.loads(text)["value"], ensure_ascii=False)
            self.add_text(text)
        super().finish()
        # The API refuses reasoning that it cannot decrypt, or that no item follows.
        replayable = all(i.get("encrypted_content") for i in self._items if i["type"] == "reasoning")
        needed = any(item["type"] == "reasoning" or "phase" in item for item in self._items)
        if needed and replayable and self._items[-1]["type"] != "reasoning":
            self.state = {"items": self._items}
