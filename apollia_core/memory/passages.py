"""Cuts a document into overlapping passages, at the strongest break near each limit."""

from __future__ import annotations

import re
from collections.abc import Iterator

_BREAKS = [re.compile(pattern) for pattern in (r"\n[^\S\n]*\n", r"[.!?…]\s|[。！？]", r"\n", r"\s")]
_TEXT = re.compile(r"\S")


def spans(text: str, size: int, overlap: int) -> Iterator[tuple[int, int]]:
    """Each passage's start and end. Together they hold all of the text but white space."""
    if not isinstance(size, int) or not isinstance(overlap, int) or not 0 <= 2 * overlap <= size or size < 1:
        raise ValueError(
            f"size must be positive, and overlap at most half of it; got {size!r} and {overlap!r}"
        )
    start = end = 0
    while (new := _TEXT.search(text, end)) and (first := _TEXT.search(text, start)):
        start = first.start() if new.start() < first.start() + size else new.start()
        end = start + size
        if end < len(text):
            ends = _breaks(text, max(start + size * 2 // 3, new.start()), end)
            end = ends[-1] if ends else end
        end = start + len(text[start:end].rstrip())
        yield start, end
        earliest = max(end - overlap, start + 1)
        start = next(iter(_breaks(text, earliest, end)), earliest)


def _breaks(text: str, start: int, end: int) -> list[int]:
    """The places of the strongest kind of break that there is."""
    for pattern in _BREAKS:
        if places := [match.end() for match in pattern.finditer(text, start, end)]:
            return places
    return []
