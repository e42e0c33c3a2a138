"""Gemini on Vertex AI, over its REST API. Google's SDK runs only under asyncio."""

from __future__ import annotations

import mimetypes
import os
import re
import threading
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from itertools import groupby, zip_longest
from typing import TYPE_CHECKING, Annotated, Any, Unpack
from urllib.parse import quote, urlsplit

from anyio import to_thread
from pydantic import Field

from apollia_core.backends.base import caller
from apollia_core.backends.decoder import Decoder
from apollia_core.backends.failures import from_event
from apollia_core.backends.images import with_images_after_results
from apollia_core.backends.options import RemoteOptions, checked
from apollia_core.backends.pricing import Tokens
from apollia_core.backends.remote import Remote, counted, post
from apollia_core.backends.wire import (
    Json,
    chosen_tool,
    function,
    present,
    sampling_fields,
    wire_name,
    with_reply_described,
)
from apollia_core.errors import BackendError, BackendNotConfigured
from apollia_core.schemas.reading import rewritten
from apollia_core.types import JsonSchema, Message, Request, StopReason, TokenLogprob

if TYPE_CHECKING:
    from httpx2 import AsyncClient, Response

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_NO_SIGNATURE = "skip_thought_signature_validator"  # Google's placeholder for another model's call
_BUDGETS = {"low": 1024, "medium": 8192, "high": 24576}  # as in Google's own OpenAI layer
_SAMPLING = {
    "temperature": "temperature",
    "top_p": "topP",
    "top_k": "topK",
    "seed": "seed",
    "presence_penalty": "presencePenalty",
    "frequency_penalty": "frequencyPenalty",
}
_spelt = partial(wire_name, letter_first=True)
_BROKEN_CALL = ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS")
_FAILED = ("OTHER", "MALFORMED_RESPONSE", "MISSING_THOUGHT_SIGNATURE")
# Every other reason is one of the content filters.
_STOP_REASONS: dict[str, StopReason] = {
    "STOP": "end_turn",
    "MAX_TOKENS": "max_tokens",
    "CONTINUATION": "max_tokens",
    **dict.fromkeys(_BROKEN_CALL, "end_turn"),
}


class VertexOptions(RemoteOptions, total=False):
    project: str
    location: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")]
    credentials: Any


class _AccessToken(str):
    """A key that goes in the Authorization header, unlike an API key."""


