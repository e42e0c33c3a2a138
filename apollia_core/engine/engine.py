"""The thread that drives one llama.cpp context for callers on any thread or event loop."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

from apollia_core.engine.cache.interface import KvCache
from apollia_core.engine.drafting import Drafter
from apollia_core.engine.job import Job
from apollia_core.engine.scheduler import Scheduler, as_ours
from apollia_core.engine.seeing import Sight
from apollia_core.errors import BackendError, ModelLoadError
from apollia_core.libllama.context import Context
from apollia_core.libllama.lifetime import closed_error
from apollia_core.prompting.pictures import Picture
from apollia_core.types import Stats

logger = logging.getLogger("apollia_core.engine")


class Engine:
    """Callers post commands, which the thread runs between passes. With no work it sleeps on the queue."""

    def __init__(
        self, context: Context, cache: KvCache, drafter: Drafter, sight: Sight | None = None
    ) -> None:
        self._sight = sight
        self._stats = Stats(cache_tokens=context.capacity, threads=context.threads, kernels=context.kernels)
        self._kernel_shares = context.kernel_shares
        self._scheduler = Scheduler(context, cache, drafter, self._stats, self._resume, self._encode)
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="apollia-engine", daemon=True)
        self._thread.start()

    def stats(self) -> Stats:
        ours, others = self._kernel_shares()
        images = self._sight.encoded if self._sight else 0
        return replace(self._stats, kernel_share=ours, kernel_fallbacks=others, encoded_images=images)

    def submit(self, job: Job) -> None:
        self._commands.put(partial(self._scheduler.add, job))

    def cancel(self, job: Job) -> None:
        self._commands.put(partial(self._scheduler.remove, job))

    def close(self) -> None:
        """Fail what was submitted and has not finished, and wait for the pass under way."""
        self._commands.put(None)
        self._thread.join()

    def _resume(self, job: Job, error: BaseException | None = None) -> None:
        scheduler = self._scheduler
        self._commands.put(
            partial(scheduler.remove, job, as_ours(error)) if error else partial(scheduler.resume, job)
        )

    def _encode(self, job: Job, picture: Picture) -> None:
        assert self._sight
        self._sight.encode(job, picture, self._resume)

    def _run(self) -> None:
        try:
            self._serve()
        except BaseException as error:  # Even emptying the cache has failed.
            logger.exception("the engine has stopped")
            self._scheduler.refuse_all(partial(BackendError, f"the engine has stopped: {error!r}"))
            for command in iter(self._commands.get, None):
                with suppress(BaseException):
                    command()

    def _serve(self) -> None:
        scheduler = self._scheduler
        while True:
            try:
                if scheduler.has_work and self._commands.empty():
                    scheduler.step()
                elif command := self._commands.get():
                    command()
                    del command  # An idle engine holds on to no request.
                else:
                    break
            except ModelLoadError as error:
                scheduler.fail(partial(ModelLoadError, str(error)), waiting_too=True)
            except BaseException as error:  # A panic in Rust is no Exception.
                logger.exception("a pass failed")
                # Only llama.cpp's refusal of a batch is known to leave the queue sound.
                is_contained = isinstance(error, BackendError)
                scheduler.fail(
                    partial(BackendError, f"inference failed: {error}"), waiting_too=not is_contained
                )
        scheduler.refuse_all(closed_error)
