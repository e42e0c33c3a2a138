"""The three kinds of reference: a GGUF file, a folder, and a Hugging Face repository.

The hub client and the converter are imported only on a cache miss: both are slow to import.
"""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path

from apollia_core.errors import ModelLoadError
from apollia_core.models import gguf_files
from apollia_core.models.cache import Entry

_QUANTISED = re.compile(r"(.+):(\w[\w-]*)", re.DOTALL)
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def resolve(ref: str | os.PathLike[str], *, progress: bool = False) -> Path:
    """The GGUF file for `REF[:QUANT]`, downloaded and converted if this is its first use.

    `progress` draws bars on standard error. Raises `ModelLoadError`.
    """
    text = os.fspath(ref)
    if not text.strip():
        raise ValueError("the model reference is empty")
    try:
        return _resolve(text, progress)
    except OSError as error:
        raise ModelLoadError(f"cannot prepare {text}: {error}") from error


def _resolve(text: str, progress: bool) -> Path:
    name, quantisation = text, None
    if (match := _QUANTISED.fullmatch(text)) and not os.path.exists(os.path.expanduser(text)):
        name, quantisation = match[1], match[2].upper()
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.is_file():
        if quantisation:
            raise ModelLoadError(f"{path} is a file, whose quantisation is fixed: drop ':{quantisation}'")
        return gguf_files.checked(path)
    if path.is_dir():
        return _from_folder(path, quantisation, progress)
    if _REPOSITORY.fullmatch(name) and path.suffix.lower() != ".gguf":
        return _from_hub(name, quantisation, progress)
    raise ModelLoadError(
        f"no such file or folder: {name}. A model is a .gguf file, a folder of safetensors, "
        "or owner/repo[:QUANT] on Hugging Face"
    )


def _from_folder(folder: Path, quantisation: str | None, progress: bool) -> Path:
    files = {
        path.relative_to(folder).as_posix(): path.stat()
        for pattern in ("*", "*/*")
        for path in sorted(folder.glob(pattern))
        if path.is_file()
    }
    sizes = {name: status.st_size for name, status in files.items()}
    if parts := gguf_files.choose(sizes, quantisation, where=str(folder)):
        return gguf_files.checked(folder / parts[0])

    # An edited checkpoint is another model.
    state = [
        (name, status.st_size, status.st_mtime_ns)
        for name, status in files.items()
        if name.endswith((".safetensors", ".json", ".model", ".jinja"))
    ]
    digest = hashlib.sha256(repr((folder.resolve(), state)).encode()).hexdigest()[:16]
    entry = Entry("folders", digest)
    # A snapshot in the hub's cache is named after its commit; the model's name is two levels up.
    name = folder.parents[1].name.split("--")[-1] if folder.parent.name == "snapshots" else folder.name

    def build() -> Path:
        from apollia_core.models.convert import convert

        return convert(folder, name, quantisation, entry, progress=progress)

    return entry.find_or_build(quantisation, build)


def _from_hub(repository: str, quantisation: str | None, progress: bool) -> Path:
    entry = Entry("hub", *repository.lower().split("/"))

    def build() -> Path:
        from apollia_core.models.convert import check_supported, convert
        from apollia_core.models.hub import Snapshot

        snapshot = Snapshot(repository, progress=progress)
        if parts := gguf_files.choose(snapshot.sizes, quantisation, where=snapshot.description):
            return gguf_files.checked(snapshot.download(parts) / parts[0])
        # Refuse before the weights are downloaded.
        check_supported(snapshot.download(["config.json"]), quantisation)
        folder = snapshot.download(snapshot.checkpoint_files())
        return convert(folder, repository.partition("/")[2], quantisation, entry, progress=progress)

    return entry.find_or_build(quantisation, build)
