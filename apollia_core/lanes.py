"""Threads for each kind of blocking work, so that one kind cannot starve another.

anyio's default threads serve the whole process, the host's own work included.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakKeyDictionary

import anyio
from anyio import to_thread
from anyio.lowlevel import RunVar

from apollia_core.errors import ApolliaError

T = TypeVar("T")


@dataclass(slots=True)
class _Call:
    queued_at: float
    abandoned: bool = False
    check: Callable[[], None] | None = None


_call: ContextVar[_Call | None] = ContextVar("lane_call", default=None)
_limiters: RunVar[WeakKeyDictionary[Lane, anyio.CapacityLimiter]] = RunVar("lane_limiters")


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
    if call and call.check:
        call.check()


def also_stop_on(check: Callable[[], None]) -> None:
    """Have `stop_if_cancelled` call this too, for the rest of the work on this thread."""
    if call := _call.get():
        call.check = check
