"""A namespace's vectors: the truth in SQLite, and an index that follows it. Every method blocks.

Vectors are stored in order of row id, so the highest id says what is left to embed, or to index.
Deletions are not announced: each result is looked up in SQLite, and leaves the index if it is gone.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import sqlite3
import threading
import uuid
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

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


class _Replica:
    """The index of one generation of a namespace. It lives while a `Vectors` of this process uses it."""

    def __init__(self, generation: str, dimensions: int) -> None:
        self.generation = generation
        self.lock = threading.Lock()  # Guards the rest. Taken before a database's.
        self.index = VectorIndex(dimensions, "cosine")
        self.last_row = 0
        self.unsaved = 0

    def add(self, found: list[tuple[int, bytes]]) -> None:
        rows, blobs = zip(*found, strict=True)
        vectors = np.frombuffer(b"".join(blobs), _FLOAT).reshape(len(rows), -1)
        self.index.add(np.array(rows, np.uint64), vectors, threads=1)  # The other cores are the models'.
        self.last_row = rows[-1]
        self.unsaved += len(rows)

    def remove(self, rows: NDArray[np.uint64]) -> None:
        self.unsaved += self.index.remove(rows, threads=1)


_replicas: WeakValueDictionary[Hashable, _Replica] = WeakValueDictionary()


class Vectors:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._database = store.database
        self._namespace = store.namespace
        self._replica: _Replica | None = None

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
        replica = self._replica_of(generation, len(query))
        with replica.lock:
            self._update(replica)
            missed = False
            while len(index := replica.index):
                keys, distances = index.search(query, limit)
                rows = keys.tolist()
                entries = self._store.by_row(rows)
                if len(entries) == len(rows):
                    pairs = zip(rows, distances.tolist(), strict=True)
                    return {row: (entries[row], 1 - distance) for row, distance in pairs}
                replica.remove(np.setdiff1d(keys, np.array(list(entries), np.uint64)))
                if missed:  # Twice: many are gone, and one sweep is cheaper than meeting them all.
                    self._sweep(replica)
                missed = True
            return {}

    def close(self) -> None:
        replica, self._replica = self._replica, None
        if replica:
            with replica.lock:
                if replica.unsaved >= _CHANGES_WORTH_SAVING:
                    self._save(replica)

    def _replica_of(self, generation: str, dimensions: int) -> _Replica:
        replica = self._replica
        if replica is None or replica.generation != generation:
            path = self._database.path
            # The process, because a fork may leave a lock held; the path, because a copy has the generation.
            key = os.getpid(), path and path.resolve(), self._namespace, generation
            replica = self._replica = _replicas.setdefault(key, _Replica(generation, dimensions))
        return replica

    def _update(self, replica: _Replica) -> None:
        if not replica.last_row and (saved := self._load(replica.generation)):
            replica.index, replica.last_row = saved, int(saved.keys().max())
            self._sweep(replica)
        while True:
            with self._database.reading() as connection:
                _check_generation(connection, replica.generation)
                found = connection.execute(
                    "SELECT id, vector FROM vectors WHERE namespace = ? AND id > ? ORDER BY id LIMIT ?",
                    (self._namespace, replica.last_row, _ROWS_PER_READ),
                ).fetchall()
            if found:
                replica.add(found)
            if len(found) < _ROWS_PER_READ:
                break
        # Saving at each doubling keeps its cost linear, and bounds what a crash makes us index again.
        if replica.unsaved >= max(_CHANGES_WORTH_SAVING, len(replica.index) // 2):
            self._save(replica)

    def _sweep(self, replica: _Replica) -> None:
        live = np.array(self._store.live_rows(), np.uint64)
        replica.remove(np.setdiff1d(replica.index.keys(), live, assume_unique=True))

    @property
    def _folder(self) -> Path:
        return Path(f"{self._database.path}-index")

    def _load(self, generation: str) -> VectorIndex | None:
        with self._database.reading() as connection:
            _check_generation(connection, generation)
            query = "SELECT file FROM snapshots WHERE namespace = ?"
            snapshot = connection.execute(query, (self._namespace,)).fetchone()
        try:
            return VectorIndex.load(self._folder / snapshot[0]) if snapshot else None
        except (CorruptFile, OSError) as error:
            logger.warning("rebuilding the index of %s: %s", self._database.path, error)
            return None

    def _save(self, replica: _Replica) -> None:
        """Each save has a new name, known only to SQLite: a restored database never meets a later index."""
        if self._database.path is None:
            return
        prefix = hashlib.sha256(self._namespace.encode()).hexdigest()[:16]
        file = self._folder / f"{prefix}-{uuid.uuid4().hex}"
        try:
            self._sweep(replica)
            self._folder.mkdir(exist_ok=True)
            replica.index.save(file)
            with self._database.writing() as connection:
                _check_generation(connection, replica.generation)
                if file.exists():  # Otherwise another process has just saved, and cleared this one away.
                    connection.execute("REPLACE INTO snapshots VALUES (?, ?)", (self._namespace, file.name))
                    for stale in set(self._folder.glob(f"*{prefix}-*")) - {file}:
                        stale.unlink(missing_ok=True)
        except (OSError, ApolliaError) as error:
            logger.warning("the index of %s was not saved: %s", self._database.path, error)
        replica.unsaved = 0


def _read_embedder(connection: sqlite3.Connection) -> EmbedderRecord | None:
    row = connection.execute("SELECT generation, identity, probe FROM embedder").fetchone()
    return EmbedderRecord(row[0], json.loads(row[1]), np.frombuffer(row[2], _FLOAT)) if row else None


def _check_generation(connection: sqlite3.Connection, generation: str) -> None:
    if connection.execute("SELECT generation FROM embedder").fetchone() != (generation,):
        raise EmbedderChanged("the memory was re-embedded during this call")
