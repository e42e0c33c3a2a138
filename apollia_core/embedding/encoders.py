"""A runtime's embedders and rerankers, each made when it is first named."""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING

from apollia_core.errors import ApolliaError

if TYPE_CHECKING:
    from apollia_core.embedding.embedder import Embedder
    from apollia_core.embedding.reranker import Reranker
    from apollia_core.embedding.worker import Options


class Encoders:
    def __init__(
        self,
        embedding_model: str | PathLike[str] | None,
        rerank_model: str | PathLike[str] | None,
        options: Options,
    ) -> None:
        self.embedding_model, self._rerank_model, self._options = embedding_model, rerank_model, options
        self.closed = False
        self._embedders: dict[str, Embedder] = {}
        self._rerankers: dict[str, Reranker] = {}

    def embedder(self, reference: str | None = None) -> Embedder:
        """The embedder for a model reference, or else the runtime's own. Its model loads on first use."""
        from apollia_core.embedding.embedder import Embedder
        from apollia_core.models import DEFAULT_EMBEDDING_MODEL

        model = reference or self.embedding_model or DEFAULT_EMBEDDING_MODEL
        if (embedder := self._embedders.get(str(model))) is None:
            embedder = self._embedders.setdefault(str(model), Embedder(model, **self._options))
        self._ensure_open()  # Last, so that none is given out that `made` has not listed.
        return embedder

    def reranker(self, reference: str | None = None) -> Reranker:
        """The cross-encoder for a model reference, or else the runtime's own. It loads on first use."""
        from apollia_core.embedding.reranker import Reranker
        from apollia_core.models import DEFAULT_RERANK_MODEL

        model = reference or self._rerank_model or DEFAULT_RERANK_MODEL
        if (reranker := self._rerankers.get(str(model))) is None:
            reranker = self._rerankers.setdefault(str(model), Reranker(model, **self._options))
        self._ensure_open()
        return reranker

    def made(self) -> list[Embedder | Reranker]:
        return [*self._embedders.values(), *self._rerankers.values()]

    def _ensure_open(self) -> None:
        if self.closed:
            raise ApolliaError("the runtime is closed")
