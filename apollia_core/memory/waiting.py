"""How the store waits: on threads of its own, and with locks that any event loop can take.

anyio's default threads serve the whole process. A store that is locked, or is building an index, must not
use them up, so each kind of work on each store has its own small allowance.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakKeyDictionary

import anyio
from anyio import to_thread
from anyio.lowlevel import RunVar

from apollia_core.errors import ApolliaError
from apollia_core.streaming.waking import waker

T = TypeVar("T")


@dataclass(slots=True)
class _Call:
    queued_at: float
    abandoned: bool = False


_call: ContextVar[_Call | None] = ContextVar("memory_call", default=None)
_limiters: RunVar[WeakKeyDictionary[Lane, anyio.CapacityLimiter]] = RunVar("memory_limiters")


class Lane:
    """Runs blocking work on at most `threads` threads for each event loop. Cancelling does not wait."""

    def __init__(self, threads: int) -> None:
        self._threads = threads

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        if (limiters := _limiters.get(None)) is None:
            _limiters.set(limiters := WeakKeyDictionary())
        if (limiter := limiters.get(self)) is None:
            limiter = limiters[self] = anyio.CapacityLimiter(self._threads)
        token = _call.set(call := _Call(time.monotonic()))
        try:
            return await to_thread.run_sync(work, *arguments, abandon_on_cancel=True, limiter=limiter)
        finally:
            call.abandoned = True  # anyio's `check_cancelled` does not see asyncio's own cancellation.
            _call.reset(token)


def queued_at() -> float:
    """When the work on this thread was asked for, by `time.monotonic`."""
    call = _call.get()
    return call.queued_at if call else time.monotonic()


def stop_if_cancelled() -> None:
    """For long work in a lane."""
    if (call := _call.get()) and call.abandoned:
        raise ApolliaError("the call was cancelled")


class SharedLock:
    """An async lock for tasks on any thread and event loop. `anyio.Lock` belongs to one loop."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._queue: deque[Callable[[], None]] = deque()  # The first holds the lock.

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        wake = waker(turn := anyio.Event())
        with self._guard:
            self._queue.append(wake)
            must_wait = len(self._queue) > 1
        try:
            if must_wait:
                await turn.wait()
            yield
        finally:
            with self._guard:
                was_first = self._queue[0] is wake
                self._queue.remove(wake)
                if was_first and self._queue:
                    self._queue[0]()
