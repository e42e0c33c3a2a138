"""The tables, and the migration from version 1.

An entry never changes and its row id is never reused: a new value is a new row. So whatever was derived from
an id (its postings, its vector, its place in an index in any process) is either right or refers to nothing.

Text is in `bodies` alone, and the other tables have hashes of it. See `Space.remove` for the reason.
"""

from __future__ import annotations

import sqlite3
from pathlib import Path

from apollia_core.errors import CorruptFile
from apollia_core.memory.entries import Entry
from apollia_core.memory.space import BODIES, Space

VERSION = 2
_APPLICATION_ID = int.from_bytes(b"APOL")
_ROWS_PER_READ = 10_000

_SINCE_VERSION_1 = (
    "CREATE TABLE vectors (id INTEGER PRIMARY KEY, namespace TEXT NOT NULL, vector BLOB NOT NULL)",
    "CREATE INDEX vectors_in_order ON vectors (namespace, id)",
    "CREATE TABLE embedder (generation TEXT NOT NULL, identity TEXT NOT NULL, probe BLOB NOT NULL)",
    "CREATE TABLE snapshots (namespace TEXT PRIMARY KEY, file TEXT NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
)
_SINCE_VERSION_2 = (
    """CREATE TABLE spaces (
        id INTEGER PRIMARY KEY,
        namespace TEXT NOT NULL UNIQUE,
        entries INTEGER NOT NULL DEFAULT 0,
        terms INTEGER NOT NULL DEFAULT 0
    )""",
    """CREATE TABLE items (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        space INTEGER NOT NULL,
        kind TEXT NOT NULL,
        name_hash INTEGER NOT NULL,
        weight REAL NOT NULL,
        written_at REAL NOT NULL,
        expires_at REAL
    )""",
    "CREATE INDEX items_in_order ON items (space, id, expires_at)",
    "CREATE INDEX items_by_name ON items (space, name_hash)",
    "CREATE INDEX facts_by_age ON items (space, written_at) WHERE kind = 'semantic'",
    "CREATE INDEX items_by_expiry ON items (expires_at, space) WHERE expires_at IS NOT NULL",
    f"CREATE TABLE bodies {BODIES}",
    "CREATE TABLE body_sizes (live INTEGER NOT NULL, blank INTEGER NOT NULL)",
    "INSERT INTO body_sizes VALUES (0, 0)",
    """CREATE TABLE postings (
        space INTEGER, term INTEGER, first INTEGER, list BLOB NOT NULL, PRIMARY KEY (space, term, first)
    ) WITHOUT ROWID""",
    """CREATE TABLE fields (
        space INTEGER, field INTEGER, value, id INTEGER, PRIMARY KEY (space, field, value, id)
    ) WITHOUT ROWID""",
    # The latest changes to each namespace's vectors, which the index in each process follows.
    """CREATE TABLE changes (
        space INTEGER, number INTEGER, token INTEGER NOT NULL, removed TEXT NOT NULL,
        PRIMARY KEY (space, number)
    ) WITHOUT ROWID""",
    # Whether the saved index may hold a vector that has been removed since.
    "ALTER TABLE snapshots ADD COLUMN stale INTEGER NOT NULL DEFAULT 1",
    f"PRAGMA user_version = {VERSION}",
)


def version_of(connection: sqlite3.Connection, path: Path | None) -> int:
    """0 for an empty file. Raises for one that this library cannot use."""
    application, version, objects = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not objects:
        return 0
    if application != _APPLICATION_ID:
        raise CorruptFile(f"{path} is another program's database, not a memory store")
    if not 1 <= version <= VERSION:
        raise CorruptFile(f"{path} has schema version {version}; this library reads up to {VERSION}")
    return int(version)


def upgrade(connection: sqlite3.Connection, path: Path | None) -> None:
    """Create or migrate the store in one transaction, unless another process gets there first."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")  # Waits for a process that is already at it.
        version = version_of(connection, path)
    if version == 1:
        connection.execute("VACUUM")  # Version 1 left what it deleted in free pages.
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        if (version := version_of(connection, path)) == VERSION:
            return
        for statement in (*(() if version else _SINCE_VERSION_1), *_SINCE_VERSION_2):
            connection.execute(statement)
        if version == 1:
            _move_entries(connection)


def _move_entries(connection: sqlite3.Connection) -> None:
    """Rows keep their ids, so vectors and saved indexes stay valid.

    The old tables' names go, so a process that still runs version 1 gets errors and cannot write unnoticed.
    """
    last = 0
    query = f"SELECT id, namespace, {', '.join(Entry._fields)} FROM entries WHERE id > ? ORDER BY id LIMIT ?"
    while rows := connection.execute(query, (last, _ROWS_PER_READ)).fetchall():
        Space.insert_rows(connection, [(row, name, Entry(*columns)) for row, name, *columns in rows])
        last = rows[-1][0]
    connection.execute("DELETE FROM sqlite_sequence WHERE name = 'items'")
    connection.execute("UPDATE sqlite_sequence SET name = 'items' WHERE name = 'entries'")
    connection.execute("DROP TABLE entries")
    connection.execute("DROP TABLE keywords")
