"""Limits on what one context may spend, and the meter that enforces them."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, fields

from apollia_core.errors import BudgetExceeded
from apollia_core.types import NO_USAGE, Usage


@dataclass(frozen=True, slots=True)
class Budget:
    """Limits; None is no limit. A step is one call to a model. One `Budget` can serve many contexts."""

    max_steps: int | None = None
    max_tool_calls: int | None = None
    wall_clock_secs: float | None = None
    max_total_tokens: int | None = None
    max_cost_usd: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            limit = getattr(self, field.name)
            if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
                raise ValueError(f"{field.name} must be a number of at least 0, or None; got {limit!r}")


class BudgetMeter:
    """What one context has spent. Each `*_remaining` stops at 0, and is None where there is no limit."""

    def __init__(self, budget: Budget | None = None) -> None:
        self.limits = budget or Budget()
        self.steps = 0
        self.tool_calls = 0
        self.usage = NO_USAGE
        self._started = time.monotonic()
        self._lock = threading.Lock()

    @property
    def steps_remaining(self) -> int | None:
        return _remaining(self.limits.max_steps, self.steps)

    @property
    def tool_calls_remaining(self) -> int | None:
        return _remaining(self.limits.max_tool_calls, self.tool_calls)

    @property
    def tokens_remaining(self) -> int | None:
        used = self.usage.prompt_tokens + self.usage.completion_tokens
        return _remaining(self.limits.max_total_tokens, used)

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def wall_clock_remaining(self) -> float | None:
        limit = self.limits.wall_clock_secs
        return None if limit is None else max(0.0, limit - self.elapsed_seconds)

    def check(self) -> None:
        """Raise if time, tokens or money have run out. Cheap enough to call for each streamed token."""
        limits = self.limits
        if limits.wall_clock_secs is not None and self.wall_clock_remaining == 0:
            raise self.spent("wall_clock_secs")
        if limits.max_total_tokens is not None and self.tokens_remaining == 0:
            raise self.spent("max_total_tokens")
        if limits.max_cost_usd is not None:
            cost = self.usage.cost_usd
            if cost is None:
                raise BudgetExceeded("max_cost_usd cannot be enforced: a model with no known price was used")
            if cost > 0 and cost >= limits.max_cost_usd:  # A limit of 0 still allows free models.
                raise self.spent("max_cost_usd")

    def begin_step(self) -> None:
        """Count a call to a model, or refuse it."""
        self.check()
        with self._lock:
            if self.steps_remaining == 0:
                raise self.spent("max_steps")
            self.steps += 1

    def begin_tool_call(self) -> None:
        """Count a call to a tool, or refuse it."""
        self.check()
        with self._lock:
            if self.tool_calls_remaining == 0:
                raise self.spent("max_tool_calls")
            self.tool_calls += 1

    def charge(self, usage: Usage) -> None:
        """Record a reply's usage. It never raises, so a reply that is paid for is not lost."""
        with self._lock:
            self.usage += usage

    def spent(self, limit: str) -> BudgetExceeded:
        return BudgetExceeded(f"budget exhausted: {limit}={getattr(self.limits, limit)} reached")


def _remaining(limit: int | None, used: int) -> int | None:
    return None if limit is None else max(0, limit - used)
