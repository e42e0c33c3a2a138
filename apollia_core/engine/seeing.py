"""Encodes images on a thread of their own, which takes turns at the cores with the engine's."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import TypeAlias

from apollia_core.engine.job import Job
from apollia_core.errors import UnsupportedContent
from apollia_core.libllama.model import Model, file_identity
from apollia_core.libllama.projector import Projector
from apollia_core.libllama.trial import try_loading
from apollia_core.prompting.pictures import Picture, Pictures

OnDone: TypeAlias = Callable[[Job, BaseException | None], None]


class Sight:
    """The projector and the thread are made for the first image."""

    def __init__(self, path: Path, model: Model, load: Callable[[Path, Model], Projector]) -> None:
        self.encoded = 0
        self.pictures = Pictures(self._loaded, file_identity(path))
        self._path, self._model, self._load = path, model, load
        self._loading = threading.Lock()
        self._projector: Projector | None = None
        self._refusal = ""
        self._is_closed = False
        self._waiting: SimpleQueue[tuple[Job, Picture, OnDone] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="apollia-images", daemon=True)

    def encode(self, job: Job, picture: Picture, on_done: OnDone) -> None:
        self._waiting.put((job, picture, on_done))

    def close(self) -> None:
        self._is_closed = True
        if self._projector:
            self._waiting.put(None)
            self._thread.join()
            self._projector.close()

    def _loaded(self) -> Projector:
        with self._loading:
            if self._refusal:
                raise UnsupportedContent(self._refusal)
            if self._projector is None:
                try_loading(self._model.path, projector=self._path)
                try:
                    self._projector = self._load(self._path, self._model)
                except UnsupportedContent as error:
                    self._refusal = str(error)
                    raise
                self._thread.start()
            return self._projector

    def _run(self) -> None:
        while waiting := self._waiting.get():
            self._encode(*waiting)
            del waiting  # An idle thread holds on to no request.

    def _encode(self, job: Job, picture: Picture, on_done: OnDone) -> None:
        def is_wanted() -> bool:
            return not (job.has_ended or self._is_closed)

        try:
            if picture.rows is None and is_wanted():
                picture.rows = self._loaded().encode(picture.pixels(), is_wanted)
                if picture.rows is not None:
                    picture.encoded_file, self.encoded = "", self.encoded + 1
        except BaseException as error:
            on_done(job, error)
        else:
            on_done(job, None)
