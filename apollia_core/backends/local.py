"""The backend for a model that runs in this process."""

from __future__ import annotations

import threading
import weakref
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike

import numpy as np
from anyio import to_thread
from numpy.typing import NDArray

from apollia_core.backends.pricing import FREE
from apollia_core.engine.job import Job
from apollia_core.engine.loading import COMPILING_THREADS, LoadedModel
from apollia_core.engine.reading import Reader
from apollia_core.engine.settings import Settings
from apollia_core.errors import BackendNotConfigured
from apollia_core.grammar.compiler import NotCompiled
from apollia_core.lanes import Lane, also_stop_on
from apollia_core.libllama.lifetime import Lifetime
from apollia_core.prompting.builder import Prompt
from apollia_core.schemas.validation import check_call
from apollia_core.types import MalformedCall, ReplyEvent, Request, Stats, ToolCall


class Local:
    """Usable from any thread and event loop at once. The model loads on `load()` or on first use."""

    price = FREE

    def __init__(self, model: str | PathLike[str], settings: Settings, compute_lock: threading.Lock) -> None:
        self._settings = settings
        self._lifetime = Lifetime(partial(LoadedModel, model, settings, compute_lock))
        self._prompting, self._compiling = Lane(16), Lane(COMPILING_THREADS)
        weakref.finalize(self, self._lifetime.abandon).atexit = False

    @property
    def context_length(self) -> int | None:
        loaded = self._lifetime.loaded
        return loaded.context_length if loaded else self._settings.get("context_length")

    def load(self) -> None:
        with self._lifetime.use():
            pass

    def stats(self) -> Stats:
        loaded = self._lifetime.loaded
        return loaded.engine.stats() if loaded else Stats()

    async def generate(self, request: Request) -> AsyncGenerator[ReplyEvent, None]:
        self._lifetime.check()
        prepared = await self._prompting.run(self._prepare, request)
        if isinstance(prepared, Prompt):
            prepared = await self._compiling.run(self._compile, request, prepared)
        job, reader = prepared
        with self._lifetime.use() as loaded:
            engine = loaded.engine
            engine.submit(job)
        has_calls = False
        text: str | None = ""
        try:
            while text is not None:
                text = await anext(job.stream, None)
                for event in reader.close() if text is None else reader.feed(text):
                    if isinstance(event, ToolCall) and (problem := check_call(event, request.tools)):
                        event = MalformedCall(f"{event.name}({event.arguments})", problem)
                    has_calls |= isinstance(event, ToolCall)
                    yield event
        finally:
            if job.outcome is None:
                engine.cancel(job)
        assert job.outcome
        reason = "stop_sequence" if reader.is_stopped else job.outcome.stop_reason
        yield replace(job.outcome, stop_reason="tool_use" if has_calls and reason == "end_turn" else reason)

    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        raise BackendNotConfigured("a chat model does not embed: give the Runtime an embedding_model")

    def close(self) -> None:
        self._lifetime.close()

    async def aclose(self) -> None:
        await to_thread.run_sync(self.close)

    def _prepare(self, request: Request) -> tuple[Job, Reader] | Prompt:
        """Only the prompt, if its grammar must be compiled first."""
        with self._lifetime.use() as loaded:
            prompt = loaded.prompts.build(request)
            try:
                return loaded.prepare(request, prompt, may_compile=False)
            except NotCompiled:
                return prompt

    def _compile(self, request: Request, prompt: Prompt) -> tuple[Job, Reader]:
        with self._lifetime.use() as loaded:
            also_stop_on(self._lifetime.check)
            return loaded.prepare(request, prompt, may_compile=True)
