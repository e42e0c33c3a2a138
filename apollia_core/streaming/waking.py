"""Wakes tasks from another thread, with one system call per event loop however many are woken together."""

from __future__ import annotations

import asyncio
import functools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
from anyio.lowlevel import RunVar, current_token


class _Doorbell:
    def __init__(self) -> None:
        # anyio's own way in from a thread blocks until the loop has answered.
        loop: Any = current_token().native_token
        self._call_soon = (
            loop.call_soon_threadsafe if isinstance(loop, asyncio.AbstractEventLoop) else loop.run_sync_soon
        )
        self._events: deque[anyio.Event] = deque()
        self._rung = False

    def ring(self, event: anyio.Event) -> None:
        self._events.append(event)
        if not self._rung:
            self._rung = True
            with suppress(RuntimeError):  # The loop has ended, and its tasks with it.
                self._call_soon(self._answer)

    def _answer(self) -> None:
        self._rung = False
        while self._events:
            self._events.popleft().set()


_doorbell: RunVar[_Doorbell] = RunVar("doorbell")


def waker(event: anyio.Event) -> Callable[[], None]:
    """Call this on the event's loop. The result sets the event from any thread."""
    doorbell = _doorbell.get(None)
    if doorbell is None:
        _doorbell.set(doorbell := _Doorbell())
    return functools.partial(doorbell.ring, event)
