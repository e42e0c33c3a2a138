"""Scores texts against a query with a cross-encoder, which reads the two together."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Unpack

import numpy as np

from apollia_core.embedding.worker import Floats, Options, Window, Worker, checked_texts

if TYPE_CHECKING:
    from apollia_core.embedding.model import EncoderModel


class _Scoring:
    def __init__(self, query: str, texts: list[str]) -> None:
        self._query, self._texts = query, texts
        self.logits = np.full(len(texts), -np.inf, np.float32)

    def windows(self, model: EncoderModel) -> Iterator[Window]:
        head = model.pair_head(self._query)
        for row, text in enumerate(self._texts):
            for tokens in model.pair_windows(head, text):
                yield Window(row, tokens, 1)

    def add(self, window: Window, output: Floats) -> None:
        self.logits[window.row] = max(self.logits[window.row], output[0])


class Reranker:
    """For any thread and event loop. Loads its model on first use, and frees it when closed or dropped."""

    def __init__(self, model_ref: str | os.PathLike[str], **options: Unpack[Options]) -> None:
        self._worker = Worker(model_ref, ranks=True, **options)
        weakref.finalize(self, self._worker.lifetime.abandon).atexit = False

    async def score(self, query: str, texts: Iterable[str]) -> Floats:
        """From 0 to 1 for each text: the sigmoid of the model's logit. A long text gets its best window's."""
        return (await self.score_counted(query, texts))[0]

    async def score_counted(self, query: str, texts: Iterable[str]) -> tuple[Floats, int]:
        """`score`, and how many tokens the model read."""
        if not isinstance(query, str):
            raise ValueError(f"the query must be a str, got {type(query).__name__}")
        tokens = await self._worker.run(job := _Scoring(query, checked_texts(texts)))
        return np.exp(-np.logaddexp(np.float32(0), -job.logits)), tokens

    def close(self) -> None:
        self._worker.close()


def best_first(scores: Floats, limit: int | None) -> list[tuple[int, float]]:
    """Each text's position and score. Equal scores keep their order."""
    return [(int(row), float(scores[row])) for row in np.argsort(-scores, kind="stable")[:limit]]
