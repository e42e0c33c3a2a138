"""A cache for functions of a caller's text, bounded in characters and not only in entries."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_PATTERN_WEIGHT = 2000  # characters
_TIERS = ((1 << 12, 1024), (1 << 15, 128), (1 << 18, 16))  # the longest text, and how many are kept


def weight(text: str) -> int:
    """What is compiled from a pattern is far larger than its text."""
    return len(text) + _PATTERN_WEIGHT * text.count('"pattern')


def cached_by_size(function: Callable[[str], T]) -> Callable[[str], T]:
    """Each tier holds 4 Mi characters. Of longer texts only the latest is kept."""
    tiers = [(longest, functools.lru_cache(count)(function)) for longest, count in _TIERS]
    latest = functools.lru_cache(1)(function)

    @functools.wraps(function)
    def cached(text: str) -> T:
        size = weight(text)
        for longest, tier in tiers:
            if size <= longest:
                return tier(text)
        return latest(text)

    return cached
