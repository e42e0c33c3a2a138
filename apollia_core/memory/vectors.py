"""A namespace's vectors: the truth in SQLite, and an index that follows it. Every method blocks.

Vectors are stored in order of row id, so the highest id says what is left to embed, or to index.
Deletions are not announced: each result is looked up in SQLite, and leaves the index if it is gone.
"""

from __future__ import annotations

import hashlib
import json
import logging
import sqlite3
import threading
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from apollia_core.errors import ApolliaError, CorruptFile
from apollia_core.memory.entries import Entry
from apollia_core.memory.index import VectorIndex
from apollia_core.memory.store import Scored, Store

logger = logging.getLogger("apollia_core.memory")

_ROWS_PER_READ = 4096
_CHANGES_WORTH_SAVING = 1000  # Fewer are quicker to index again than to save.
_FLOAT = np.dtype("<f4")


class EmbedderRecord(NamedTuple):
    generation: str  # Changes whenever the vectors are discarded.
    identity: dict[str, str]
    probe: NDArray[np.float32]


class EmbedderChanged(ApolliaError):
    """The store was re-embedded, through another connection, during this call."""


class Vectors:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._database = store.database
        self._namespace = store.namespace
        self._lock = threading.Lock()  # Guards the rest. Taken before the database's.
        self._index: VectorIndex | None = None
        self._generation = ""
        self._last_row = 0
        self._unsaved = 0

    def embedder(self) -> EmbedderRecord | None:
        with self._database.reading() as connection:
            return _read_embedder(connection)

    def adopt(self, identity: Mapping[str, str], probe: NDArray[np.float32], *, replace: bool) -> None:
        """Record the embedder, unless there is one already. `replace` discards it and all vectors."""
        with self._database.writing() as connection:
            if replace:
                for table in ("embedder", "vectors", "snapshots"):
                    connection.execute(f"DELETE FROM {table}")
            if _read_embedder(connection) is None:
                values = uuid.uuid4().hex, json.dumps(dict(identity)), probe.astype(_FLOAT).tobytes()
                connection.execute("INSERT INTO embedder VALUES (?, ?, ?)", values)

    def unembedded(self, generation: str, limit: int) -> dict[int, Entry]:
        with self._database.reading() as connection:
            _check_generation(connection, generation)
            query = "SELECT max(id) FROM vectors WHERE namespace = ?"
            (last,) = connection.execute(query, (self._namespace,)).fetchone()
        return self._store.after(last or 0, limit)

    def put(self, generation: str, rows: list[int], vectors: NDArray[np.float32]) -> None:
        with self._database.writing() as connection:
            _check_generation(connection, generation)
            # An entry that was forgotten meanwhile gets none.
            connection.executemany(
                "INSERT OR IGNORE INTO vectors SELECT id, namespace, ? FROM entries WHERE id = ?",
                zip((vector.tobytes() for vector in vectors.astype(_FLOAT)), rows, strict=True),
            )

    def search(self, generation: str, query: NDArray[np.float32], limit: int) -> Scored:
        with self._lock:
            index = self._current_index(generation, len(query))
            missed = False
            while len(index):
                keys, distances = index.search(query, min(limit, len(index)))
                rows = keys.tolist()
                entries = self._store.by_row(rows)
                if len(entries) == len(rows):
                    pairs = zip(rows, distances.tolist(), strict=True)
                    return {row: (entries[row], 1 - distance) for row, distance in pairs}
                self._remove(index, np.setdiff1d(keys, np.array(list(entries), np.uint64)))
                if missed:  # Twice: many are gone, and one sweep is cheaper than meeting them all.
                    self._sweep(index)
                missed = True
            return {}

    def close(self) -> None:
        with self._lock:
            if self._index is not None and self._unsaved >= _CHANGES_WORTH_SAVING:
                self._save(self._index)
            self._index = None

    def _current_index(self, generation: str, dimensions: int) -> VectorIndex:
        if self._index is None or self._generation != generation:
            saved = self._load()
            self._index = VectorIndex(dimensions, "cosine") if saved is None else saved
            self._generation, self._unsaved = generation, 0
            self._last_row = int(self._index.keys().max(initial=0))
            if saved is not None:
                self._sweep(saved)
        index = self._index
        while True:
            with self._database.reading() as connection:
                try:
                    _check_generation(connection, generation)
                except EmbedderChanged:
                    self._index = None
                    raise
                found = connection.execute(
                    "SELECT id, vector FROM vectors WHERE namespace = ? AND id > ? ORDER BY id LIMIT ?",
                    (self._namespace, self._last_row, _ROWS_PER_READ),
                ).fetchall()
            if found:
                rows, blobs = zip(*found, strict=True)
                vectors = np.frombuffer(b"".join(blobs), _FLOAT).reshape(len(rows), dimensions)
                index.add(np.array(rows, np.uint64), vectors, threads=1)  # The other cores are the models'.
                self._last_row = rows[-1]
                self._unsaved += len(rows)
            if len(found) < _ROWS_PER_READ:
                break
        # Saving at each doubling keeps its cost linear, and bounds what a crash makes us index again.
        if self._unsaved >= max(_CHANGES_WORTH_SAVING, len(index) // 2):
            self._save(index)
        return index

    def _remove(self, index: VectorIndex, keys: NDArray[np.uint64]) -> None:
        index.remove(keys, threads=1)
        self._unsaved += len(keys)

    def _sweep(self, index: VectorIndex) -> None:
        live = np.array(self._store.live_rows(), np.uint64)
        self._remove(index, np.setdiff1d(index.keys(), live, assume_unique=True))

    @property
    def _folder(self) -> Path:
        return Path(f"{self._database.path}-index")

    def _load(self) -> VectorIndex | None:
        with self._database.reading() as connection:
            query = "SELECT file FROM snapshots WHERE namespace = ?"
            snapshot = connection.execute(query, (self._namespace,)).fetchone()
        try:
            return VectorIndex.load(self._folder / snapshot[0]) if snapshot else None
        except (CorruptFile, OSError) as error:
            logger.warning("rebuilding the index of %s: %s", self._database.path, error)
            return None

    def _save(self, index: VectorIndex) -> None:
        """Each save has a new name, known only to SQLite: a restored database never meets a later index."""
        if self._database.path is None:
            return
        prefix = hashlib.sha256(self._namespace.encode()).hexdigest()[:16]
        name = f"{prefix}-{uuid.uuid4().hex}"
        try:
            self._sweep(index)
            self._folder.mkdir(exist_ok=True)
            index.save(self._folder / name)
            with self._database.writing() as connection:
                _check_generation(connection, self._generation)
                connection.execute("REPLACE INTO snapshots VALUES (?, ?)", (self._namespace, name))
            for stale in self._folder.glob(f"*{prefix}-*"):
                if stale.name != name:
                    stale.unlink(missing_ok=True)
        except (OSError, ApolliaError) as error:
            logger.warning("the index of %s was not saved: %s", self._database.path, error)
        self._unsaved = 0


def _read_embedder(connection: sqlite3.Connection) -> EmbedderRecord | None:
    row = connection.execute("SELECT generation, identity, probe FROM embedder").fetchone()
    return EmbedderRecord(row[0], json.loads(row[1]), np.frombuffer(row[2], _FLOAT)) if row else None


def _check_generation(connection: sqlite3.Connection, generation: str) -> None:
    if connection.execute("SELECT generation FROM embedder").fetchone() != (generation,):
        raise EmbedderChanged("the memory was re-embedded during this call")
