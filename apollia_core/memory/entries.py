"""What is stored, checked once on the way in, and the dicts that callers get back."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from numbers import Real
from typing import Any, Literal, NamedTuple

_LAST_DATE = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class Entry(NamedTuple):
    """A recorded event ("episodic") or a remembered fact ("semantic"). The fields are columns."""

    kind: Literal["episodic", "semantic"]
    name: str  # An event's id, or a fact's key.
    content: str
    weight: float  # Importance, or confidence.
    origin: str | None  # The task's id, or the fact's source.
    metadata: str | None  # JSON.
    written_at: float
    expires_at: float | None

    @property
    def text(self) -> str:
        """What is searched."""
        return self.content if self.kind == "episodic" else f"{self.name} {self.content}"

    def as_dict(self) -> dict[str, Any]:
        expires_at = None if self.expires_at is None else iso(self.expires_at)
        if self.kind == "semantic":
            return {
                "key": self.name,
                "value": self.content,
                "confidence": self.weight,
                "source": self.origin,
                "updated_at": iso(self.written_at),
                "expires_at": expires_at,
            }
        return {
            "id": self.name,
            "content": self.content,
            "importance": self.weight,
            "task_id": self.origin,
            "metadata": json.loads(self.metadata or "null"),
            "created_at": iso(self.written_at),
            "expires_at": expires_at,
        }

    def as_result(self) -> dict[str, Any]:
        """What `get` and `search` return, which has the same keys for both kinds, and each kind's own."""
        source = self.origin if self.kind == "semantic" and self.origin else self.kind
        common = {
            "content": self.text,
            "kind": self.kind,
            "source": source,
            "timestamp": iso(self.written_at),
        }
        return self.as_dict() | common


def event(
    id: str,
    content: str,
    importance: float,
    task_id: str | None,
    metadata: Mapping[str, Any] | None,
    written_at: float,
    expires_at: float | None,
) -> Entry:
    if not isinstance(metadata, Mapping | None):
        raise ValueError(f"metadata must be a dict, got {type(metadata).__name__}")
    try:
        encoded = None if metadata is None else json.dumps(dict(metadata), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"metadata must be JSON: {error}") from error
    return Entry(
        "episodic",
        checked_text("id", id),
        checked_text("content", content),
        _fraction("importance", importance),
        None if task_id is None else checked_text("task_id", task_id),
        encoded,
        written_at,
        _capped(expires_at),
    )


def fact(
    key: str, value: str, confidence: float, source: str | None, written_at: float, expires_at: float | None
) -> Entry:
    return Entry(
        "semantic",
        checked_text("key", key),
        checked_text("value", value),
        _fraction("confidence", confidence),
        None if source is None else checked_text("source", source),
        None,
        written_at,
        _capped(expires_at),
    )


def checked_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a str, got {type(value).__name__}")
    return value


def iso(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat()


def _fraction(name: str, value: float) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}")
    return float(value)


def expiry(now: float, expires_in: timedelta | float | None) -> float | None:
    if expires_in is None:
        return None
    seconds = expires_in.total_seconds() if isinstance(expires_in, timedelta) else expires_in
    if not isinstance(seconds, int | float) or not seconds >= 0:
        raise ValueError(f"expires_in must be a timedelta or seconds, and not negative; got {expires_in!r}")
    return now + seconds


def _capped(timestamp: float | None) -> float | None:
    return None if timestamp is None else min(timestamp, _LAST_DATE)
