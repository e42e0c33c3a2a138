"""Runs an encoder on one thread, for callers on any thread or event loop.

Calls take turns to add a window to the next batch, so they share batches and a large call stalls no other.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypedDict, Unpack

import anyio
import numpy as np
from numpy.typing import NDArray

from apollia_core.errors import BackendError
from apollia_core.libllama.lifetime import Lifetime
from apollia_core.machine import default_threads
from apollia_core.models import resolve
from apollia_core.streaming.waking import waker

if TYPE_CHECKING:
    from apollia_core.embedding.model import EncoderModel

Floats = NDArray[np.float32]

_IDLE_SECONDS = 1  # Then the thread ends, and the next call starts another.


class Options(TypedDict, total=False):
    threads: int | None
    gpu_layers: int | None
    compute_lock: threading.Lock | None  # Held around each batch, to share cores with chat.
    own_kernels: bool


class Window(NamedTuple):
    row: int
    tokens: list[int]
    weight: int


class Job(Protocol):
    """What a call computes. Its methods run on the worker's thread."""

    def windows(self, model: EncoderModel) -> Iterator[Window]: ...

    def add(self, window: Window, output: Floats) -> None: ...


class _Call:
    """Only the worker touches it until `finish`, apart from `abandoned`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.tokens = 0
        self.abandoned = False
        self.error: BaseException | None = None
        self.done = anyio.Event()
        self._wake = waker(self.done)
        self.next_window: Window | None = None
        self._windows: Iterator[Window] | None = None

    def begin(self, model: EncoderModel) -> None:
        if self._windows is None:
            self._windows = self.job.windows(model)
            self.advance()

    def advance(self) -> None:
        try:
            self.next_window = next(self._windows or iter(()), None)
        except ValueError as error:  # A text that cannot be read fails its own call, not the batch.
            self.next_window, self.error = None, error

    def finish(self, error: BaseException | None = None) -> None:
        self.error = error or self.error
        self._wake()


class Worker:
    """Loads its model on first use. `ranks` says whether that is a cross-encoder or an embedder."""

    def __init__(self, model_ref: str | os.PathLike[str], *, ranks: bool, **options: Unpack[Options]) -> None:
        reference = os.fspath(model_ref)
        # Absolute, because a memory store records it and may be reopened from another folder.
        local = os.path.exists(reference) or os.path.isdir(reference.rpartition(":")[0])
        self.reference = os.path.abspath(reference) if local else reference
        self.batches = 0
        self.lifetime: Lifetime[EncoderModel] = Lifetime(self._load)
        self._ranks, self._options = ranks, options
        self._compute_lock = options.get("compute_lock") or nullcontext()
        self._path: Path | None = None
        self._arrivals: list[_Call] = []
        self._changed = threading.Condition()  # Guards `_arrivals` and `_thread`.
        self._thread: threading.Thread | None = None

    async def run(self, job: Job) -> int:
        """Returns how many tokens the model read."""
        self.lifetime.claim()
        call = _Call(job)
        with self._changed:
            self.lifetime.check()
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="apollia-embedder", daemon=True)
                thread.start()
                self._thread = thread
            self._arrivals.append(call)
            self._changed.notify()
        try:
            await call.done.wait()
        finally:
            call.abandoned = True
        if call.error:
            raise call.error
        return call.tokens

    def model(self) -> AbstractContextManager[EncoderModel]:
        self.lifetime.claim()
        if not self.lifetime.loaded:
            self._path = resolve(self.reference)  # Before `use`, so that closing waits for no download.
        return self.lifetime.use()

    def close(self) -> None:
        """Wait for the batch under way, fail the calls that remain, and free the model."""
        self.lifetime.close()
        if self.lifetime.closed and (thread := self._thread):  # Not in a forked child, where it does nothing.
            with self._changed:
                self._changed.notify()
            if self.lifetime.loaded:  # With no model the thread may be downloading, and ends after that.
                thread.join()

    def _load(self) -> EncoderModel:
        from apollia_core.embedding.model import EncoderModel  # Imports llama.cpp.

        assert self._path
        return EncoderModel(
            self._path,
            ranks=self._ranks,
            threads=self._options.get("threads") or default_threads(),
            gpu_layers=self._options.get("gpu_layers"),
            own_kernels=self._options.get("own_kernels", True),
        )

    def _work(self) -> None:
        calls: deque[_Call] = deque()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: calls or self._arrivals or self.lifetime.closed, _IDLE_SECONDS)
                calls.extend(self._arrivals)
                self._arrivals.clear()
                if not calls:
                    self._thread = None
                    return
            self._step(calls)

    def _step(self, calls: deque[_Call]) -> None:
        served: set[_Call] = set()
        try:
            with self.model() as model:
                self._run_batch(model, calls, served)
        except BaseException as error:  # Whatever it is, a caller must not be left waiting.
            # A batch's failure belongs to the calls in it; a failure to load, to all.
            for call in served or calls:
                call.finish(error if isinstance(error, Exception) else BackendError(repr(error)))
            unharmed = [call for call in calls if call.error is None]
            calls.clear()
            calls.extend(unharmed)
        else:
            for call in served:
                if call.next_window is None:
                    call.finish()

    def _run_batch(self, model: EncoderModel, calls: deque[_Call], served: set[_Call]) -> None:
        """Evaluate one batch. A call leaves `calls` with its last window; `served` gets all that it saw."""
        batch: list[tuple[_Call, Window]] = []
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
                outputs = model.encoder.encode([window.tokens for _, window in batch])
            self.batches += 1
            if not np.isfinite(outputs).all():
                raise BackendError(f"{self.reference} returned NaN or infinity: its file may be damaged")
            for (call, window), output in zip(batch, outputs, strict=True):
                call.job.add(window, output)
                call.tokens += len(window.tokens)


def checked_texts(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        raise ValueError(f"expected a list of texts, got one {type(texts).__name__}")
    listed = list(texts)
    for position, text in enumerate(listed):
        if not isinstance(text, str):
            raise ValueError(f"text {position} must be a str, got {type(text).__name__}")
    return listed
