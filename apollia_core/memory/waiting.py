"""A lock that any event loop can take."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from apollia_core.streaming.waking import waker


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
