"""What answers a request once it has been let in and read."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Literal, Protocol

from apollia_core.runtime import Runtime
from apollia_core.serve import chat, embeddings, rerank
from apollia_core.serve.parts import Part, failure
from apollia_core.serve.settings import Settings
from apollia_core.types import Stats

Endpoint = Literal["chat", "embeddings", "rerank"]


class Service(Protocol):
    def answer(self, endpoint: Endpoint, body: bytes) -> AsyncGenerator[Part, None]:
        """One whole reply or the pieces of a stream. A failure is the last part. Closing stops the work."""

    async def stats(self) -> Mapping[str, Stats]:
        """Each engine's counters, by the name of its replica; the name is empty where there is one engine."""


class RuntimeService:
    def __init__(self, runtime: Runtime, settings: Settings) -> None:
        self._runtime = runtime
        self._settings = settings

    async def answer(self, endpoint: Endpoint, body: bytes) -> AsyncGenerator[Part, None]:
        try:
            if endpoint != "chat":
                answer = embeddings.answer if endpoint == "embeddings" else rerank.answer
                yield await answer(self._runtime, self._settings, body)
                return
            async with aclosing(chat.answer(self._runtime.llm, self._settings, body)) as parts:
                async for part in parts:
                    yield part
        except Exception as error:
            yield failure(error)

    async def stats(self) -> Mapping[str, Stats]:
        return {"": self._runtime.stats()}
