"""The format of `export` and `import_data`."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from apollia_core.memory.entries import Entry, event, fact, iso

_FORMAT_VERSION = 1


def pack(namespace: str, entries: Iterable[Entry]) -> dict[str, Any]:
    data: dict[str, Any] = {
        "format_version": _FORMAT_VERSION,
        "schema_version": 1,  # Of the entries' fields, which the store's version 2 left as they were.
        "namespace": namespace,
        "exported_at": iso(time.time()),
        "episodic": [],
        "semantic": [],
        "procedural": [],
    }
    for entry in entries:
        data[entry.kind].append(entry.as_dict())
    return data


def unpack(data: Mapping[str, Any]) -> list[Entry]:
    if not isinstance(data, Mapping) or data.get("format_version") != _FORMAT_VERSION:
        raise ValueError(f"expected what export() returns: a dict whose format_version is {_FORMAT_VERSION}")
    if data.get("procedural"):
        raise ValueError("procedures are not supported: empty the 'procedural' list to import the rest")
    now = time.time()
    entries = []
    for kind, read in (("episodic", _event), ("semantic", _fact)):
        items = data.get(kind, [])
        if not isinstance(items, list):
            raise ValueError(f"{kind} must be a list, got {type(items).__name__}")
        for position, item in enumerate(items):
            try:
                entries.append(read(dict(item), now))
            except KeyError as error:
                raise ValueError(f"{kind}[{position}] lacks {error}") from error
            except (TypeError, ValueError, OverflowError) as error:
                raise ValueError(f"{kind}[{position}]: {error}") from error
    return entries


def _event(item: dict[str, Any], now: float) -> Entry:
    return event(
        item.get("id") or str(uuid.uuid4()),
        item["content"],
        item.get("importance", 0.5),
        item.get("task_id"),
        item.get("metadata"),
        _timestamp(item.get("created_at")) or now,
        _timestamp(item.get("expires_at")),
    )


def _fact(item: dict[str, Any], now: float) -> Entry:
    return fact(
        item["key"],
        item["value"],
        item.get("confidence", 1.0),
        item.get("source"),
        _timestamp(item.get("updated_at")) or now,
        _timestamp(item.get("expires_at")),
    )


def _timestamp(text: str | None) -> float | None:
    if text is None:
        return None
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).timestamp()
