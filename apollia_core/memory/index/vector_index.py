"""The public face of the index: its writes and their lock. Searching is inherited."""

import threading
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from apollia_core.memory.index import file
from apollia_core.memory.index.arguments import (
    MAX_DIM,
    METRICS,
    Keys,
    KeysLike,
    as_count,
    as_keys,
    as_vectors,
    thread_count,
)
from apollia_core.memory.index.codec import Codec
from apollia_core.memory.index.core import IndexCore
from apollia_core.memory.index.graph import Graph
from apollia_core.memory.index.table import Table
from apollia_core.memory.index.writer import Writer


class VectorIndex(IndexCore):
    """Finds the nearest of a changing set of vectors, each stored under a 64-bit key.

    Distances are 1 - cosine for "cosine", 1 - dot product for "ip", and the squared Euclidean
    distance for "l2". Any thread may call any method; searches do not wait for a write to end.
    """

    def __init__(self, dim: int, metric: str = "cosine") -> None:
        if as_count("dim", dim) > MAX_DIM:
            raise ValueError(f"dim must be at most {MAX_DIM}, not {dim}")
        if metric not in METRICS:
            raise ValueError(f"metric must be one of {', '.join(METRICS)}, not {metric!r}")
        self._switch_to(_empty_writer(int(dim), str(metric)))
        self._writing = threading.Lock()

    @property
    def metric(self) -> str:
        return self._writer.graph.table.codec.metric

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
        return f"<VectorIndex of {len(self):,} vectors, dim={self.dim}, metric={self.metric!r}>"

    def keys(self) -> Keys:
        """Every key, in no particular order."""
        with self._writing:
            table = self._writer.graph.table
            return table.keys_at(table.visible_slots())

    def add(self, keys: KeysLike, vectors: ArrayLike, threads: int | None = None) -> None:
        """Store each vector under its key, in place of any earlier one. A refused batch changes nothing."""
        key_array, matrix = as_keys(keys), np.atleast_2d(as_vectors(vectors, self.dim))
        if len(key_array) != len(matrix):
            raise ValueError(f"got {len(key_array)} keys for {len(matrix)} vectors")
        self._writer.graph.table.codec.validate(matrix)
        with self._writing:
            self._writer.add(key_array, matrix, thread_count(threads))

    def remove(self, keys: KeysLike, threads: int | None = None) -> int:
        """Erase these keys' vectors, and return how many there were. Unknown keys are ignored."""
        key_array, threads = as_keys(keys), thread_count(threads)
        with self._writing:
            table = self._writer.graph.table
            slots = np.unique(table.slots_of(key_array))
            slots = slots[slots != 0]
            if len(slots) and 4 * (table.count - len(slots)) < table.used:
                # So few stay that a new graph is quicker than repairs, and it gives the memory back.
                self._writer.settle()
                staying = np.setdiff1d(table.visible_slots(), slots, assume_unique=True)
                writer = _empty_writer(self.dim, self.metric)
                writer.add(table.keys_at(staying), table.vectors_at(staying), threads)
                self._switch_to(writer)
            else:
                self._writer.remove(table.keys_at(slots), threads)
            return len(slots)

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
        index._switch_to(Writer(graph))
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

    def _switch_to(self, writer: Writer) -> None:
        self._search_in(writer.graph)
        self._writer = writer


def _empty_writer(dim: int, metric: str) -> Writer:
    return Writer(Graph(Table(Codec(dim, metric))))
