"""A few fixed threads for work that allocates much and frees it later, such as compiling grammars.

glibc gives each thread an arena that keeps its peak size, so on threads that come and go the process creeps
up to many times that peak. The standard executors would refuse calls once the main thread has ended.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import PriorityQueue, SimpleQueue
from typing import Any, TypeAlias, TypeVar

from apollia_core.machine import release_free_memory

T = TypeVar("T")
_Calls: TypeAlias = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class Workers:
    """The first idle thread takes a call, so the others work only while it is busy.

    Large calls take turns on a further thread, so that only one arena grows to their size.
    """

    def __init__(self, name: str, count: int) -> None:
        self._calls: list[_Calls] = [SimpleQueue() for _ in range(count + 1)]
        self._threads = [threading.Thread(target=_run, args=[c], name=name, daemon=True) for c in self._calls]
        self._idle, self._idle_for_large = PriorityQueue[int](), PriorityQueue[int]()
        for number, thread in enumerate(self._threads):
            thread.start()
            (self._idle if number < count else self._idle_for_large).put(number)

    def call(self, work: Callable[[], T], is_large: bool = False) -> T:
        idle = self._idle_for_large if is_large else self._idle
        number = idle.get()
        try:
            future = Future[T]()
            self._calls[number].put((partial(contextvars.copy_context().run, work), future))
            return future.result()
        finally:
            idle.put(number)
            if number:
                release_free_memory()

    def close(self) -> None:
        for calls, thread in zip(self._calls, self._threads, strict=True):
            calls.put(None)
            thread.join()


def _run(calls: _Calls) -> None:
    for work, future in iter(calls.get, None):
        try:
            future.set_result(work())
        except BaseException as error:  # A panic in Rust is no Exception.
            future.set_exception(error)
        del work, future  # An idle thread holds on to no request.
