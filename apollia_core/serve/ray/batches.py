"""Callables for Ray Data's `map_batches`. An actor loads its model once, and runs its rows together."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from apollia_core.errors import IncompleteOutput
from apollia_core.llm.messages import Normalised, normalise
from apollia_core.llm.request import Options
from apollia_core.serve.ray.actors import actor_runtime
from apollia_core.serve.settings import Reference
from apollia_core.types import LlmResponse, Usage

Batch = dict[str, NDArray[Any]]

_NO_REPLY = LlmResponse("", 0, Usage(), "", "end_turn")


class Complete:
    """Answers `column`, whose rows are user messages as text, or lists of messages.

    Adds `content`, `tool_calls` (JSON text), `stop_reason`, `prompt_tokens`, `completion_tokens`,
    `cached_tokens` and `error`, which is empty unless the row failed. `runtime` holds arguments of
    `Runtime`, and the other keywords are those of `complete`.
    """

    def __init__(
        self,
        model: Reference,
        column: str = "prompt",
        *,
        system: str | None = None,
        runtime: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._column = column
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._options = options
        self._llm = actor_runtime(model=model, **runtime or {}).__enter__().blocking

    def __call__(self, batch: Batch) -> Batch:
        rows = [self._messages(row) for row in _column(batch, self._column)]
        usable = [row for row in rows if not isinstance(row, ValueError)]
        replies = iter(self._llm.complete_many(usable, **self._options))
        records = [_record(row if isinstance(row, ValueError) else next(replies)) for row in rows]
        return batch | {
            name: np.array([record[name] for record in records], object if isinstance(blank, str) else int)
            for name, blank in _record(_NO_REPLY).items()
        }

    def _messages(self, row: object) -> Normalised | ValueError:
        given = [{"role": "user", "content": row}] if isinstance(row, str) else _plain(row)
        if not isinstance(given, list) or not given:
            return ValueError(f"{self._column} must hold text or a list of messages")
        try:
            return normalise(self._opening + given)
        except ValueError as error:
            return error


class Embed:
    """Adds `embedding`: a vector for each text of `column`."""

    def __init__(
        self,
        model: Reference | None = None,
        column: str = "text",
        *,
        runtime: Mapping[str, Any] | None = None,
    ) -> None:
        self._column = column
        self._llm = actor_runtime(embedding_model=model, **runtime or {}).blocking

    def __call__(self, batch: Batch) -> Batch:
        return batch | {"embedding": self._llm.embed_many(_column(batch, self._column).tolist())}


def _column(batch: Batch, name: str) -> NDArray[Any]:
    if name not in batch:
        raise ValueError(f"there is no column {name!r}: name one of {list(batch)} with column=")
    return batch[name]


def _plain(value: Any) -> Any:
    """Undo Arrow, which turns lists into arrays and gives every message the keys of all the others."""
    if isinstance(value, np.ndarray | list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return value.item() if isinstance(value, np.generic) else value


def _record(outcome: LlmResponse | Exception) -> dict[str, Any]:
    """No value is None, so that a column has one type in every block."""
    if isinstance(outcome, Exception):
        reply = outcome.response if isinstance(outcome, IncompleteOutput) else _NO_REPLY
        error = f"{type(outcome).__name__}: {outcome}"
    else:
        reply = outcome
        error = "; ".join(f"malformed call: {call.reason}" for call in reply.malformed_calls)
    calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
    return {
        "content": reply.content,
        "tool_calls": json.dumps(calls, ensure_ascii=False),
        "stop_reason": "" if reply is _NO_REPLY else reply.stop_reason,
        "prompt_tokens": reply.usage.prompt_tokens,
        "completion_tokens": reply.usage.completion_tokens,
        "cached_tokens": reply.usage.cached_tokens,
        "error": error,
    }