class Vertex(Remote):
    """`Vertex("gemini-3.6-flash", project="my-project", location="europe-west9")`.

    It signs in with `credentials` (from google-auth), else an API key, else Google's default credentials.
    """

    provider = "vertex"
    _price_table = "google"
    _modules = ("google.auth.transport.requests", "genai_prices")
    _default_url = "https://aiplatform.googleapis.com"
    _own_hosts = r"([\w-]+-)?aiplatform[\w.-]*\.googleapis\.com"
    _image_types = ("image/png", "image/jpeg", "image/webp", "image/heic", "image/heif")
    features = ("logprobs",)

    def __init__(self, model: str, **options: Unpack[VertexOptions]) -> None:
        super().__init__(model, checked(VertexOptions, options))
        self.project = options.get("project") or os.environ.get("GOOGLE_CLOUD_PROJECT")
        self.location = options.get("location", "global")
        if not options.get("base_url") and self.location in ("us", "eu"):
            self.base_url = f"https://aiplatform.{self.location}.rep.googleapis.com"
        elif not options.get("base_url") and self.location != "global":
            self.base_url = f"https://{self.location}-aiplatform.googleapis.com"
        self._credentials: Any = options.get("credentials")
        if self._credentials is not None and not hasattr(self._credentials, "refresh"):
            raise ValueError(
                "credentials: must be a google-auth object; for a file, set GOOGLE_APPLICATION_CREDENTIALS"
            )
        self._signing_in = threading.Lock()
        self._own_credentials = self._credentials is not None
        found = re.search(r"gemini-(\d+)(?:\.(\d+))?", self.model)
        self._version = (int(found[1]), int(found[2] or 0)) if found else (3, 0)
        if "gemini" in self.embedding_model:
            self._embedding_batch = 1

    def _default_embedding_model(self) -> str:
        return self.model if "embedding" in self.model else "gemini-embedding-001"

    def _takes_image_url(self, url: str) -> bool:
        return _media_type(url) in self._image_types  # Vertex must be told the type.

    async def _key(self) -> str | None:
        if not self._own_credentials and (key := await super()._key()):
            return key
        if not self._own_credentials and "" in map(caller().secret, (self._key_name, self._key_name.lower())):
            raise BackendNotConfigured(f"the context's secret {self._key_name.lower()!r} is empty")
        if not (self._own_credentials or self._at_provider):
            return None  # Google's default credentials are for Google alone.
        if self._credentials is None or not self._credentials.valid:
            await to_thread.run_sync(self._sign_in, abandon_on_cancel=True)
        self.project = self.project or getattr(self._credentials, "project_id", None)
        if not self.project:
            raise BackendNotConfigured("it has no project: pass project= or set GOOGLE_CLOUD_PROJECT")
        return _AccessToken(self._credentials.token)

    def _sign_in(self) -> None:
        import google.auth
        from google.auth import exceptions
        from google.auth.transport import requests

        with self._signing_in:
            try:
                if self._credentials is None:
                    self._credentials, project = google.auth.default(scopes=[_SCOPE])
                    self.project = self.project or project
                if getattr(self._credentials, "requires_scopes", False):
                    self._credentials = self._credentials.with_scopes([_SCOPE])
                if not self._credentials.valid:
                    self._credentials.refresh(requests.Request())
            except exceptions.GoogleAuthError as error:
                if error.retryable or isinstance(error, exceptions.TransportError):
                    raise BackendError(f"signing in to Google failed: {error}", retryable=True) from None
                raise BackendNotConfigured(f"signing in to Google failed: {error}") from None

    def _headers(self, key: str | None) -> dict[str, str]:
        if not isinstance(key, _AccessToken):
            return {"x-goog-api-key": key} if key else {}
        quota_project = getattr(self._credentials, "quota_project_id", None)
        return present(**{"Authorization": f"Bearer {key}", "x-goog-user-project": quota_project})

    def _url(self, model: str, method: str) -> str:
        root = self.base_url if re.search(r"/v1(beta1)?$", self.base_url) else f"{self.base_url}/v1"
        if self.project:
            root += f"/projects/{quote(self.project, safe=':')}/locations/{self.location}"
        return f"{root}/publishers/google/models/{quote(model, safe='@')}:{method}"

    def _send(
        self, client: AsyncClient, key: str | None, request: Request
    ) -> tuple[AbstractAsyncContextManager[Response], Decoder]:
        url = self._url(self.model, "streamGenerateContent?alt=sse")
        body = self._extra_body | self._body(request)
        return post(client, url, self._headers(key), body), _GeminiDecoder(request)

    async def _count(self, client: AsyncClient, key: str | None, request: Request) -> int:
        body = {name: value for name, value in self._body(request).items() if name != "toolConfig"}
        url = self._url(self.model, "countTokens")
        return await counted(client, url, self._headers(key), body, "totalTokens")

    def _body(self, request: Request) -> Json:
        if request.tools and request.schema is not None and self._version < (3, 0):  # These take only one.
            if request.tool_choice == "none":
                request = replace(request, tools=())
            else:
                messages = with_reply_described(replace(request, describe_schema=True))
                request = replace(request, messages=messages, schema=None)
        system = [{"text": m["content"]} for m in request.messages if m["role"] == "system" and m["content"]]
        body = present(
            systemInstruction=present(parts=system),
            contents=self._contents(with_images_after_results(request.messages)),
            generationConfig=self._generation(request) | self._extra_body.get("generationConfig", {}),
        )
        if request.tools:
            forced = [_spelt(request.tool_choice)] if chosen_tool(request) else None
            mode = {"auto": "AUTO", "none": "NONE"}.get(request.tool_choice, "ANY")
            declarations = [
                function(tool, "parametersJsonSchema")
                | {"name": _spelt(tool.name), "parametersJsonSchema": _lone_references(tool.input_schema)}
                for tool in request.tools
            ]
            body["tools"] = [{"functionDeclarations": declarations}]
            body["toolConfig"] = {"functionCallingConfig": present(mode=mode, allowedFunctionNames=forced)}
        return body

    def _generation(self, request: Request) -> Json:
        config = present(maxOutputTokens=request.max_tokens, stopSequences=list(request.stop))
        config |= sampling_fields(request.sampling, _SAMPLING, "Gemini")
        if "seed" in config:
            config["seed"] %= 2**31
        if config.get("topK") == 0:  # Ours means no limit, for which Gemini has no value.
            del config["topK"]
        if request.logprobs is not None:
            config |= present(responseLogprobs=True, logprobs=request.logprobs or None)
        if request.thinking_budget is not None:
            config["thinkingConfig"] = {"includeThoughts": True, "thinkingBudget": request.thinking_budget}
        elif (effort := request.reasoning_effort) and self._version >= (3, 0):
            config["thinkingConfig"] = {"includeThoughts": True, "thinkingLevel": effort.upper()}
        elif effort:
            config["thinkingConfig"] = {"includeThoughts": True, "thinkingBudget": _BUDGETS[effort]}
        elif self._version < (2, 5):
            pass
        elif request.thinking:
            config["thinkingConfig"] = {"includeThoughts": True}
        elif request.thinking is False and self._version >= (3, 0):
            config["thinkingConfig"] = {"thinkingLevel": "LOW"}
        elif request.thinking is False and "flash" in self.model:
            config["thinkingConfig"] = {"thinkingBudget": 0}
        if request.schema is not None:
            config |= {
                "responseMimeType": "application/json",
                "responseJsonSchema": _lone_references(request.schema),
            }
        return config

    def _contents(self, messages: Sequence[Message]) -> list[Json]:
        turns: list[Json] = []
        parts: list[Json]
        issued: set[str] = set()  # Only the call ids that Gemini made up may be sent back.
        for message in messages:
            if message["role"] == "system":
                continue
            if message["role"] == "tool":
                call_id = message["tool_call_id"]
                result = {
                    "name": _spelt(message["name"]),
                    "response": {"error" if message.get("is_error") else "output": message["content"]},
                }
                parts = [{"functionResponse": result | ({"id": call_id} if call_id in issued else {})}]
            elif parts := list(self._own_state(message).get("parts", ())):
                issued.update(part.get("functionCall", {}).get("id") for part in parts)
            else:
                parts = self._parts(message)
            role = "model" if message["role"] == "assistant" else "user"
            last = turns[-1] if turns else None
            # The results of parallel calls must share a turn, and share it with nothing else.
            if last and parts and last["role"] == role and _are_results(last["parts"]) == _are_results(parts):
                last["parts"] += parts
            elif parts:
                turns.append({"role": role, "parts": parts})
        return turns

    def _parts(self, message: Message) -> list[Json]:
        content = message["content"]
        if not isinstance(content, str):
            return [_part(block) for block in content if block.get("text") != ""]
        calls: list[Json] = [
            {"functionCall": {"name": _spelt(c["function"]["name"]), "args": c["function"]["arguments"]}}
            for c in message.get("tool_calls", ())
        ]
        if calls and self._version >= (3, 0):
            calls[0]["thoughtSignature"] = _NO_SIGNATURE
        return [{"text": content}, *calls] if content else calls

    async def _embed(
        self, client: AsyncClient, key: str | None, texts: Sequence[str]
    ) -> tuple[list[list[float]], int]:
        async def call(method: str, body: Json) -> Any:
            url = self._url(self.embedding_model, method)
            return (await client.post(url, headers=self._headers(key), json=body)).raise_for_status().json()

        whole = {"autoTruncate": False}
        if "gemini" in self.embedding_model:
            content = {"role": "user", "parts": [{"text": texts[0]}]}
            reply = await call("embedContent", {"content": content, "embedContentConfig": whole})
            return [reply["embedding"]["values"]], reply.get("usageMetadata", {}).get("promptTokenCount", 0)
        reply = await call("predict", {"instances": [{"content": t} for t in texts], "parameters": whole})
        rows = [prediction["embeddings"] for prediction in reply["predictions"]]
        used = sum(row.get("statistics", {}).get("token_count", 0) for row in rows)
        return [row["values"] for row in rows], int(used)


