"""The public face of the index: arguments, threads and the writers' lock."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from apollia_core.engine.threads import default_threads
from apollia_core.memory.index import file
from apollia_core.memory.index.arguments import (
    MAX_DIM,
    METRICS,
    Floats,
    Keys,
    KeysLike,
    as_count,
    as_keys,
    as_vectors,
)
from apollia_core.memory.index.codec import Codec
from apollia_core.memory.index.graph import Graph
from apollia_core.memory.index.search import nearest
from apollia_core.memory.index.table import Table
from apollia_core.memory.index.writer import Writer

QUERIES_PER_TURN = 64  # A write waits for the turns in progress, not for a whole batch.

_all_threads = functools.cache(default_threads)


def _thread_count(threads: int | None) -> int:
    return _all_threads() if threads is None else as_count("threads", threads)


class VectorIndex:
    """Finds the nearest of a changing set of vectors, each stored under a 64-bit key.

    Distances are 1 - cosine for "cosine", 1 - dot product for "ip", and the squared Euclidean
    distance for "l2". Any thread may call any method; searches do not wait for a write to end.
    """

    def __init__(self, dim: int, metric: str = "cosine") -> None:
        if as_count("dim", dim) > MAX_DIM:
            raise ValueError(f"dim must be at most {MAX_DIM}, not {dim}")
        if metric not in METRICS:
            raise ValueError(f"metric must be one of {', '.join(METRICS)}, not {metric!r}")
        self._dim, self._metric = int(dim), str(metric)
        self._writer = self._empty_writer()
        self._writing = threading.Lock()

    @property
    def dim(self) -> int:
        return self._dim

    @property
    def metric(self) -> str:
        return self._metric

    @property
    def nbytes(self) -> int:
        """The memory that the index has allocated or mapped."""
        graph = self._writer.graph
        return graph.nbytes + graph.table.nbytes

    def __len__(self) -> int:
        return self._writer.graph.table.count

    def __contains__(self, key: int) -> bool:
        return bool(self._writer.graph.table.slots_of(as_keys([key]))[0])

    def __repr__(self) -> str:
        return f"<VectorIndex of {len(self):,} vectors, dim={self._dim}, metric={self._metric!r}>"

    def keys(self) -> Keys:
        """Every key, in no particular order."""
        with self._writing:
            table = self._writer.graph.table
            return table.keys_at(table.visible_slots())

    def add(self, keys: KeysLike, vectors: ArrayLike, threads: int | None = None) -> None:
        """Store each vector under its key, in place of any earlier one. A refused batch changes nothing."""
        key_array, matrix = as_keys(keys), np.atleast_2d(as_vectors(vectors, self._dim))
        if len(key_array) != len(matrix):
            raise ValueError(f"got {len(key_array)} keys for {len(matrix)} vectors")
        self._writer.graph.table.codec.validate(matrix)
        with self._writing:
            self._writer.add(key_array, matrix, _thread_count(threads))

    def remove(self, keys: KeysLike, threads: int | None = None) -> int:
        """Erase these keys' vectors, and return how many there were. Unknown keys are ignored."""
        key_array, threads = as_keys(keys), _thread_count(threads)
        with self._writing:
            table = self._writer.graph.table
            slots = np.unique(table.slots_of(key_array))
            slots = slots[slots != 0]
            if len(slots) and 4 * (table.count - len(slots)) < table.used:
                # So few stay that a new graph is quicker than repairs, and it gives the memory back.
                self._writer.settle()
                staying = np.setdiff1d(table.visible_slots(), slots, assume_unique=True)
                writer = self._empty_writer()
                writer.add(table.keys_at(staying), table.vectors_at(staying), threads)
                self._writer = writer
            else:
                self._writer.remove(table.keys_at(slots), threads)
            return len(slots)

    def search(
        self,
        queries: ArrayLike,
        k: int,
        ef: int | None = None,
        allow: KeysLike | None = None,
        threads: int | None = None,
    ) -> tuple[Keys, Floats]:
        """The keys and distances of the min(k, matches) nearest vectors, nearest first.

        A matrix of queries gives one row for each. A larger `ef` buys recall with time. `allow`
        restricts the search to those keys.
        """
        vectors = as_vectors(queries, self._dim)
        k = as_count("k", k)
        ef = 0 if ef is None else as_count("ef", ef)
        allowed = None if allow is None else as_keys(allow)
        if threads is not None:
            as_count("threads", threads)
        if vectors.ndim == 1 or len(vectors) <= QUERIES_PER_TURN:
            return nearest(self._writer.graph, vectors, k, ef, allowed)
        return self._search_in_turns(vectors, k, ef, allowed, _thread_count(threads))

    def _search_in_turns(
        self, vectors: Floats, k: int, ef: int, allowed: Keys | None, threads: int
    ) -> tuple[Keys, Floats]:
        graph = self._writer.graph
        graph.table.codec.validate(vectors)
        turns = np.array_split(vectors, -(-len(vectors) // QUERIES_PER_TURN))
        with ThreadPoolExecutor(threads) as pool:
            answers = list(pool.map(lambda turn: nearest(graph, turn, k, ef, allowed), turns))
        width = min(keys.shape[1] for keys, _ in answers)  # A write between turns may change the matches.
        return (
            np.concatenate([keys[:, :width] for keys, _ in answers]),
            np.concatenate([distances[:, :width] for _, distances in answers]),
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write the index to one file, atomically."""
        with self._writing:
            self._writer.settle()
            file.write(self._writer.graph, Path(path).resolve())

    @classmethod
    def load(cls, path: str | PathLike[str], mmap: bool = False) -> Self:
        """Open a saved index, or raise `CorruptFile`.

        With `mmap`, a vector is read from the file, and checked, only when a call needs it.
        """
        graph = file.read(Path(path), mmap)
        index = cls(graph.table.codec.dim, graph.table.codec.metric)
        index._writer = Writer(graph)
        return index

    @classmethod
    def from_hnswlib(cls, source: Any, threads: int | None = None) -> Self:
        """An index of the labels and vectors in an `hnswlib.Index`, less those marked deleted."""
        labels, vectors = [], []
        for label in sorted(source.get_ids_list()):
            try:
                vectors.append(source.get_items([label])[0])
            except RuntimeError:  # hnswlib lists a deleted label, and refuses only to read it.
                continue
            labels.append(label)
        index = cls(source.dim, source.space)
        index.add(labels, vectors, threads)
        return index

    def _empty_writer(self) -> Writer:
        return Writer(Graph(Table(Codec(self._dim, self._metric))))
