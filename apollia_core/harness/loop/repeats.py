"""Notices a task that goes round in circles."""

from __future__ import annotations

from collections import deque

_LONGEST_CYCLE = 3


class Repeats:
    def __init__(self) -> None:
        self._latest: deque[object] = deque(maxlen=_LONGEST_CYCLE)
        self._matches = dict.fromkeys(range(1, _LONGEST_CYCLE + 1), 0)  # in a row, by length of cycle

    def add(self, outcome: object) -> int:
        """How many times the latest turns have gone through one short cycle."""
        for cycle, matches in self._matches.items():
            same = len(self._latest) >= cycle and self._latest[-cycle] == outcome
            self._matches[cycle] = matches + 1 if same else 0
        self._latest.append(outcome)
        return 1 + max(matches // cycle for cycle, matches in self._matches.items())
