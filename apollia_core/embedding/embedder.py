"""Embeds text on one thread, for callers on any thread or event loop.

Calls take turns to add a window to the next batch, so they share batches and a large call stalls no other.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import anyio
import numpy as np
from numpy.typing import NDArray

from apollia_core.libllama.lifetime import Lifetime
from apollia_core.machine import default_threads
from apollia_core.models import resolve
from apollia_core.streaming.waking import waker

if TYPE_CHECKING:
    from apollia_core.embedding.model import EmbeddingModel

Kind = Literal["query", "document"]


class _Window(NamedTuple):
    row: int
    tokens: list[int]
    weight: int


class _Call:
    """One `embed` call. Only the worker touches it until `finish`, apart from `abandoned`."""

    def __init__(self, texts: list[str], kind: Kind) -> None:
        self.texts = texts
        self.kind = kind
        self.tokens = 0
        self.abandoned = False
        self.error: BaseException | None = None
        self.done = anyio.Event()
        self._wake = waker(self.done)
        self.next_window: _Window | None = None
        self._windows: Iterator[_Window] | None = None

    def begin(self, model: EmbeddingModel) -> None:
        if self._windows is None:
            self.vectors = np.zeros((len(self.texts), model.encoder.dimensions), np.float32)
            self._weights = np.zeros((len(self.texts), 1), np.float32)
            self._normalise = model.normalise
            self._windows = (
                _Window(row, tokens, weight)
                for row, text in enumerate(self.texts)
                for tokens, weight in model.windows(text, self.kind)
            )
            self.advance()

    def advance(self) -> None:
        self.next_window = next(self._windows or iter(()), None)

    def add(self, window: _Window, vector: NDArray[np.float32]) -> None:
        self.vectors[window.row] += window.weight * vector
        self._weights[window.row] += window.weight
        self.tokens += len(window.tokens)

    def finish(self, error: BaseException | None = None) -> None:
        self.error = error
        if error is None:
            lengths = np.linalg.norm(self.vectors, axis=1, keepdims=True)
            self.vectors /= lengths if self._normalise else self._weights
        self._wake()


class Embedder:
    """Loads its model on first use. `compute_lock` is held around each batch, to share cores with chat."""

    def __init__(
        self,
        model_ref: str | os.PathLike[str],
        *,
        threads: int | None = None,
        gpu_layers: int | None = None,
        compute_lock: threading.Lock | None = None,
        own_kernels: bool = True,
    ) -> None:
        reference = os.fspath(model_ref)
        # Absolute, because a memory store records it and may be reopened from another folder.
        local = os.path.exists(reference) or os.path.isdir(reference.rpartition(":")[0])
        self._reference = os.path.abspath(reference) if local else reference
        self._threads = threads
        self._gpu_layers = gpu_layers
        self._own_kernels = own_kernels
        self._compute_lock = compute_lock or nullcontext()
        self._path: Path | None = None
        self._lifetime: Lifetime[EmbeddingModel] = Lifetime(self._load)
        self._arrivals: list[_Call] = []
        self._changed = threading.Condition()  # Guards `_arrivals` and `_worker`.
        self._worker: threading.Thread | None = None
        self.batches = 0

    @property
    def identity(self) -> dict[str, str]:
        """What decides the vectors. Blocks while the model loads."""
        with self._model() as model:
            return {
                "model": self._reference,
                "pooling": model.encoder.pooling,
                "query_prefix": model.prefixes["query"],
                "document_prefix": model.prefixes["document"],
            }

    async def embed(self, texts: Iterable[str], *, kind: Kind = "document") -> NDArray[np.float32]:
        """One row for each text. A long text is the mean of its windows, weighted by their tokens."""
        return (await self.embed_counted(texts, kind=kind))[0]

    async def embed_counted(
        self, texts: Iterable[str], *, kind: Kind = "document"
    ) -> tuple[NDArray[np.float32], int]:
        """`embed`, and how many tokens the model read."""
        if isinstance(texts, str):
            raise ValueError("expected a list of texts, got one str")
        texts = list(texts)
        for position, text in enumerate(texts):
            if not isinstance(text, str):
                raise ValueError(f"text {position} must be a str, got {type(text).__name__}")
        if kind not in ("query", "document"):
            raise ValueError(f"kind must be 'query' or 'document', got {kind!r}")

        self._lifetime.claim()
        call = _Call(texts, kind)
        with self._changed:
            self._lifetime.check()
            if self._worker is None:
                self._worker = threading.Thread(target=self._work, name="apollia-embedder", daemon=True)
                self._worker.start()
            self._arrivals.append(call)
            self._changed.notify()
        try:
            await call.done.wait()
        finally:
            call.abandoned = True
        if call.error:
            raise call.error
        return call.vectors, call.tokens

    def close(self) -> None:
        """Wait for the batch under way, fail the calls that remain, and free the model."""
        self._lifetime.close()
        if self._lifetime.closed and self._worker:  # Not in a forked child, where it does nothing.
            with self._changed:
                self._changed.notify()
            if self._lifetime.loaded:  # With no model the worker may be downloading, and ends after that.
                self._worker.join()

    def _model(self) -> AbstractContextManager[EmbeddingModel]:
        self._lifetime.claim()
        if not self._lifetime.loaded:
            self._path = resolve(self._reference)  # Before `use`, so that closing waits for no download.
        return self._lifetime.use()

    def _load(self) -> EmbeddingModel:
        from apollia_core.embedding.model import EmbeddingModel  # Imports llama.cpp.

        assert self._path
        threads = self._threads or default_threads()
        return EmbeddingModel(
            self._path, threads=threads, gpu_layers=self._gpu_layers, own_kernels=self._own_kernels
        )

    def _work(self) -> None:
        calls: deque[_Call] = deque()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: calls or self._arrivals or self._lifetime.closed)
                calls.extend(self._arrivals)
                self._arrivals.clear()
                if not calls:
                    return
            self._step(calls)

    def _step(self, calls: deque[_Call]) -> None:
        served: set[_Call] = set()
        try:
            with self._model() as model:
                self._run_batch(model, calls, served)
        except Exception as error:
            # A batch's failure belongs to the calls in it; a failure to load, to all.
            for call in served or calls:
                call.finish(error)
            unharmed = [call for call in calls if call.error is None]
            calls.clear()
            calls.extend(unharmed)
        else:
            for call in served:
                if call.next_window is None:
                    call.finish()

    def _run_batch(self, model: EmbeddingModel, calls: deque[_Call], served: set[_Call]) -> None:
        """Evaluate one batch. A call leaves `calls` with its last window; `served` gets all that it saw."""
        batch: list[tuple[_Call, _Window]] = []
        room = model.batch_tokens
        while calls and len(batch) < model.encoder.MAX_SEQUENCES:
            call = calls[0]
            if not call.abandoned:
                served.add(call)
                call.begin(model)
                if window := call.next_window:
                    room -= len(window.tokens)
                    if batch and room < 0:
                        break
                    batch.append((call, window))
                    call.advance()
            calls.popleft()
            if call.next_window and not call.abandoned:
                calls.append(call)
        if batch:
            with self._compute_lock:
                vectors = model.encoder.encode([window.tokens for _, window in batch])
            self.batches += 1
            if model.normalise:  # So that a window counts for its tokens alone, not for its length.
                vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
            for (call, window), vector in zip(batch, vectors, strict=True):
                call.add(window, vector)
