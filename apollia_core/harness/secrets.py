"""`ctx.secrets`: the values that an agent declared, and no others."""

from __future__ import annotations

import base64
import json
import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, quote_plus

SHORT = 6  # A value with fewer characters turns up inside ordinary words and numbers.


class Secrets:
    """Takes names, read from the environment as written or in capitals, or a mapping of names to values."""

    def __init__(self, declared: Iterable[str] | Mapping[str, str] = ()) -> None:
        if isinstance(declared, str):
            raise ValueError("secrets must be a list of names or a mapping, not one string")
        self._names = list(dict.fromkeys(declared))
        self._given = dict(declared) if isinstance(declared, Mapping) else {}
        for name, value in self._given.items():
            if not isinstance(value, str | None):
                raise ValueError(f"the secret {name!r} must be a str, not {type(value).__name__}")

    def get(self, key: str) -> str | None:
        """The value, or None if it is empty, not set or not declared."""
        return self.lookup(key) or None

    def lookup(self, key: str) -> str | None:
        """As `get`, but a value that was given as empty is "": no other source may stand in for it."""
        if key in self._given:
            return self._given[key] or ""
        return (os.environ.get(key) or os.environ.get(key.upper()) or None) if key in self._names else None

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def list_names(self) -> list[str]:
        return list(self._names)

    def redact(self, text: str) -> str:
        """`text` without any declared value."""
        return redact(text, filter(None, map(self.get, self._names))) if self._names else text

    def __repr__(self) -> str:
        return f"Secrets({self._names})"


def redact(text: str, values: Iterable[str]) -> str:
    """Replace each value, also where it is escaped or encoded. A short one counts only as a whole word."""
    forms = {form for value in values for form in _spellings(value.strip()) if form}
    patterns = [
        re.escape(form) if len(form) >= SHORT else rf"(?:(?<![^\W_])|(?<=\\[nrt])){re.escape(form)}(?![^\W_])"
        for form in sorted(forms, key=len, reverse=True)
    ]
    return re.sub("|".join(patterns), "[secret]", text) if patterns else text


def _spellings(value: str) -> set[str]:
    data = value.encode(errors="replace")
    forms = {value, quote(data), quote(data, safe=""), quote_plus(data), repr(value)[1:-1], repr(data)[2:-1]}
    forms.add(base64.b64encode(data).decode().rstrip("="))
    for _ in range(2):  # A tool's own JSON may sit inside the JSON of its result.
        forms |= {json.dumps(form, ensure_ascii=only)[1:-1] for form in forms for only in (True, False)}
    return forms | {form.replace("/", "\\/") for form in forms}
