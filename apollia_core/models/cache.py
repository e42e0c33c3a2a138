"""The folder of converted models, and of what each reference resolved to.

A file appears by renaming, whole or not at all, so readers take no lock and a mapped file never changes.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from apollia_core.machine import cache_root
from apollia_core.models.gguf_files import is_model, parts_of

DEFAULT_LABEL = "default"
_LAYOUT = "models-v1"  # Changes only if files from an earlier converter can no longer be used.


def _locked(path: Path) -> AbstractContextManager[object]:
    from filelock import FileLock  # Slow to import, and a model that is already cached needs no lock.

    return FileLock(path)


class Entry:
    """The cache's folder for one repository or checkpoint."""

    def __init__(self, *names: str) -> None:
        self.folder = cache_root().joinpath(_LAYOUT, *names)

    def find(self, label: str | None) -> Path | None:
        return self._follow(self._record(label))

    def records(self) -> dict[str, Path]:
        """Each label that has been resolved, and its file."""
        found = {record.stem: self._follow(record) for record in sorted(self.folder.glob("*.path"))}
        return {label: path for label, path in found.items() if path}

    def forget(self, label: str) -> None:
        self._record(label).unlink()

    def find_or_build(self, label: str | None, build: Callable[[], Path]) -> Path:
        """What `build` returned for this quantisation or file, calling it in one process at most."""
        record = self._record(label)
        if path := self._follow(record):
            return path
        self.folder.mkdir(parents=True, exist_ok=True)
        with _locked(self.folder / f"{record.stem}.lock"):
            if path := self._follow(record):
                return path
            path = build()
            # Relative where possible, so that the cache can be copied to a machine with no network.
            stored = path.relative_to(self.folder) if path.is_relative_to(self.folder) else path
            with self.writing(record) as draft:
                draft.write_bytes(os.fsencode(stored))
            return path

    @contextmanager
    def writing(self, target: Path) -> Iterator[Path]:
        """A path to write, in a scratch folder of its own; it becomes `target` if the block succeeds."""
        scratch = target.with_name(f"{target.name}.partial")
        with _locked(target.with_name(f"{target.name}.lock")):
            shutil.rmtree(scratch, ignore_errors=True)  # Left by a process that was killed.
            scratch.mkdir()
            try:
                draft = scratch / target.name
                yield draft
                with draft.open("r+b") as file:
                    os.fsync(file.fileno())
                draft.replace(target)
            finally:
                shutil.rmtree(scratch)

    def _record(self, label: str | None) -> Path:
        return self.folder / f"{label or DEFAULT_LABEL}.path"

    def _follow(self, record: Path) -> Path | None:
        if not record.is_file():
            return None
        path = self.folder / os.fsdecode(record.read_bytes())
        if record.stem == DEFAULT_LABEL and not (path.parent == self.folder or is_model(path.name)):
            return None  # A draft file was once taken for the model.
        return path if all(path.with_name(part).is_file() for part in parts_of(path.name)) else None
