"""The backend for a model that runs in this process."""

from __future__ import annotations

import secrets
import threading
import weakref
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from functools import partial
from os import PathLike

import numpy as np
from anyio import to_thread
from numpy.typing import NDArray

from apollia_core.backends.pricing import FREE
from apollia_core.engine.job import Job
from apollia_core.engine.loading import LoadedModel, Settings
from apollia_core.errors import BackendNotConfigured
from apollia_core.grammar.compiler import check_call
from apollia_core.libllama.lifetime import Lifetime
from apollia_core.prompting.builder import Prompt
from apollia_core.toolcalls import Dialect, Event, ToolCallParser
from apollia_core.types import (
    Finished,
    MalformedCall,
    Optimisations,
    ReasoningDelta,
    ReplyEvent,
    Request,
    Stats,
    StopReason,
    TextDelta,
    ToolCall,
    Usage,
)

_ALL_OPTIMISATIONS = Optimisations()


class Local:
    """Usable from any thread and event loop at once. The model loads on `load()` or on first use."""

    price = FREE

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        context_length: int | None = None,
        cache_tokens: int | None = None,
        threads: int | None = None,
        gpu_layers: int | None = None,
        prefix_cache_dir: str | PathLike[str] | None = None,
        dialect: str | Dialect | None = None,
        optimisations: Optimisations = _ALL_OPTIMISATIONS,
        compute_lock: threading.Lock | None = None,
    ) -> None:
        self._settings = Settings(
            model=model,
            context_length=context_length,
            cache_tokens=cache_tokens,
            threads=threads,
            gpu_layers=gpu_layers,
            prefix_cache_dir=prefix_cache_dir,
            dialect=dialect,
            optimisations=optimisations,
            compute_lock=compute_lock or threading.Lock(),
        )
        self._lifetime = Lifetime(partial(LoadedModel, self._settings))
        weakref.finalize(self, self._lifetime.abandon).atexit = False

    @property
    def context_length(self) -> int | None:
        loaded = self._lifetime.loaded
        return loaded.context_length if loaded else self._settings.context_length

    def load(self) -> None:
        with self._lifetime.use():
            pass

    def stats(self) -> Stats:
        loaded = self._lifetime.loaded
        return loaded.engine.stats() if loaded else Stats()

    async def generate(self, request: Request) -> AsyncGenerator[ReplyEvent, None]:
        self._lifetime.check()
        prompt, job = await to_thread.run_sync(self._prepare, request, abandon_on_cancel=True)
        parser = ToolCallParser(prompt.dialect, request.tools, reasoning_open=prompt.reasoning_open)
        reply = _Reply(request)
        with self._lifetime.use() as loaded:
            engine = loaded.engine
            engine.submit(job)
        try:
            async for text in job.stream:
                for event in reply.translate(parser.feed(text)):
                    yield event
        finally:
            if job.stop_reason is None:
                engine.cancel(job)
        for event in reply.translate(parser.close()):
            yield event
        # A stop string ends the stream before the engine has noted it on the job.
        reason: StopReason = "stop_sequence" if job.stream.stopped_by else job.stop_reason or "end_turn"
        usage = Usage(job.prompt_length, job.reply_length, job.cached_tokens or 0)
        yield Finished("tool_use" if reply.has_calls and reason == "end_turn" else reason, usage)

    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        raise BackendNotConfigured("a chat model does not embed: give the Runtime an embedding_model")

    def close(self) -> None:
        self._lifetime.close()

    async def aclose(self) -> None:
        await to_thread.run_sync(self.close)

    def _prepare(self, request: Request) -> tuple[Prompt, Job]:
        with self._lifetime.use() as loaded:
            return loaded.prepare(request)


class _Reply:
    """Turns the parser's events into the ones that every backend yields."""

    def __init__(self, request: Request) -> None:
        self.has_calls = False
        self._tools = request.tools
        self._follows_markup = False

    def translate(self, events: Iterable[Event]) -> Iterator[ReplyEvent]:
        for event in events:
            if event.kind == "text":
                # The line breaks after a block belong to its markup.
                if text := event.text.lstrip("\n") if self._follows_markup else event.text:
                    self._follows_markup = False
                    yield TextDelta(text)
                continue
            self._follows_markup = True
            if event.kind == "reasoning":
                yield ReasoningDelta(event.text)
            elif event.kind == "malformed":
                yield MalformedCall(event.text, event.reason)
            elif event.kind == "call":
                call = ToolCall(f"call_{secrets.token_hex(8)}", event.name, event.arguments)
                if problem := check_call(call, self._tools):
                    yield MalformedCall(f"{call.name}({call.arguments})", problem)
                else:
                    self.has_calls = True
                    yield call
