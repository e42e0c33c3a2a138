"""Claude, and servers that speak the Messages API, through Anthropic's SDK."""

from __future__ import annotations

import functools
import json
import re
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from pydantic import StrictBool

from apollia_core.backends.decoder import Decoder, known_reason
from apollia_core.backends.failures import from_event
from apollia_core.backends.options import RemoteOptions, checked
from apollia_core.backends.pricing import Tokens
from apollia_core.backends.remote import Remote, raw
from apollia_core.backends.wire import (
    Json,
    chosen,
    chosen_tool,
    digest,
    function,
    present,
    refuse,
    sampling_fields,
    wire_name,
)
from apollia_core.schemas.reading import subschemas
from apollia_core.types import JsonSchema, Message, Request, StopReason, ToolSpec

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic
    from httpx2 import AsyncClient, Response

_STOP_REASONS: dict[str, StopReason] = {
    "end_turn": "end_turn",
    "tool_use": "end_turn",
    "max_tokens": "max_tokens",
    "model_context_window_exceeded": "max_tokens",
    "pause_turn": "max_tokens",
    "stop_sequence": "stop_sequence",
    "refusal": "refusal",
}
_CACHE_MARK = {"cache_control": {"type": "ephemeral"}}
_SAMPLING = {name: name for name in ("temperature", "top_p", "top_k")}
_UNIONS = ("anyOf", "oneOf", "allOf")
_MIN_THINKING_TOKENS = 1024
_BUDGET_SHARES = {"low": 16, "medium": 4, "high": 2}  # one part in so many of max_tokens


class AnthropicOptions(RemoteOptions, total=False):
    prompt_caching: StrictBool
    llama_cpp_extensions: StrictBool


class Anthropic(Remote):
    """`Anthropic("claude-sonnet-5-6")`."""

    provider = _price_table = "anthropic"
    _modules = ("anthropic.resources.messages", "genai_prices")
    _default_url = "https://api.anthropic.com"
    _needs_key = True

    def __init__(self, model: str, **options: Unpack[AnthropicOptions]) -> None:
        super().__init__(model, checked(AnthropicOptions, options))
        self._caching = options.get("prompt_caching", True)
        self._llama_cpp = options.get("llama_cpp_extensions", False)
        found = re.search(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d)(?!\d))?", self.model)
        self._version = (int(found[1]), int(found[2] or 0)) if found else (0, 0)
        # These bind thinking to all that came before it.
        self._binds_thinking = self._version >= ((5, 1) if re.search("fable|mythos", self.model) else (5, 5))

    def _send(
        self, client: AsyncClient, key: str | None, request: Request
    ) -> tuple[AbstractAsyncContextManager[Response], Decoder]:
        body, prefix = self._body(request)
        if self._llama_cpp:
            extra = _llama_cpp_fields(request)
        else:  # The SDK no longer names these, and only older models take them.
            extra = sampling_fields(request.sampling, _SAMPLING, "the Messages API")
        call = _sdk(client, self.base_url, key, self._at_provider).messages.with_streaming_response.create(
            stream=True, extra_body=extra | self._extra_body, **body
        )
        return raw(call), _MessagesDecoder(request, prefix)

    async def _count(self, client: AsyncClient, key: str | None, request: Request) -> int:
        body, _ = self._body(request)
        body = {name: value for name, value in body.items() if name not in ("max_tokens", "stop_sequences")}
        count = await _sdk(client, self.base_url, key, self._at_provider).messages.count_tokens(**body)
        return count.input_tokens

    def _body(self, request: Request) -> tuple[Json, str]:
        tools = [function(_without_root_union(tool), "input_schema") for tool in request.tools]
        instructions = [m["content"] for m in request.messages if m["role"] == "system"]
        system = [block for content in instructions for block in _text(content)]
        turns, prefix = self._turns(request, digest(tools, system))
        if self._caching:
            # The four marks allowed. The third turn from the end is where the previous request ended.
            for blocks in (tools, system, *(turn["content"] for turn in turns[:-4:-2])):
                _mark_for_cache(blocks)
        max_tokens = request.max_tokens or self._longest_reply()
        tool_choice = self._tool_choice(request) if tools else None
        forced = tool_choice is not None and tool_choice["type"] in ("any", "tool")
        body = present(
            system=system,
            tools=tools,
            tool_choice=tool_choice,
            stop_sequences=list(request.stop),
            thinking=self._thinking(request, max_tokens, forced),
            output_config=({} if request.schema is None else _output_config(request.schema))
            | present(effort=request.reasoning_effort if self._version >= (4, 6) else None),
        )
        if "thinking" not in body and self._version < (4, 6):
            refuse(
                "reasoning_effort",
                request.reasoning_effort,
                "it needs a free choice of tool, and over 1,024 tokens",
            )
        return body | {"model": self.model, "max_tokens": max_tokens, "messages": turns}, prefix

    def _turns(self, request: Request, prefix: str) -> tuple[list[Json], str]:
        """The history, and a digest of all that the next reply's thinking is bound to."""
        turns: list[Json] = []
        for message in request.messages:
            if message["role"] == "system":
                continue
            state = self._own_state(message)
            if state and (state["prefix"] == prefix or not self._binds_thinking):
                blocks = list(state["blocks"])
            else:
                blocks = _blocks(message)
            if self._binds_thinking:
                prefix = digest(prefix, blocks)
            role = "assistant" if message["role"] == "assistant" else "user"
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += blocks
            elif blocks:
                turns.append({"role": role, "content": blocks})
        return turns, prefix

    def _tool_choice(self, request: Request) -> Json:
        if request.tool_choice == "none":
            return {"type": "none"}
        choice: Json = {"type": "auto"}
        if request.tool_choice != "auto":
            name = chosen_tool(request)
            choice = {"type": "tool", "name": name} if name else {"type": "any"}
        return choice if request.parallel_tool_calls else choice | {"disable_parallel_tool_use": True}

    def _thinking(self, request: Request, max_tokens: int, call_is_forced: bool) -> Json | None:
        budget = request.thinking_budget
        if request.thinking is False:
            return {"type": "disabled"}
        if call_is_forced:
            refuse("thinking_budget", budget, "Claude does not think before a forced call")
        elif budget is not None:
            return {"type": "enabled", "budget_tokens": budget}
        elif request.thinking and self._version >= (4, 6):
            return {"type": "adaptive", "display": "summarized"}
        elif request.thinking and max_tokens > _MIN_THINKING_TOKENS:
            share = max_tokens // _BUDGET_SHARES[request.reasoning_effort or "high"]
            return {"type": "enabled", "budget_tokens": max(_MIN_THINKING_TOKENS, share)}
        return None

    def _longest_reply(self) -> int:
        return 64_000 if self._version >= (4, 5) else 32_000 if self._version >= (3, 7) else 8192


