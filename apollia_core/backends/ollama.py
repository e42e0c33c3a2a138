"""Ollama's native API, which unlike its SDK and its OpenAI layer can be told never to truncate."""

from __future__ import annotations

import functools
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Unpack

from apollia_core.backends.decoder import Decoder
from apollia_core.backends.failures import from_event
from apollia_core.backends.images import with_images_after_results
from apollia_core.backends.options import RemoteOptions, checked
from apollia_core.backends.pricing import FREE, Price, Tokens
from apollia_core.backends.remote import MAX_EVENT_BYTES, Remote, post
from apollia_core.backends.wire import (
    Json,
    chosen,
    chosen_tool,
    closed_object,
    function,
    nested,
    present,
    refuse,
    result_text,
    token_logprobs,
    wire_name,
    with_reply_described,
)
from apollia_core.errors import BackendError
from apollia_core.schemas.reading import with_plain_types
from apollia_core.types import JsonSchema, Message, Request

if TYPE_CHECKING:
    from httpx2 import AsyncClient, Response


class Ollama(Remote):
    """`Ollama("qwen3")`. `context_length`, if you give one, is sent as `num_ctx`."""

    provider = "ollama"
    _modules = ()
    _default_url = "http://127.0.0.1:11434"
    _own_hosts = r"ollama\.com"
    _image_types = ("image/png", "image/jpeg", "image/webp")
    features = ("logprobs", "raw_prompt")

    def __init__(self, model: str, **options: Unpack[RemoteOptions]) -> None:
        super().__init__(model, checked(RemoteOptions, options))
        self._api = self.base_url.removesuffix("/v1").removesuffix("/api") + "/api"

    @functools.cached_property
    def context_length(self) -> int | None:
        return self._context_length

    def _listed_price(self, model: str) -> Price | None:
        hosted = model.endswith(("-cloud", ":cloud")) or "//ollama.com" in self.base_url
        return None if hosted else FREE

    def _takes_image_url(self, url: str) -> bool:
        return False

    def _send(
        self, client: AsyncClient, key: str | None, request: Request
    ) -> tuple[AbstractAsyncContextManager[Response], Decoder]:
        refuse("thinking_budget", request.thinking_budget, "Ollama takes only reasoning_effort")
        name = chosen_tool(request)
        offered = () if request.tool_choice == "none" else map(function, request.tools)
        tools = [tool for tool in offered if name in (None, tool["name"])]
        # Ollama has no tool_choice, and `format` rules out its own call markup. Where either matters,
        # calls become alternatives of the format.
        calls_in_format = bool(tools) and (request.tool_choice != "auto" or request.schema is not None)
        output = request.schema
        if calls_in_format:
            output = _calls_or_answer(tools, request.schema if request.tool_choice == "auto" else None)
        options = present(
            **chosen(request.sampling),
            num_ctx=self.context_length,
            num_predict=request.max_tokens,
            stop=list(request.stop),
        )
        body = present(
            model=self.model,
            messages=[
                _message(message) for message in with_images_after_results(with_reply_described(request))
            ],
            tools=[  # Ollama drops what it does not know of a schema, and with it the type of a union.
                {"type": "function", "function": tool | {"parameters": with_plain_types(tool["parameters"])}}
                for tool in tools
            ],
            format="json" if output == {} else output,
            think=request.reasoning_effort or request.thinking,
            stream=True,
            truncate=False,
            shift=False,
        )
        if request.logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": request.logprobs}
        if isinstance(request.raw_prompt, tuple):
            refuse("a prompt of token ids", request.raw_prompt, "Ollama takes only text")
        if request.raw_prompt:
            body |= {"prompt": request.raw_prompt, "raw": True}
        body |= self._extra_body | {"options": options | self._extra_body.get("options", {})}
        call = post(
            client, f"{self._api}/{'generate' if request.raw_prompt else 'chat'}", _headers(key), body
        )
        return call, _ChatDecoder(request, calls_in_format)

    async def _payloads(self, response: Response) -> AsyncGenerator[bytearray, None]:
        # Not aiter_lines(), which also splits at separators that JSON allows inside a string.
        unfinished = bytearray()
        async for chunk in response.aiter_bytes():
            *lines, rest = chunk.split(b"\n")
            for line in lines:
                if whole := (unfinished + line).strip():
                    yield whole
                unfinished.clear()
            unfinished += rest
            if len(unfinished) > MAX_EVENT_BYTES:
                raise BackendError(f"an event of its reply is longer than {MAX_EVENT_BYTES >> 20} MiB")
        if whole := unfinished.strip():
            yield whole

    async def _embed(
        self, client: AsyncClient, key: str | None, texts: Sequence[str]
    ) -> tuple[list[list[float]], int]:
        body: Json = {"model": self.embedding_model, "input": list(texts), "truncate": False}
        if self.embedding_model == self.model:  # Another size would make Ollama load the model again.
            body["options"] = present(num_ctx=self.context_length)
        response = await client.post(f"{self._api}/embed", headers=_headers(key), json=body)
        reply = response.raise_for_status().json()
        return reply["embeddings"], reply.get("prompt_eval_count", 0)


