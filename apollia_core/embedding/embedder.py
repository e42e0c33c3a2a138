"""Text to vectors."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Literal, Unpack

import numpy as np

from apollia_core.embedding.worker import Floats, Options, Window, Worker, checked_texts
from apollia_core.errors import BackendError

if TYPE_CHECKING:
    from apollia_core.embedding.model import EncoderModel

Kind = Literal["query", "document"]


class _Embedding:
    def __init__(self, texts: list[str], kind: Kind) -> None:
        self._texts, self._kind = texts, kind

    def windows(self, model: EncoderModel) -> Iterator[Window]:
        self._sums = np.zeros((len(self._texts), model.encoder.dimensions), np.float32)
        self._weights = np.zeros((len(self._texts), 1), np.float32)
        self._normalise = model.normalise
        for row, text in enumerate(self._texts):
            for tokens, weight in model.windows(text, self._kind):
                yield Window(row, tokens, weight)

    def add(self, window: Window, output: Floats) -> None:
        if not (length := np.linalg.norm(output)):
            raise BackendError("the embedding model returned a vector of zeros: its file may be damaged")
        # Normalised, a window counts for its tokens alone, and not for its vector's length.
        self._sums[window.row] += output * (window.weight / (length if self._normalise else 1))
        self._weights[window.row] += window.weight

    def vectors(self) -> Floats:
        lengths = np.sqrt(np.einsum("ij,ij->i", self._sums, self._sums))[:, None]
        self._sums /= lengths if self._normalise else self._weights
        return self._sums


class Embedder:
    """For any thread and event loop. Loads its model on first use, and frees it when closed or dropped."""

    def __init__(self, model_ref: str | os.PathLike[str], **options: Unpack[Options]) -> None:
        self._worker = Worker(model_ref, ranks=False, **options)
        weakref.finalize(self, self._worker.lifetime.abandon).atexit = False

    @property
    def batches(self) -> int:
        return self._worker.batches

    @property
    def identity(self) -> dict[str, str]:
        """What decides the vectors. Blocks while the model loads."""
        with self._worker.model() as model:
            return {
                "model": self._worker.reference,
                "pooling": model.encoder.pooling,
                "query_prefix": model.prefixes["query"],
                "document_prefix": model.prefixes["document"],
            }

    async def embed(self, texts: Iterable[str], *, kind: Kind = "document") -> Floats:
        """One row for each text. A long text is the mean of its windows, weighted by their tokens."""
        return (await self.embed_counted(texts, kind=kind))[0]

    async def embed_counted(self, texts: Iterable[str], *, kind: Kind = "document") -> tuple[Floats, int]:
        """`embed`, and how many tokens the model read."""
        if kind not in ("query", "document"):
            raise ValueError(f"kind must be 'query' or 'document', got {kind!r}")
        tokens = await self._worker.run(job := _Embedding(checked_texts(texts), kind))
        return job.vectors(), tokens

    def close(self) -> None:
        self._worker.close()
