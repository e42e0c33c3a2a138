"""Loads a model once, and frees it only when no thread can still be using it."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

from apollia_core.errors import BackendError


class _Closable(Protocol):
    def close(self) -> None: ...


Loaded = TypeVar("Loaded", bound=_Closable)


def closed_error() -> BackendError:
    return BackendError("the runtime is closed")


class Lifetime(Generic[Loaded]):
    def __init__(self, load: Callable[[], Loaded]) -> None:
        self.loaded: Loaded | None = None
        self.closed = False
        self._load_model = load
        self._loading = threading.Lock()
        self._changed = threading.Condition()
        self._users = 0
        self._process: int | None = None

    def check(self) -> None:
        if self._is_inherited():
            raise BackendError("this model was loaded before a fork: create a Runtime in the new process")
        if self.closed:
            raise closed_error()

    def claim(self) -> None:
        """From now on, refuse any use in a forked child."""
        self.check()
        self._process = os.getpid()

    @contextmanager
    def use(self) -> Iterator[Loaded]:
        self.check()
        with self._changed:
            self.check()
            self._users += 1
        try:
            yield self.loaded or self._load()
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def close(self) -> None:
        if self._is_inherited():  # The threads and locks stayed with the parent.
            return
        with self._changed:
            self.closed = True
            self._changed.wait_for(lambda: not self._users)
        with self._loading:
            if self.loaded:
                self.loaded.close()
        atexit.unregister(self.close)

    def abandon(self) -> None:
        """`close` for the garbage collector, which may be running on the very thread that must end."""
        if self.loaded and not self.closed:
            threading.Thread(target=self.close, name="apollia-close").start()

    def _is_inherited(self) -> bool:
        return self._process not in (None, os.getpid())

    def _load(self) -> Loaded:
        with self._loading:
            if self.loaded is None:
                self.claim()
                self.loaded = self._load_model()
                atexit.register(self.close)
            return self.loaded
