"""One thread for work that allocates much and frees it later, such as compiling grammars.

glibc gives each thread an arena that keeps its peak size, so on a pool of threads the process creeps up
to many times that peak. The standard executors would refuse calls once the main thread has ended.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from apollia_core.machine import release_free_memory

T = TypeVar("T")


class Worker:
    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._busy = threading.Lock()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def call(self, work: Callable[[], T]) -> T:
        """If the thread is busy, the work runs on the caller's: it must not wait behind slow work."""
        if not self._busy.acquire(blocking=False):
            try:
                return work()
            finally:
                release_free_memory()
        try:
            future = Future[T]()
            self._calls.put((partial(contextvars.copy_context().run, work), future))
            return future.result()
        finally:
            self._busy.release()

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _run(self) -> None:
        for work, future in iter(self._calls.get, None):
            try:
                future.set_result(work())
            except BaseException as error:  # A panic in Rust is no Exception.
                future.set_exception(error)
            del work, future  # An idle thread holds on to no request.
