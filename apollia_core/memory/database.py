"""The SQLite file: its connections, and the transactions that everything else runs in.

A process has one `Database` for each file. A transaction borrows a connection, so a read never queues behind
a write. Connections stay open only while some `Memory` uses the file.
"""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from apollia_core.errors import ApolliaError, CorruptFile
from apollia_core.lanes import Lane, queued_at, stop_if_cancelled
from apollia_core.memory import schema

BUSY_SECONDS = 60.0
_POLL_SECONDS = 0.05  # A wait notices this soon that it was cancelled.
_READERS = 4
_MOST_CONNECTIONS = 32  # Over all stores. Each takes two or three descriptors.
_LOG_BYTES_KEPT = 8 * 2**20


class _Connection:
    """Whoever holds `claim` may use it. No step waits, since the garbage collector may call `retire`."""

    def __init__(self, sqlite: sqlite3.Connection, files: object) -> None:
        self.sqlite = sqlite
        self.files = files  # What `Database._files` gave when it was opened.
        self.retired = False
        self.claim = threading.Lock()
        self.claim.acquire()

    def release(self) -> None:
        self.claim.release()
        if self.retired:
            self.retire()

    def retire(self) -> None:
        self.retired = True
        if self.claim.acquire(blocking=False):
            self.sqlite.close()


_opened: deque[_Connection] = deque()