def _lone_references(schema: JsonSchema) -> JsonSchema:
    """Gemini refuses a `$ref` that has siblings."""

    def alone(node: JsonSchema) -> JsonSchema:
        if "$ref" not in node or len(node) == 1 or "anyOf" in node:
            return node
        siblings = {keyword: rule for keyword, rule in node.items() if keyword != "$ref"}
        return siblings | {"anyOf": [{"$ref": node["$ref"]}]}

    changed: JsonSchema = rewritten(schema, alone)
    return changed


def _token(candidate: Json, top: Json | None = None) -> TokenLogprob:
    others = tuple(map(_token, (top or {}).get("candidates", ())))
    text, logprob = candidate.get("token", ""), candidate.get("logProbability", 0.0)
    return TokenLogprob(text.encode(), logprob, candidate.get("tokenId"), others)


def _are_results(parts: list[Json]) -> bool:
    return "functionResponse" in parts[0]


def _media_type(url: str) -> str | None:
    return mimetypes.guess_type(urlsplit(url).path)[0]


def _part(block: Json) -> Json:
    if block["type"] == "text":
        return {"text": block["text"]}
    source = block["source"]
    if url := source.get("url"):
        return {"fileData": {"fileUri": url, "mimeType": _media_type(url)}}
    return {"inlineData": {"mimeType": source["media_type"], "data": source["data"]}}


