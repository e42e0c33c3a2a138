"""Chroma and bm25s, called as their documentation shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from apollia_core.bench.report.results import Skipped
from apollia_core.bench.workloads.vectors import K, Vectors

_MISSING = "{} is missing: pip install 'apollia_core[store-peers]'"


class Chroma:
    """A persistent collection with default settings. Its ids are the rows."""

    def __init__(self, folder: Path) -> None:
        try:
            import chromadb
        except ImportError as error:
            raise Skipped(_MISSING.format(error.name)) from None
        self._client = chromadb.PersistentClient(str(folder), chromadb.Settings(anonymized_telemetry=False))
        self._collection = self._client.create_collection("bench", embedding_function=None)

    def add(
        self, texts: list[str], vectors: Vectors, metadata: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        step = self._client.get_max_batch_size()
        for start in range(0, len(texts), step):
            part = slice(start, start + step)
            ids = list(map(str, range(len(texts))[part]))
            self._collection.add(ids, vectors[part], metadata and metadata[part], texts[part])

    def search(self, query: Vectors, where: Mapping[str, Any] | None = None) -> list[int]:
        return list(map(int, self._collection.query(query[None], n_results=K, where=where)["ids"][0]))


def bm25s_search(texts: list[str], queries: list[str], language: str | None) -> list[list[int]]:
    """With a language, it gets that language's stemmer and stop words."""
    try:
        import bm25s
        import Stemmer
    except ImportError as error:
        raise Skipped(_MISSING.format(error.name)) from None
    options = {"stopwords": language, "stemmer": Stemmer.Stemmer(language)} if language else {}
    retriever = bm25s.BM25()
    retriever.index(bm25s.tokenize(texts, show_progress=False, **options), show_progress=False)
    tokens = bm25s.tokenize(queries, show_progress=False, **options)
    return list(retriever.retrieve(tokens, k=K, show_progress=False)[0].tolist())