class Database:
    """For any thread. Transactions block, so run them in `reads` or `writes`."""

    def __init__(self, path: Path | None) -> None:
        self.path = path  # None keeps everything in memory.
        self.reads, self.writes = Lane(_READERS), Lane(1)
        self._users: set[object] = set()
        self._connections: list[_Connection] = []
        self._opening = threading.Lock()
        self._writing = threading.Lock()
        # With no file, or one that is read-only, the one connection to a store in memory.
        self._private: _Connection | None = None

    @property
    def on_disk(self) -> bool:
        return self.path is not None and self._private is None

    def join(self, user: object) -> None:
        self._users.add(user)

    def leave(self, user: object) -> None:
        self._users.discard(user)
        if not self._users:
            for connection in self._connections:
                connection.retire()

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._borrowed() as connection, connection.sqlite as sqlite:
            sqlite.execute("BEGIN")
            self._persist(lambda: self._check_version(sqlite))
            yield sqlite

    @contextmanager
    def writing(
        self, *, derived: bool = False, patience: float | None = None
    ) -> Iterator[sqlite3.Connection]:
        """On disk when the block ends. A read-only store takes only `derived` data, in memory."""
        deadline = time.monotonic() + patience if patience else queued_at() + BUSY_SECONDS
        with self._write_turn(deadline), self._borrowed() as connection:
            if self.path and self._private and not derived:
                raise ApolliaError(f"the memory at {self.path} is read-only")
            with connection.sqlite as sqlite:
                # The write lock is taken first: an upgrade would not wait for it.
                self._persist(lambda: sqlite.execute("BEGIN IMMEDIATE"), deadline)
                self._check_version(sqlite)
                yield sqlite
                if not derived:  # Vectors are worth keeping.
                    stop_if_cancelled()
            if self.on_disk and connection.files != self._files():
                raise ApolliaError(f"the memory at {self.path} was deleted or replaced during a write")

    def empty_log(self) -> None:
        """The write-ahead log holds earlier versions of pages, and so the text that was deleted from them."""
        with self._borrowed() as connection:
            self._persist(
                lambda: not connection.sqlite.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0],
                problem="what was forgotten is still in its log, which another connection is using",
            )

    @contextmanager
    def _write_turn(self, deadline: float) -> Iterator[None]:
        """Quicker and fairer, among this process's writers, than polling SQLite's lock."""
        self._persist(lambda: self._writing.acquire(timeout=_POLL_SECONDS), deadline)
        try:
            yield
        finally:
            self._writing.release()

    def _persist(
        self,
        attempt: Callable[[], object],
        deadline: float | None = None,
        problem: str = "another connection keeps it locked",
    ) -> None:
        """Repeat `attempt` while it returns False or finds the database busy."""
        deadline = deadline or time.monotonic() + BUSY_SECONDS
        while True:
            try:
                if attempt() is not False:
                    return
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY:
                    raise
            if time.monotonic() > deadline:
                raise ApolliaError(f"gave up waiting for the memory at {self.path}: {problem}")
            stop_if_cancelled()
            time.sleep(0.002)  # SQLite does not wait for some of its locks.

    @contextmanager
    def _borrowed(self) -> Iterator[_Connection]:
        try:
            connection = self._idle() or self._open()
            try:
                yield connection
            finally:
                connection.retired |= not self._users and connection is not self._private
                connection.release()
        except (sqlite3.Error, OSError) as error:
            if _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise CorruptFile(f"{self.path} is damaged, or not a memory store: {error}") from error
            raise ApolliaError(f"cannot use the memory at {self.path}: {error}") from error

    def _idle(self) -> _Connection | None:
        files = self._files()
        if (private := self._private) and private.files == files:
            private.claim.acquire()
            return private
        for connection in self._connections:
            if connection.files != files:  # Deleted or replaced: what is written there would be lost.
                connection.retire()
            elif connection.claim.acquire(blocking=False):
                return connection
        return None

    def _files(self) -> object:
        """Changes when the path leads to other files, after a fork, and when a read-only store is changed."""
        marks: list[object] = [os.getpid()]
        for name in (self.path, f"{self.path}-wal") if self.path else ():
            with suppress(FileNotFoundError):
                status = os.stat(name)
                marks.append((status.st_ino, self._private and (status.st_mtime_ns, status.st_size)))
        return marks if self.path else None

    def _open(self) -> _Connection:
        self._persist(lambda: self._opening.acquire(timeout=_POLL_SECONDS))
        try:
            return self._idle() or self._connect()
        finally:
            self._opening.release()

    def _connect(self) -> _Connection:
        path = self.path if self.path and not _is_read_only(self.path) else None
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # SQLite gives its other files the same mode.
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        sqlite = sqlite3.connect(
            path or ":memory:", timeout=_POLL_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            if self.path and not path:
                _copy(self.path, sqlite)
            self._persist(lambda: self._prepare(sqlite, path))
        except BaseException:
            sqlite.close()
            raise
        connection = _Connection(sqlite, None)
        self._private = None if path else connection
        connection.files = self._files()
        if path:
            self._connections = [*(other for other in self._connections if not other.retired), connection]
            _opened.append(connection)
            with suppress(IndexError):
                while len(_opened) > _MOST_CONNECTIONS:
                    _opened.popleft().retire()
        return connection

    def _prepare(self, sqlite: sqlite3.Connection, path: Path | None) -> None:
        version = schema.version_of(sqlite, self.path)  # First, so that another program's file is left alone.
        sqlite.execute("PRAGMA journal_mode = WAL")
        sqlite.execute("PRAGMA synchronous = FULL")
        sqlite.execute("PRAGMA secure_delete = ON")
        sqlite.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES_KEPT}")
        if version == schema.VERSION:
            schema.version_of(sqlite, self.path)  # Opens the log.
            return
        if path:
            _keep_to_owner(path)
        schema.upgrade(sqlite, self.path)
        sqlite.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _check_version(self, sqlite: sqlite3.Connection) -> None:
        if sqlite.execute("PRAGMA user_version").fetchone()[0] != schema.VERSION:
            schema.version_of(sqlite, self.path)
            raise CorruptFile(f"{self.path} was overwritten while it was open")


def _is_read_only(path: Path) -> bool:
    return path.is_file() and not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK))


def _copy(path: Path, target: sqlite3.Connection) -> None:
    # Unless told that nobody writes, SQLite reads such a file only with a log, which it cannot create here.
    option = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    with closing(sqlite3.connect(f"{path.as_uri()}?{option}", uri=True, timeout=BUSY_SECONDS)) as source:
        source.backup(target)


def _keep_to_owner(path: Path) -> None:
    folder = Path(f"{path}-index")
    for file in (path, Path(f"{path}-wal"), Path(f"{path}-shm"), folder, *folder.glob("*")):
        with suppress(FileNotFoundError, PermissionError):  # Another user's file stays as they set it.
            file.chmod(file.stat().st_mode & 0o700)


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
