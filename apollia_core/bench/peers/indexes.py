"""Each vector index behind one face, called in the cheapest way that its Python API allows.

The vectors have length 1, so a peer may use the inner product in place of the cosine.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from apollia_core.bench.workloads.vectors import K, Vectors
from apollia_core.memory.index import VectorIndex

Search = Callable[[Vectors], Any]  # From a matrix of one query to the rows of its neighbours.


class Contender(Protocol):
    """Making one imports its library, and raises ImportError if that is missing."""

    def build(self, vectors: Vectors, threads: int) -> None: ...
    def searcher(self, ef: int) -> Search: ...
    def save(self, path: str) -> None: ...
    def load(self, path: str, dim: int) -> None: ...


class Apollia:
    def build(self, vectors: Vectors, threads: int) -> None:
        self.index = VectorIndex(vectors.shape[1])
        self.index.add(np.arange(len(vectors)), vectors, threads=threads)

    def searcher(self, ef: int | None) -> Search:
        search = self.index.search
        return lambda query: search(query, K, ef)[0]

    def save(self, path: str) -> None:
        self.index.save(path)

    def load(self, path: str, dim: int) -> None:
        self.index = VectorIndex.load(path)


class Hnswlib:
    def __init__(self) -> None:
        import hnswlib

        self._new = hnswlib.Index

    def build(self, vectors: Vectors, threads: int) -> None:
        self.index = self._new("ip", vectors.shape[1])
        self.index.init_index(len(vectors), M=16, ef_construction=200)
        self.index.add_items(vectors, num_threads=threads)

    def searcher(self, ef: int) -> Search:
        self.index.set_ef(ef)
        search = self.index.knn_query
        return lambda query: search(query, K, 1)[0]

    def save(self, path: str) -> None:
        self.index.save_index(path)

    def load(self, path: str, dim: int) -> None:
        self.index = self._new("ip", dim)
        self.index.load_index(path)


class Faiss:
    def __init__(self) -> None:
        import faiss

        self._faiss: Any = faiss

    def build(self, vectors: Vectors, threads: int) -> None:
        self._faiss.omp_set_num_threads(threads)
        self.index = self._faiss.index_factory(vectors.shape[1], "HNSW16,SQ8")
        self.index.hnsw.efConstruction = 200
        self.index.train(vectors)
        self.index.add(vectors)

    def searcher(self, ef: int) -> Search:
        self._faiss.omp_set_num_threads(1)
        self.index.hnsw.efSearch = ef
        search = self.index.search
        return lambda query: search(query, K)[1]

    def save(self, path: str) -> None:
        self._faiss.write_index(self.index, path)

    def load(self, path: str, dim: int) -> None:
        self.index = self._faiss.read_index(path)


class Usearch:
    def __init__(self) -> None:
        from usearch.index import Index

        self._new: Any = Index

    def build(self, vectors: Vectors, threads: int) -> None:
        self.index = self._new(ndim=vectors.shape[1], metric="ip", dtype="f16", expansion_add=200)
        self.index.add(np.arange(len(vectors)), vectors, threads=threads)

    def searcher(self, ef: int) -> Search:
        self.index.expansion_search = ef
        search = self.index.search
        return lambda query: search(query, K, threads=1).keys

    def save(self, path: str) -> None:
        self.index.save(path)

    def load(self, path: str, dim: int) -> None:
        self.index = self._new.restore(path)


class Rabitq:
    def __init__(self, kind: str, bits: int) -> None:
        import rabitqlib

        self._new, self._bits = getattr(rabitqlib, kind), bits

    def build(self, vectors: Vectors, threads: int) -> None:
        self.index = self._new(vectors.shape[1], nbits=self._bits, seed=0)
        self.index.add(vectors, num_threads=threads)

    def searcher(self, ef: int) -> Search:
        search = self.index.search
        return lambda query: search(query, K, ef, num_threads=1)[0]

    def save(self, path: str) -> None:
        self.index.save(path)

    def load(self, path: str, dim: int) -> None:
        self.index = self._new.load(path)


PEERS: dict[str, Callable[[], Contender]] = {
    "hnswlib": Hnswlib,
    "faiss-sq8": Faiss,
    "usearch-f16": Usearch,
    "rabitq-hnsw": lambda: Rabitq("HnswIndex", 8),
    "symphonyqg-8": lambda: Rabitq("SymqgIndex", 8),
    "symphonyqg-32": lambda: Rabitq("SymqgIndex", 32),
}
