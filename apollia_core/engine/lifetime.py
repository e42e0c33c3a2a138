"""Loads a model once, and frees it only when no thread can still be using it."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from apollia_core.engine.engine import Engine, closed_error
from apollia_core.engine.job import Job
from apollia_core.engine.loading import LoadedModel, Settings
from apollia_core.engine.prompt import Prompt
from apollia_core.errors import BackendError
from apollia_core.types import Request


class Lifetime:
    def __init__(self, settings: Settings) -> None:
        self.loaded: LoadedModel | None = None
        self._settings = settings
        self._loading = threading.Lock()
        self._changed = threading.Condition()
        self._users = 0
        self._closed = False
        self._process: int | None = None

    def check(self) -> None:
        if self._is_inherited():
            raise BackendError("this model was loaded before a fork: create a Runtime in the new process")
        if self._closed:
            raise closed_error()

    @contextmanager
    def use(self) -> Iterator[LoadedModel]:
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

    def prepare(self, request: Request) -> tuple[Prompt, Job]:
        with self.use() as loaded:
            return loaded.prepare(request)

    def submit(self, job: Job) -> Engine:
        with self.use() as loaded:
            loaded.engine.submit(job)
            return loaded.engine

    def close(self) -> None:
        if self._is_inherited():  # The threads and locks stayed with the parent.
            return
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._users)
        with self._loading:
            if self.loaded:
                self.loaded.close()
        atexit.unregister(self.close)

    def abandon(self) -> None:
        """`close` for the garbage collector, which may be running on the very thread that must end."""
        if self.loaded and not self._closed:
            threading.Thread(target=self.close, name="apollia-close").start()

    def _is_inherited(self) -> bool:
        return self._process not in (None, os.getpid())

    def _load(self) -> LoadedModel:
        with self._loading:
            if self.loaded is None:
                self._process = os.getpid()
                self.loaded = LoadedModel(self._settings)
                atexit.register(self.close)
            return self.loaded
