"""What every `Memory` on one file shares, so that making one is cheap."""

from __future__ import annotations

import os
import threading
from pathlib import Path
from weakref import WeakValueDictionary

from apollia_core.memory.database import Database
from apollia_core.memory.replica import Replica
from apollia_core.memory.store import Store

# By process too, because a fork may leave a lock held.
_databases: WeakValueDictionary[tuple[int, Path], Database] = WeakValueDictionary()
_replicas: WeakValueDictionary[tuple[Database, str], Replica] = WeakValueDictionary()
_locks: dict[int, threading.Lock] = {}


def replica_of(path: Path | None, namespace: str) -> Replica:
    """The process's one replica of a namespace. With no path, that of a new store in memory."""
    with _locks.setdefault(process := os.getpid(), threading.Lock()):
        database = _databases.setdefault((process, path), Database(path)) if path else Database(None)
        return _replicas.setdefault((database, namespace), Replica(Store(database, namespace)))
