"""OpenAI, and servers that speak its APIs."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Unpack
from urllib.parse import urlsplit

from apollia_core.backends import openai_chat, openai_responses
from apollia_core.backends.decoder import Decoder
from apollia_core.backends.options import RemoteOptions, checked
from apollia_core.backends.remote import Remote, counted, post
from apollia_core.backends.wire import Json, refuse, with_reply_described
from apollia_core.errors import BackendNotConfigured
from apollia_core.schemas.reading import subschemas
from apollia_core.types import JsonSchema, Request

if TYPE_CHECKING:
    from httpx2 import AsyncClient, Response
    from openai import AsyncOpenAI

_OWN_MODEL = re.compile(r"(ft:|openai/)?(o\d|codex|chatgpt|gpt-(?!oss))")
# Listing the families that do not reason keeps a new model from being sent settings that it refuses.
_PLAIN_MODEL = re.compile(r"(ft:|openai/)?(chatgpt|gpt-[34])")
_COUNTED = {"model", "input", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "text"}
_STRICT_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties", "items", "enum", "const", "anyOf"),
    *("$ref", "$defs", "title", "description", "pattern", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


class OpenAIOptions(RemoteOptions, total=False):
    api: Literal["responses", "chat"]


class OpenAI(Remote):
    """`OpenAI("gpt-6-sol")`, or `OpenAI("qwen3", base_url="http://localhost:8000/v1")`.

    OpenAI and Azure get the Responses API and others Chat Completions, unless `api=` says otherwise.
    """

    provider = _price_table = "openai"
    _modules = ("openai.resources.chat", "openai.resources.responses", "genai_prices")
    _default_url = "https://api.openai.com/v1"
    _own_hosts = r"([\w-]+\.)?api\.openai\.com"
    _needs_key = _is_common_format = True
    features = ("logprobs", "logit_bias", "pattern", "raw_prompt")

    def __init__(self, model: str, **options: Unpack[OpenAIOptions]) -> None:
        super().__init__(model, checked(OpenAIOptions, options))
        host = urlsplit(self.base_url).hostname or ""
        own_host = re.fullmatch(self._own_hosts, host) is not None
        self._own_model = own_host or _OWN_MODEL.match(self.model) is not None
        # In Chat Completions, recent GPT models refuse tools unless they do not reason.
        on_azure = host.endswith(".openai.azure.com") or (host.endswith(".azure.com") and self._own_model)
        self.api = options.get("api", "responses" if own_host or on_azure else "chat")
        self._reasons = self._own_model and not _PLAIN_MODEL.match(self.model)

    def _default_embedding_model(self) -> str:
        return "text-embedding-3-small" if _OWN_MODEL.match(self.model) else self.model

    def _send(
        self, client: AsyncClient, key: str | None, request: Request
    ) -> tuple[AbstractAsyncContextManager[Response], Decoder]:
        path, body, decoder = self._request(request)
        # The SDK's layers around this one request would cost a fifth of a short reply.
        headers = _headers(_sdk(client, self.base_url, key, self._at_provider))
        return post(client, f"{self.base_url}/{path}", headers, body | self._extra_body), decoder

    async def _count(self, client: AsyncClient, key: str | None, request: Request) -> int:
        if self.api != "responses":
            raise BackendNotConfigured('only its Responses API counts tokens: pass api="responses"')
        body = {name: value for name, value in self._request(request)[1].items() if name in _COUNTED}
        headers = _headers(_sdk(client, self.base_url, key, self._at_provider))
        return await counted(client, f"{self.base_url}/responses/input_tokens", headers, body, "input_tokens")

    def _request(self, request: Request) -> tuple[str, Json, Decoder]:
        is_chat = self.api == "chat" or request.raw_prompt is not None
        if self._own_model or not is_chat:
            refuse("thinking_budget", request.thinking_budget, "this API takes only reasoning_effort")
            refuse(request.pattern.kind if request.pattern else "", request.pattern, "use schema= instead")
        if not self._own_model:
            request = replace(request, messages=with_reply_described(request))
        body: Json = {"model": self.model, "stream": True}
        if is_chat:
            body |= openai_chat.body(
                request, self._own_state, reasons=self._reasons, extended=not self._own_model
            )
            if request.schema is not None:
                body["response_format"] = {
                    "type": "json_schema",
                    "json_schema": _output_format(request.schema),
                }
            path = "chat/completions" if request.raw_prompt is None else "completions"
            return path, body, openai_chat.ChatDecoder(request, cuts_at_stop=self._reasons)
        body |= openai_responses.body(
            request, self._own_state, reasons=self._reasons, is_plain=self._own_model and not self._reasons
        )
        if request.schema is not None:
            output = _output_format(openai_responses.object_schema(request.schema))
            body["text"] = {"format": {"type": "json_schema", **output}}
        return "responses", body, openai_responses.ResponsesDecoder(request)

    async def _embed(
        self, client: AsyncClient, key: str | None, texts: Sequence[str]
    ) -> tuple[list[list[float]], int]:
        reply = await _sdk(client, self.base_url, key, self._at_provider).embeddings.create(
            model=self.embedding_model, input=list(texts)
        )
        rows = sorted(reply.data, key=lambda row: row.index)
        return [row.embedding for row in rows], reply.usage.prompt_tokens if reply.usage else 0


@functools.lru_cache(maxsize=32)
def _sdk(client: AsyncClient, base_url: str, key: str | None, at_provider: bool) -> AsyncOpenAI:
    from openai import AsyncOpenAI

    sdk = AsyncOpenAI(
        api_key=key or "none", base_url=base_url, http_client=client, timeout=client.timeout, max_retries=0
    )
    if not at_provider:  # The SDK fills these from the environment, and has no switch for that.
        sdk.admin_api_key = sdk.organization = sdk.project = None
        sdk._custom_headers = {}
    return sdk


@functools.lru_cache(maxsize=32)
def _headers(sdk: AsyncOpenAI) -> dict[str, str]:
    """The key, and whatever else the SDK takes from the environment."""
    given = {**sdk.auth_headers, **sdk.default_headers}
    return {name: value for name, value in given.items() if isinstance(value, str)}


def _output_format(schema: JsonSchema) -> Json:
    strict = _strict_form(schema)
    return {"name": "reply", "schema": strict or schema, "strict": strict is not None}


def _strict_form(schema: JsonSchema) -> JsonSchema | None:
    """`schema` with its objects closed, if strict mode can then enforce it. Otherwise it only guides."""
    strict: JsonSchema = json.loads(json.dumps(schema))
    for node in subschemas(strict):
        typed = node.keys() & {"type", "anyOf"} or node.keys() == {"$ref"}
        if not typed or node.keys() - _STRICT_KEYWORDS:
            return None
        if "array" in node.get("type", ()) and "items" not in node:
            return None
        if "object" in node.get("type", ()):
            all_required = "properties" in node and set(node["properties"]) == set(node.get("required", ()))
            if not all_required or node.setdefault("additionalProperties", False) is not False:
                return None
    return strict