class _GeminiDecoder(Decoder):
    spelt = staticmethod(_spelt)

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._parts: list[Json] = []

    def feed(self, chunk: Json) -> None:
        if "error" in chunk:
            raise from_event(chunk)
        if "promptTokenCount" in (usage := chunk.get("usageMetadata", {})):
            written = usage.get("candidatesTokenCount", 0) + usage.get("thoughtsTokenCount", 0)
            self.tokens = Tokens(usage["promptTokenCount"], written, usage.get("cachedContentTokenCount", 0))
        if chunk.get("promptFeedback", {}).get("blockReason"):
            self.stop_reason = "refusal"
        for candidate in chunk.get("candidates", ())[:1]:
            if found := candidate.get("logprobsResult"):
                places = zip_longest(found.get("chosenCandidates", ()), found.get("topCandidates", ()))
                self.add_logprobs([_token(*place) for place in places])
            for part in candidate.get("content", {}).get("parts", ()):
                self._part(part)
            if reason := candidate.get("finishReason"):
                detail = candidate.get("finishMessage", "")
                if reason in _FAILED:
                    raise BackendError(f"the reply ended with {reason} {detail}".strip())
                if reason in _BROKEN_CALL:
                    self.add_malformed(detail, reason)
                self.stop_reason = _STOP_REASONS.get(reason, "refusal")

    def _part(self, part: Json) -> None:
        if call := part.get("functionCall"):
            self.add_call(call.get("id"), call["name"], call.get("args"))
        elif part.get("thought"):
            self.add_reasoning(part.get("text"))
        else:
            self.add_text(part.get("text"))
        if call or "thoughtSignature" in part or (part.get("text") and not part.get("thought")):
            self._parts.append(part)

    def finish(self) -> None:
        if not any("thoughtSignature" in p or "id" in p.get("functionCall", ()) for p in self._parts):
            return
        parts: list[Json] = []
        # A part with a signature must go back as it came; runs of plain text are joined.
        for plain, run in groupby(self._parts, key=lambda part: part.keys() == {"text"}):
            if plain:
                parts.append({"text": "".join(part["text"] for part in run)})
            else:
                parts.extend(run)
        self.state = {"parts": parts}
