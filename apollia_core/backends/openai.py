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
from apollia_core.backends.remote import Remote, post
from apollia_core.backends.wire import Json, present, refuse, with_schema_described
from apollia_core.schemas.reading import subschemas
from apollia_core.types import JsonSchema, Request

if TYPE_CHECKING:
    from httpx2 import AsyncClient, Response
    from openai import AsyncOpenAI

_OWN_MODEL = re.compile(r"(ft:|openai/)?(o\d|codex|chatgpt|gpt-(?!oss))")
# Listing the families that do not reason keeps a new model from being sent settings that it refuses.
_PLAIN_MODEL = re.compile(r"(ft:|openai/)?(chatgpt|gpt-[34])")
_STRICT_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties", "items", "enum", "const", "anyOf"),
    *("$ref", "$defs", "title", "description", "pattern", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


class OpenAIOptions(RemoteOptions, total=False):
    api: Literal["responses", "chat"]


class OpenAI(Remote):
    """`OpenAI("gpt-6-sol")`, or `OpenAI("qwen3", base_url="http://localhost:8000/v1")`.

    OpenAI's own hosts get the Responses API and others Chat Completions, unless `api=` says otherwise.
    """

    provider = _price_table = "openai"
    _modules = ("openai.resources.chat", "openai.resources.responses", "genai_prices")
    _default_url = "https://api.openai.com/v1"
    _own_hosts = r"([\w-]+\.)?api\.openai\.com"
    _needs_key = True

    def __init__(self, model: str, **options: Unpack[OpenAIOptions]) -> None:
        super().__init__(model, checked(OpenAIOptions, options))
        own_host = re.fullmatch(self._own_hosts, urlsplit(self.base_url).hostname or "") is not None
        self.api = options.get("api", "responses" if own_host else "chat")
        self._own_model = own_host or _OWN_MODEL.match(self.model) is not None
        self._reasons = self._own_model and not _PLAIN_MODEL.match(self.model)

    def _default_embedding_model(self) -> str:
        return "text-embedding-3-small" if _OWN_MODEL.match(self.model) else self.model

    def _send(
        self, client: AsyncClient, key: str | None, request: Request
    ) -> tuple[AbstractAsyncContextManager[Response], Decoder]:
        if self._own_model or self.api == "responses":
            refuse("thinking_budget", request.thinking_budget, "this API takes only reasoning_effort")
        if not self._own_model:
            request = replace(request, messages=with_schema_described(request))
        sampling = request.sampling
        body: Json = {"model": self.model, "stream": True}
        if not self._reasons:
            body |= present(temperature=sampling.temperature, top_p=sampling.top_p)
        extra: Json = {}
        if self.api == "responses":
            decoder: Decoder = openai_responses.ResponsesDecoder(request)
            body |= openai_responses.body(request, self._own_state, reasons=self._reasons)
            if request.schema is not None:
                output = _output_format(openai_responses.object_schema(request.schema))
                body["text"] = {"format": {"type": "json_schema", **output}}
            path = "responses"
        else:
            decoder = openai_chat.ChatDecoder(request, cuts_at_stop=self._reasons)
            body |= openai_chat.body(request, self._own_state, reasons=self._reasons)
            if request.schema is not None:
                output = _output_format(request.schema)
                body["response_format"] = {"type": "json_schema", "json_schema": output}
            if not self._own_model:
                extra = openai_chat.extensions(request)
            path = "chat/completions"
        # The SDK's layers around this one request would cost a fifth of a short reply.
        headers = _headers(_sdk(client, self.base_url, key, self._at_provider))
        return post(client, f"{self.base_url}/{path}", headers, body | extra | self._extra_body), decoder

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
