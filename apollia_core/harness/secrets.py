"""`ctx.secrets`: the values that an agent declared, and no others."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

_SHORTEST_REDACTED = 6  # Shorter values, such as "1" or "true", turn up in ordinary text.


class Secrets:
    """Takes names, read from the environment as written or in capitals, or a mapping of names to values."""

    def __init__(self, declared: Iterable[str] | Mapping[str, str] = ()) -> None:
        if isinstance(declared, str):
            raise ValueError("secrets must be a list of names or a mapping, not one string")
        self._declared: dict[str, str | None] = (
            dict(declared) if isinstance(declared, Mapping) else dict.fromkeys(declared)
        )

    def get(self, key: str) -> str | None:
        """The value, or None if it is not set or was not declared."""
        if key not in self._declared:
            return None
        return self._declared[key] or os.environ.get(key) or os.environ.get(key.upper()) or None

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def list_names(self) -> list[str]:
        return list(self._declared)

    def redact(self, text: str) -> str:
        """`text` without any declared value."""
        return redact(text, filter(None, map(self.get, self._declared)))

    def __repr__(self) -> str:
        return f"Secrets({self.list_names()})"


def redact(text: str, values: Iterable[str]) -> str:
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= _SHORTEST_REDACTED:
            text = text.replace(value, "[secret]")
    return text
