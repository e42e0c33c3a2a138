"""The SQLite file: its schema, and the transactions that everything else runs in.

A row of `entries` never changes and its id is never reused: a new value is a new row. So whatever was derived
from an id (its terms, its vector, its place in an index in any process) is either right or refers to nothing.
"""

from __future__ import annotations

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from apollia_core.errors import ApolliaError, CorruptFile

SCHEMA_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"APOL")
_BUSY_SECONDS = 60

_SCHEMA = (
    """CREATE TABLE entries (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        namespace TEXT NOT NULL,
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        weight REAL NOT NULL,
        written_at REAL NOT NULL,
        expires_at REAL,
        origin TEXT,
        metadata TEXT,
        content TEXT NOT NULL,
        UNIQUE (namespace, kind, name)
    )""",
    "CREATE INDEX entries_in_order ON entries (namespace, id, expires_at)",
    "CREATE INDEX entries_by_age ON entries (namespace, kind, written_at)",
    "CREATE INDEX entries_by_expiry ON entries (expires_at) WHERE expires_at IS NOT NULL",
    # keywords.py does the tokenising; `ascii` only splits its result at the spaces.
    "CREATE VIRTUAL TABLE keywords USING fts5(terms, tokenize = 'ascii')",
    "CREATE TABLE vectors (id INTEGER PRIMARY KEY, namespace TEXT NOT NULL, vector BLOB NOT NULL)",
    "CREATE INDEX vectors_in_order ON vectors (namespace, id)",
    "CREATE TABLE embedder (generation TEXT NOT NULL, identity TEXT NOT NULL, probe BLOB NOT NULL)",
    "CREATE TABLE snapshots (namespace TEXT PRIMARY KEY, file TEXT NOT NULL)",
    """CREATE TRIGGER forget AFTER DELETE ON entries BEGIN
        DELETE FROM keywords WHERE rowid = old.id;
        DELETE FROM vectors WHERE id = old.id;
    END""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)


class Database:
    """One connection, opened on first use, for any thread. Every method blocks."""

    def __init__(self, path: Path | None) -> None:
        self.path = path  # None keeps everything in memory.
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        self._closed = False

    def reading(self) -> AbstractContextManager[sqlite3.Connection]:
        return self._transaction("BEGIN")

    def writing(self) -> AbstractContextManager[sqlite3.Connection]:
        """On disk when the block ends. The write lock is taken first: an upgrade would not wait for it."""
        return self._transaction("BEGIN IMMEDIATE")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._connection:
                self._connection.close()

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        with self._lock:
            if self._closed:
                raise ApolliaError(f"the memory at {self.path} is closed")
            try:
                self._connection = self._connection or self._open()
                with self._connection:
                    self._connection.execute(begin)
                    yield self._connection
            except (sqlite3.Error, OSError) as error:
                if _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                    raise CorruptFile(f"{self.path} is damaged, or not a memory store: {error}") from error
                raise ApolliaError(f"cannot use the memory at {self.path}: {error}") from error

    def _open(self) -> sqlite3.Connection:
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(
            self.path or ":memory:", timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            is_new = self._is_new(connection)  # First, so that another program's file is left as it is.
            _use_write_ahead_log(connection)
            connection.execute("PRAGMA synchronous = FULL")
            if is_new:
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    if self._is_new(connection):
                        for statement in _SCHEMA:
                            connection.execute(statement)
        except BaseException:
            connection.close()
            raise
        return connection

    def _is_new(self, connection: sqlite3.Connection) -> bool:
        application, version, objects = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if objects and application != _APPLICATION_ID:
            raise CorruptFile(f"{self.path} is another program's database, not a memory store")
        if objects and version != SCHEMA_VERSION:
            raise CorruptFile(
                f"{self.path} has schema version {version}; this library reads {SCHEMA_VERSION}"
            )
        return not objects


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    """SQLite does not wait for this statement's lock, which two processes creating a store contend for."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
