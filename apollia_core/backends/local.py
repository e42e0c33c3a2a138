"""The backend for a model that runs in this process."""

from __future__ import annotations

import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import TypeVar

import numpy as np
from anyio import to_thread
from numpy.typing import NDArray

from apollia_core.backends.base import FEATURES
from apollia_core.backends.pricing import FREE
from apollia_core.engine.job import Job
from apollia_core.engine.loading import COMPILING_THREADS, LoadedModel
from apollia_core.engine.logprobs import shares
from apollia_core.engine.reading import Reader
from apollia_core.engine.settings import Settings
from apollia_core.errors import BackendNotConfigured
from apollia_core.grammar.compiler import NotCompiled
from apollia_core.lanes import Lane, also_stop_on
from apollia_core.libllama.lifetime import Lifetime
from apollia_core.prompting.builder import Prompt
from apollia_core.schemas.validation import check_call
from apollia_core.types import (
    Finished,
    LogprobsDelta,
    MalformedCall,
    PromptPreview,
    ReplyEvent,
    Request,
    Stats,
    TextDelta,
    TokenLogprob,
    ToolCall,
    Usage,
)

T = TypeVar("T")

_SCORED_AT_ONCE = 64  # Each holds a copy of the prompt.


class Local:
    """Usable from any thread and event loop at once. The model loads on `load()` or on first use."""

    provider = "llama.cpp"
    price = FREE
    features = FEATURES

    def __init__(self, model: str | PathLike[str], settings: Settings, compute_lock: threading.Lock) -> None:
        self._settings = settings
        self.model = Path(model).stem if fspath(model).endswith(".gguf") else fspath(model)
        self._lifetime = Lifetime(partial(LoadedModel, model, settings, compute_lock))
        self._prompting, self._inspecting, self._compiling = Lane(16), Lane(8), Lane(COMPILING_THREADS)
        weakref.finalize(self, self._lifetime.abandon).atexit = False

    @property
    def context_length(self) -> int | None:
        loaded = self._lifetime.loaded
        return loaded.context_length if loaded else self._settings.get("context_length")

    @property
    def takes_images(self) -> bool:
        return bool(self._lifetime.loaded and self._lifetime.loaded.sight)

    def load(self) -> None:
        with self._lifetime.use():
            pass

    def stats(self) -> Stats:
        loaded = self._lifetime.loaded
        return loaded.engine.stats() if loaded else Stats()

    async def generate(self, request: Request) -> AsyncGenerator[ReplyEvent, None]:
        self._lifetime.check()
        if request.choice_probabilities:
            for event in await self._choose(request):
                yield event
            return
        prepared = await self._prompting.run(self._prepare, request)
        if isinstance(prepared, Prompt):
            prepared = await self._compiling.run(self._compile, request, prepared)
        job, reader = prepared
        has_calls = False
        text: str | None = ""
        with self._submitted([job]):
            while text is not None:
                text = await anext(job.stream, None)
                if job.logprobs and (tokens := job.logprobs.take()):
                    yield LogprobsDelta(tokens)
                for event in reader.close() if text is None else reader.feed(text):
                    if isinstance(event, ToolCall) and (problem := check_call(event, request.tools)):
                        event = MalformedCall(f"{event.name}({event.arguments})", problem)
                    has_calls |= isinstance(event, ToolCall)
                    yield event
        assert job.outcome
        reason = "stop_sequence" if reader.is_stopped else job.outcome.stop_reason
        reason = "tool_use" if has_calls and reason == "end_turn" else reason
        yield replace(job.outcome, stop_reason=reason, stop_sequence=reader.stopped_by)

    async def preview(self, request: Request) -> PromptPreview:
        return await self._with_model(lambda loaded: loaded.prompts.preview(request))

    async def count_tokens(self, request: Request) -> int:
        return len((await self.preview(request)).tokens)

    async def tokenize(self, text: str, special: bool, add_bos: bool) -> list[int]:
        return await self._with_model(lambda loaded: loaded.prompts.tokenize(text, special, add_bos))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return await self._with_model(lambda loaded: loaded.vocabulary.detokenize(tokens))

    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        raise BackendNotConfigured("a chat model does not embed: give the Runtime an embedding_model")

    def close(self) -> None:
        self._lifetime.close()

    async def aclose(self) -> None:
        await to_thread.run_sync(self.close)

    @contextmanager
    def _submitted(self, jobs: Sequence[Job]) -> Iterator[None]:
        with self._lifetime.use() as loaded:
            engine = loaded.engine
            for job in jobs:
                engine.submit(job)
        try:
            yield
        finally:
            for job in jobs:
                if job.outcome is None:
                    engine.cancel(job)

    async def _with_model(self, work: Callable[[LoadedModel], T]) -> T:
        def run() -> T:
            with self._lifetime.use() as loaded:
                return work(loaded)

        self._lifetime.check()
        return await self._inspecting.run(run)

    async def _choose(self, request: Request) -> list[ReplyEvent]:
        """Each choice is a job of its own, and they share the prompt through the cache."""
        assert request.pattern
        prompt = await self._with_model(lambda loaded: loaded.prompts.build(request))
        scored: dict[str, list[TokenLogprob]] = {}
        cached = len(prompt.tokens)
        for start in range(0, len(request.pattern.choices), _SCORED_AT_ONCE):
            choices = request.pattern.choices[start : start + _SCORED_AT_ONCE]
            jobs = await self._with_model(
                partial(LoadedModel.scoring, request=request, prompt=prompt, replies=choices)
            )
            with self._submitted(jobs):
                for choice, job in zip(choices, jobs, strict=True):
                    async for _ in job.stream:
                        pass
                    assert job.logprobs
                    scored[choice], cached = job.logprobs.take(), min(cached, job.cached_tokens or 0)
        probabilities = shares(scored)
        usage = Usage(len(prompt.tokens), sum(map(len, scored.values())), cached, cost_usd=0.0)
        best = max(probabilities, key=probabilities.__getitem__)
        return [TextDelta(best), Finished("end_turn", usage, probabilities=probabilities)]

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