@functools.lru_cache(maxsize=32)
def _sdk(client: AsyncClient, base_url: str, key: str | None, at_provider: bool) -> AsyncAnthropic:
    from anthropic import AsyncAnthropic

    sdk = AsyncAnthropic(
        api_key=key or "none",
        base_url=base_url.removesuffix("/v1"),
        http_client=client,
        timeout=client.timeout,
        max_retries=0,
    )
    if not at_provider:  # The SDK fills these from the environment, and has no switch for that.
        sdk._custom_headers = {}
    return sdk


def _text(content: str) -> list[Json]:
    return [{"type": "text", "text": content}] if content.strip() else []  # A blank block is refused.


def _blocks(message: Message) -> list[Json]:
    content = message["content"]
    if not isinstance(content, str):
        content = [b for part in content for b in (_text(part["text"]) if part["type"] == "text" else [part])]
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": wire_name(message["tool_call_id"])}
        return [result | present(content=content, is_error=message.get("is_error") or None)]
    if not isinstance(content, str):
        return list(content)
    return _text(content) + [
        {
            "type": "tool_use",
            "id": wire_name(call["id"]),
            "name": wire_name(call["function"]["name"]),
            "input": call["function"]["arguments"],
        }
        for call in message.get("tool_calls", ())
    ]


def _without_root_union(tool: ToolSpec) -> ToolSpec:
    """Claude refuses one. It gets every branch's properties, and the union in words."""
    schema = tool.input_schema
    if not (unions := {keyword: schema[keyword] for keyword in _UNIONS if keyword in schema}):
        return tool
    forms: dict[str, list[Any]] = {}
    for branch in [schema, *(branch for branches in unions.values() for branch in branches)]:
        for name, form in (branch.get("properties", {}) if isinstance(branch, dict) else {}).items():
            known = forms.setdefault(name, [])
            known += [] if form in known else [form]
    properties = {name: known[0] if len(known) == 1 else {"anyOf": known} for name, known in forms.items()}
    plain = {keyword: rule for keyword, rule in schema.items() if keyword not in unions}
    description = f"{tool.description}\nThe arguments must also fit: {json.dumps(unions, ensure_ascii=False)}"
    return replace(tool, description=description, input_schema=plain | {"properties": properties})


