"""The vectors in SQLite, and the record of the embedder that made them. Every function blocks.

A namespace's vectors are stored in order of row, so the highest row says what is left to embed, or to index.
"""

from __future__ import annotations

import json
import sqlite3
import uuid
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from apollia_core.errors import ApolliaError
from apollia_core.memory.space import Space
from apollia_core.memory.store import Store

FLOAT = np.dtype("<f4")
Floats = NDArray[np.float32]


class EmbedderRecord(NamedTuple):
    generation: str  # Changes whenever the vectors are discarded.
    identity: dict[str, str]
    probe: Floats


class EmbedderChanged(ApolliaError):
    """The store was re-embedded, through another connection, during this call."""


class Backlog(NamedTuple):
    entries: int
    last_row: int


def are_sound(vectors: Floats) -> NDArray[np.bool_]:
    """For each vector, whether it has a direction."""
    return np.logical_and(np.isfinite(vectors).all(axis=-1), vectors.any(axis=-1))


def read_embedder(connection: sqlite3.Connection) -> EmbedderRecord | None:
    """A record made by a damaged model, which version 1 let in, counts as none."""
    row = connection.execute("SELECT generation, identity, probe FROM embedder").fetchone()
    record = row and EmbedderRecord(row[0], json.loads(row[1]), np.frombuffer(row[2], FLOAT))
    return record if record and are_sound(record.probe) else None


def check_generation(connection: sqlite3.Connection, generation: str) -> None:
    if connection.execute("SELECT generation FROM embedder").fetchone() != (generation,):
        raise EmbedderChanged("the memory was re-embedded during this call")


def last_embedded(space: Space) -> int:
    query = "SELECT coalesce(max(id), 0) FROM vectors WHERE namespace = ?"
    return int(space.connection.execute(query, (space.namespace,)).fetchone()[0])


def embedder(store: Store) -> EmbedderRecord | None:
    with store.database.reading() as connection:
        return read_embedder(connection)


def adopt(store: Store, identity: Mapping[str, str], probe: Floats, replace: bool) -> None:
    """Record the embedder, unless there is one already. `replace` discards it and all vectors."""
    with store.database.writing(derived=True) as connection:
        if replace or read_embedder(connection) is None:
            for table in ("embedder", "vectors", "snapshots", "changes"):
                connection.execute(f"DELETE FROM {table}")
            values = uuid.uuid4().hex, json.dumps(dict(identity)), probe.astype(FLOAT).tobytes()
            connection.execute("INSERT INTO embedder VALUES (?, ?, ?)", values)


def backlog(store: Store) -> Backlog:
    with store.reading() as space:
        (last,) = space.connection.execute("SELECT max(id) FROM items").fetchone()
        return Backlog(space.count_after(last_embedded(space)), last or 0)


def unembedded(store: Store, generation: str, up_to_row: int, characters: int) -> dict[int, str]:
    """The next texts to embed: about so many characters of them."""
    texts = {}
    with store.reading() as space:
        check_generation(space.connection, generation)
        for row, entry in space.after(last_embedded(space)):
            if row > up_to_row or characters <= 0:
                break
            texts[row] = entry.text
            characters -= len(texts[row]) + 16
    return texts


def put(store: Store, generation: str, rows: list[int], vectors: Floats) -> None:
    with store.database.writing(derived=True) as connection:
        check_generation(connection, generation)
        # An entry that was forgotten meanwhile gets none.
        connection.executemany(
            "INSERT OR IGNORE INTO vectors SELECT id, ?, ? FROM items WHERE id = ?",
            (
                (store.namespace, vector.data, row)
                for vector, row in zip(np.ascontiguousarray(vectors, FLOAT), rows, strict=True)
            ),
        )
        Space(connection, store.namespace).announce()


def discard_from(store: Store, row: int) -> None:
    """Have this row, and so every later one, embedded again."""
    with store.database.writing(derived=True) as connection:
        connection.execute("DELETE FROM vectors WHERE namespace = ? AND id >= ?", (store.namespace, row))