def _headers(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def _calls_or_answer(tools: list[Json], answer: JsonSchema | None) -> JsonSchema:
    forms = [
        closed_object(
            name={"const": tool["name"]},
            arguments=nested(tool["parameters"], f"#/anyOf/{index}/properties/arguments"),
        )
        for index, tool in enumerate(tools)
    ]
    return {"anyOf": forms if answer is None else [*forms, nested(answer, f"#/anyOf/{len(forms)}")]}


def _message(message: Message) -> Json:
    role, content = message["role"], message["content"]
    if role == "tool":
        answered = {"tool_name": wire_name(message["name"]), "tool_call_id": message["tool_call_id"]}
        return {"role": role, "content": result_text(message), **answered}
    images = []
    if not isinstance(content, str):
        images = [part["source"]["data"] for part in content if part["type"] == "image"]
        content = "\n\n".join(part["text"] for part in content if part["type"] == "text")
    calls = [
        {"id": call["id"], "function": call["function"] | {"name": wire_name(call["function"]["name"])}}
        for call in message.get("tool_calls", ())
    ]
    optional = present(images=images, tool_calls=calls, thinking=message.get("reasoning"))
    return {"role": role, "content": content} | optional


class _ChatDecoder(Decoder):
    def __init__(self, request: Request, calls_in_format: bool) -> None:
        super().__init__(request)
        self._calls_in_format = calls_in_format
        self._formatted: list[str] = []  # held until it is known to be a call or an answer

    def feed(self, chunk: Json) -> None:
        if "error" in chunk:
            raise from_event(chunk)
        message = chunk.get("message") or {"content": chunk.get("response", "")}
        self.add_logprobs(token_logprobs(chunk.get("logprobs")))
        self.add_reasoning(message.get("thinking"))
        if self._calls_in_format:
            self._formatted.append(message.get("content", ""))
        else:
            self.add_text(message.get("content"))
        for call in message.get("tool_calls") or ():
            self.add_call(call.get("id"), call["function"]["name"], call["function"].get("arguments"))
        if chunk.get("done"):
            self.stop_reason = "max_tokens" if chunk.get("done_reason") == "length" else "end_turn"
            self.tokens = Tokens(chunk.get("prompt_eval_count", 0), chunk.get("eval_count", 0))

    def finish(self) -> None:
        text = "".join(self._formatted).strip()
        try:
            value = json.loads(text)
        except ValueError:
            value = None
        names = [wire_name(tool.name) for tool in self.request.tools]
        if isinstance(value, dict) and value.keys() == {"name", "arguments"} and value["name"] in names:
            self.add_call(None, value["name"], value["arguments"])
        elif text and self.request.tool_choice != "auto" and not self.calls:
            self.add_malformed(text, "the call was cut off")
        else:
            self.add_text(text)
