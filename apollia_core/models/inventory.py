"""The models on this machine: listing them, and removing those that this library fetched."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from apollia_core.errors import ModelLoadError
from apollia_core.models import gguf_files
from apollia_core.models.cache import DEFAULT_LABEL, Entry
from apollia_core.models.elsewhere import Held, held_models
from apollia_core.models.hub_names import HubName
from apollia_core.models.reference import projector_of


def models_here() -> list[Held]:
    """Each under a name that is a reference to it."""
    return [*(held for entry in _entries() for held in _held_in(entry)), *held_models()]


def size_of(model: Path) -> int:
    return sum(part.stat().st_size for part in _parts(model))


def remove(reference: str) -> int:
    """Delete one quantisation, or with none named all of a repository's. Returns the bytes freed."""
    hub = HubName.parse(reference)
    freed, is_found = 0, False
    for entry in _entries():
        records = entry.records()
        is_named = hub is not None and entry.folder == Entry("hub", *hub.folders).folder
        doomed = {held.path for held in _held_in(entry) if held.name == reference}
        doomed |= {path for label, path in records.items() if hub and is_named and hub.label in (None, label)}
        if not doomed:
            continue
        is_found, is_last = True, doomed == set(records.values())
        files = {part for model in doomed for part in _parts(model)}
        files |= set(filter(None, map(projector_of, doomed))) if is_last else set()
        for label in [label for label, path in records.items() if path in doomed]:
            entry.forget(label)
        freed += sum(map(_delete, files))
        if is_last:
            shutil.rmtree(entry.folder)
    if not is_found:
        raise ModelLoadError(f"{reference} is not among the models that apollia-core fetched or converted")
    return freed


def _entries() -> Iterator[Entry]:
    root = Entry().folder
    for folder in sorted([*root.glob("hub/*/*"), *root.glob("folders/*")]):
        yield Entry(*folder.relative_to(root).parts)


def _held_in(entry: Entry) -> Iterator[Held]:
    labels: dict[Path, str] = {}
    for label, path in sorted(entry.records().items(), key=lambda record: record[0] == DEFAULT_LABEL):
        labels.setdefault(path, label)
    for path, label in labels.items():
        if entry.folder.parent.name == "folders":
            yield Held(str(path), path, "converted")
            continue
        variant = "" if label == DEFAULT_LABEL else f"/{unquote(label)}" if "." in label else f":{label}"
        name = f"{entry.folder.parent.name}/{entry.folder.name}{variant}"
        yield Held(name, path, "converted" if path.parent == entry.folder else "downloaded")


def _parts(model: Path) -> list[Path]:
    return [model.with_name(name) for name in gguf_files.parts_of(model.name)]


def _delete(file: Path) -> int:
    """In the hub's cache a file is a link to its content, which another revision may share."""
    content, size = file.resolve(), file.stat().st_size
    file.unlink()
    if content.is_file():
        snapshots = content.parent.with_name("snapshots")
        if not snapshots.is_dir() or any(link.resolve() == content for link in snapshots.rglob("*")):
            return 0
        content.unlink()
    return size
