"""A namespace's vector index, which follows the vectors in SQLite. Every method blocks.

A process has one for each namespace. It remembers the last row of `changes` that it applied. If that row is
gone or differs, as after a backup was restored, it starts again from the saved index.
"""

from __future__ import annotations

import hashlib
import json
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from apollia_core.errors import ApolliaError, CorruptFile
from apollia_core.lanes import Lane, stop_if_cancelled
from apollia_core.memory import filters, vectors
from apollia_core.memory.index import VectorIndex
from apollia_core.memory.space import Space
from apollia_core.memory.store import Store, chosen
from apollia_core.memory.waiting import SharedLock

logger = logging.getLogger("apollia_core.memory")

_ROWS_PER_READ = 4096
_CHANGES_WORTH_SAVING = 1000  # Fewer are quicker to index again than to save.
_SAVING_SHARE = 0.05  # Of the time, at most.
_SAVE_PATIENCE = 0.5  # Searches wait meanwhile, and can do without the file.


class Behind(Exception):
    """Some entries have no vector yet."""


class Unsound(Exception):
    """The stored vector of the row in `args` is NaN or zero."""


class Replica:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.searches = Lane(2)
        self.embedding = SharedLock()  # So that no entry is embedded twice.
        self._folder = Path(f"{store.database.path}-index")
        self._prefix = hashlib.sha256(store.namespace.encode()).hexdigest()[:16]
        self._lock = threading.Lock()  # Guards the rest. Taken before a transaction begins.
        self._index: VectorIndex | None = None
        self._generation = ""
        self._change = (0, 0)  # The number and token of the last one applied.
        self._last_row = 0
        self._is_current = False  # Whether it holds every vector that there was at `_change`.
        self._unsaved = 0
        self._next_save = 0.0

    @property
    def nbytes(self) -> int:
        return 0 if (index := self._index) is None else index.nbytes

    @contextmanager
    def searching(self, generation: str, *, complete: bool) -> Iterator[tuple[Space, VectorIndex]]:
        """The namespace, and an index of exactly its vectors. With `complete`, raises `Behind` if it is."""
        with self._lock:
            with self._up_to_date(generation, complete) as (space, index):
                if len(expired := space.expired()):
                    self._remove(expired)
                yield space, index
            # Saving at each doubling keeps its cost linear, and bounds what a crash makes us index again.
            if self._unsaved >= len(index) // 2 and time.monotonic() >= self._next_save:
                self._save()

    def forget(self, names: list[str] | None, where: filters.Filter | None) -> int:
        """Remove entries, from the saved index too. That file goes, so its contents are loaded first."""
        self._keep_saved_index()
        with self.store.writing() as space:
            space.remove(rows := chosen(space, names, where))
            query = "SELECT file FROM snapshots WHERE namespace = ? AND NOT stale"
            (sound,) = space.connection.execute(query, (space.namespace,)).fetchone() or (None,)
            if not sound:
                space.connection.execute("DELETE FROM snapshots WHERE namespace = ?", (space.namespace,))
            if self._delete_files(but=sound) and not sound and (index := self._index) is not None:
                self._unsaved = max(len(index), _CHANGES_WORTH_SAVING)
        self.store.database.empty_log()
        return len(rows)

    def save(self) -> None:
        """Save the index now, if enough has changed."""
        with self._lock:
            if self._unsaved >= _CHANGES_WORTH_SAVING and self.store.database.on_disk:
                self._save()

    def _keep_saved_index(self) -> None:
        if self._index is None and self._files() and (record := vectors.embedder(self.store)):
            with self._lock, self.store.reading() as space, suppress(vectors.EmbedderChanged):
                vectors.check_generation(space.connection, record.generation)
                self._follow_changes(space, record.generation)

    @contextmanager
    def _up_to_date(self, generation: str, complete: bool) -> Iterator[tuple[Space, VectorIndex]]:
        while True:  # A long build takes many short transactions: an open one would hold up `forget`.
            with self.store.reading() as space:
                vectors.check_generation(space.connection, generation)
                if complete and space.count_after(vectors.last_embedded(space), most=1):
                    raise Behind
                index = self._follow_changes(space, generation)
                if self._is_current or self._add_some(space, index):
                    self._is_current = True
                    yield space, index
                    return
            stop_if_cancelled()

    def _follow_changes(self, space: Space, generation: str) -> VectorIndex:
        """Apply the removals, and note whether there may be vectors to add."""
        query = "SELECT number, token, removed FROM changes WHERE space = ? AND number >= ? ORDER BY number"
        changes = space.connection.execute(query, (space.id, self._change[0])).fetchall()
        if not self._change[0]:  # It was loaded before the first change.
            changes.insert(0, (0, 0, "[]") if not changes or changes[0][0] == 1 else (-1, 0, "[]"))
        if (
            self._index is None
            or generation != self._generation
            or not changes
            or changes[0][:2] != self._change
        ):
            return self._load(space, generation)
        if len(changes) > 1:
            self._remove([row for *_, removed in changes[1:] for row in json.loads(removed)])
            self._change, self._is_current = changes[-1][:2], False
        return self._index

    def _load(self, space: Space, generation: str) -> VectorIndex:
        execute = space.connection.execute
        self._index = index = None
        if saved := execute("SELECT file FROM snapshots WHERE namespace = ?", (space.namespace,)).fetchone():
            try:
                index = VectorIndex.load(self._folder / saved[0])
            except (CorruptFile, OSError) as error:
                logger.warning("rebuilding the index of %s: %s", self.store.database.path, error)
        if index is None:
            (size,) = execute("SELECT length(probe) FROM embedder").fetchone()
            index = VectorIndex(size // vectors.FLOAT.itemsize, "cosine")
        keys = index.keys().astype(np.int64)
        stored = np.sort(
            filters.select(space.connection, "FROM vectors WHERE namespace = ?", space.namespace)
        )
        self._unsaved = index.remove(keys[~filters.is_among(keys, stored)], threads=1)
        query = "SELECT number, token FROM changes WHERE space = ? ORDER BY number DESC LIMIT 1"
        self._change = execute(query, (space.id,)).fetchone() or (0, 0)
        self._generation, self._last_row, self._is_current = generation, int(keys.max(initial=0)), False
        self._index = index
        return index

    def _add_some(self, space: Space, index: VectorIndex) -> bool:
        """Whether that was all."""
        found = space.connection.execute(
            "SELECT id, vector FROM vectors WHERE namespace = ? AND id > ? ORDER BY id LIMIT ?",
            (space.namespace, self._last_row, _ROWS_PER_READ),
        ).fetchall()
        if found:
            rows, blobs = zip(*found, strict=True)
            matrix = np.frombuffer(b"".join(blobs), vectors.FLOAT).reshape(len(rows), -1)
            if not (sound := vectors.are_sound(matrix)).all():
                raise Unsound(rows[sound.argmin()])
            index.add(np.array(rows, np.uint64), matrix, threads=1)  # The other cores are the models'.
            self._last_row = rows[-1]
            self._unsaved += len(rows)
        return len(found) < _ROWS_PER_READ

    def _remove(self, rows: ArrayLike) -> None:
        assert self._index is not None
        self._unsaved += self._index.remove(np.asarray(rows, np.uint64), threads=1)

    def _save(self) -> None:
        """Each save has a new name, known only to SQLite: a restored database never meets a later index."""
        database, started = self.store.database, time.monotonic()
        if self._unsaved < _CHANGES_WORTH_SAVING or not (
            database.on_disk and database.path and database.path.exists()
        ):
            return
        file = self._folder / f"{self._prefix}-{uuid.uuid4().hex}"
        try:
            self._folder.mkdir(0o700, exist_ok=True)
            # Under the write lock, so that nothing is forgotten between the last look and the file's arrival.
            with database.writing(derived=True, patience=_SAVE_PATIENCE) as connection:
                vectors.check_generation(connection, self._generation)
                index = self._follow_changes(Space(connection, self.store.namespace), self._generation)
                index.save(file)
                file.chmod(0o600)  # Until now, the folder kept others out.
                connection.execute(
                    "REPLACE INTO snapshots VALUES (?, ?, 0)", (self.store.namespace, file.name)
                )
                self._delete_files(but=file.name)
            self._unsaved = 0
        except (OSError, ApolliaError) as error:
            logger.warning("the index of %s was not saved: %s", database.path, error)
        self._next_save = started + (time.monotonic() - started) / _SAVING_SHARE

    def _files(self) -> list[Path]:
        return list(self._folder.glob(f"*{self._prefix}-*")) if self.store.database.on_disk else []

    def _delete_files(self, *, but: str | None) -> int:
        others = [file for file in self._files() if file.name != but]
        for file in others:
            file.unlink(missing_ok=True)
        return len(others)
