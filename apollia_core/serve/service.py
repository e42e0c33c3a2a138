"""What answers a request once it has been let in and read."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial
from typing import Protocol, TypeAlias

from apollia_core.runtime import Runtime
from apollia_core.serve import embeddings, replies, rerank, tokens
from apollia_core.serve.formats.chat_request import ChatRequest
from apollia_core.serve.formats.codec import Generation
from apollia_core.serve.formats.completions import CompletionRequest
from apollia_core.serve.formats.messages import MessagesRequest
from apollia_core.serve.formats.responses_request import ResponsesRequest
from apollia_core.serve.parts import Part, failure
from apollia_core.serve.settings import Settings
from apollia_core.types import Stats

Endpoint: TypeAlias = str

# Each endpoint's path. Its name is its label in the metrics.
PATHS = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "completions": "/v1/completions",
    "embeddings": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "count_tokens": "/v1/messages/count_tokens",
    "input_tokens": "/v1/responses/input_tokens",
    "tokenize": "/tokenize",
    "detokenize": "/detokenize",
    "apply_template": "/apply-template",
}
_FORMATS: dict[Endpoint, type[Generation]] = {
    "chat": ChatRequest,
    "responses": ResponsesRequest,
    "messages": MessagesRequest,
    "completions": CompletionRequest,
}


class Service(Protocol):
    def answer(self, endpoint: Endpoint, body: bytes) -> AsyncGenerator[Part, None]:
        """One whole reply or the pieces of a stream. A failure is the last part. Closing stops the work."""

    async def stats(self) -> Mapping[str, Stats]:
        """Each engine's counters, by the name of its replica; the name is empty where there is one engine."""


class RuntimeService:
    def __init__(self, runtime: Runtime, settings: Settings) -> None:
        self._runtime = runtime
        self._settings = settings
        self._plain: dict[Endpoint, Callable[[bytes], Awaitable[Part]]] = {
            "embeddings": partial(embeddings.answer, runtime, settings),
            "rerank": partial(rerank.answer, runtime, settings),
            "count_tokens": partial(tokens.count, MessagesRequest, runtime.llm),
            "input_tokens": partial(tokens.count, ResponsesRequest, runtime.llm),
            "tokenize": partial(tokens.tokenize, runtime.llm),
            "detokenize": partial(tokens.detokenize, runtime.llm),
            "apply_template": partial(tokens.apply_template, runtime.llm),
        }

    async def answer(self, endpoint: Endpoint, body: bytes) -> AsyncGenerator[Part, None]:
        try:
            if endpoint in self._plain:
                yield await self._plain[endpoint](body)
                return
            answer = replies.answer(_FORMATS[endpoint], self._runtime.llm, self._settings, body)
            async with aclosing(answer) as parts:
                async for part in parts:
                    yield part
        except Exception as error:
            yield failure(error)

    async def stats(self) -> Mapping[str, Stats]:
        return {"": self._runtime.stats()}