def _mark_for_cache(blocks: list[Json]) -> None:
    if blocks and "thinking" not in blocks[-1].get("type", ""):
        blocks[-1] = blocks[-1] | _CACHE_MARK


def _llama_cpp_fields(request: Request) -> Json:
    """llama-server ignores these parts of a Messages request, but takes them in a field of its own."""
    fields = chosen(request.sampling) | {"parallel_tool_calls": request.parallel_tool_calls}
    if request.tool_choice == "none":
        fields["tool_choice"] = "none"
    if request.schema is not None:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": request.schema}}
    return {"extra_params": fields}


def _output_config(schema: JsonSchema) -> Json:
    import anthropic

    for node in subschemas(schema):
        if node.get("type") == "object" and "properties" not in node:
            # The SDK would close such an object, and the model could only ever write {}.
            raise ValueError("Anthropic's schema= needs every object to list its properties")
    return {"format": {"type": "json_schema", "schema": anthropic.transform_schema(schema)}}


class _MessagesDecoder(Decoder):
    def __init__(self, request: Request, prefix: str) -> None:
        super().__init__(request)
        self._prefix = prefix
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[int, list[str]] = {}
        self._open_calls: list[int] = []
        self._usage: Json = {}
        self._reason: StopReason = "end_turn"

    def feed(self, chunk: Json) -> None:
        match chunk["type"]:
            case "content_block_delta":
                self._delta(chunk["index"], chunk["delta"])
            case "content_block_start":
                index, block = chunk["index"], chunk["content_block"]
                self._blocks[index], self._pieces[index] = block, []
                if block["type"] == "tool_use":
                    self._open_calls.append(index)
                elif block["type"] in ("text", "thinking"):
                    self._delta(index, {**block, "type": f"{block['type']}_delta"})
            case "content_block_stop":
                # A call with no arguments looks like one cut before its first: the stop reason will tell.
                if self._open_calls[-1:] == [chunk["index"]] and any(self._pieces[chunk["index"]]):
                    self._close_calls()
            case "message_start":
                self._usage = chunk["message"].get("usage") or {}
            case "message_delta":
                self._usage |= present(**chunk.get("usage", {}))  # The counts are cumulative.
                if reason := chunk["delta"].get("stop_reason"):
                    self._reason = known_reason(reason, _STOP_REASONS)
                    self.stop_sequence = chunk["delta"].get("stop_sequence")
            case "message_stop":
                self.stop_reason = self._reason
            case "error":
                raise from_event(chunk)

    def _delta(self, index: int, delta: Json) -> None:
        match delta["type"]:
            case "text_delta":
                self._pieces[index].append(delta["text"])
                self.add_text(delta["text"])
            case "thinking_delta":
                self._pieces[index].append(delta["thinking"])
                self.add_reasoning(delta["thinking"])
            case "input_json_delta":
                self._pieces[index].append(delta["partial_json"])
            case "signature_delta":
                block = self._blocks[index]
                block["signature"] = block.get("signature", "") + delta["signature"]

    def _close_calls(self) -> None:
        for index in self._open_calls:
            block = self._blocks[index]
            arguments = "".join(self._pieces[index]) or block.get("input")
            cut = self._reason == "max_tokens" and index == self._open_calls[-1]
            block["input"] = self.add_call(block["id"], block["name"], arguments, cut=cut)
        self._open_calls.clear()

    def finish(self) -> None:
        self._close_calls()
        if usage := self._usage:
            read = usage.get("cache_read_input_tokens") or 0
            written = usage.get("cache_creation_input_tokens") or 0
            prompt = usage.get("input_tokens", 0) + read + written
            self.tokens = Tokens(prompt, usage.get("output_tokens", 0), read, written)
        blocks: list[Json] = []
        for index, block in self._blocks.items():
            written_text = "".join(self._pieces[index])
            if block["type"] == "text":
                blocks += _text(written_text)
            elif block["type"] == "tool_use":
                blocks.append({key: block[key] for key in ("type", "id", "name", "input")})
            elif block["type"] == "redacted_thinking":
                blocks.append(block)
            elif block["type"] == "thinking" and block.get("signature"):
                blocks.append(block | {"thinking": written_text})
        if any("thinking" in block["type"] for block in blocks):
            self.state = {"blocks": blocks, "prefix": self._prefix}
