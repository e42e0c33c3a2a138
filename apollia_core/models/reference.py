"""The kinds of reference: a GGUF file, a folder, a Hugging Face repository, and another program's model.

The hub client and the converter are imported only on a cache miss: both are slow to import.
"""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path

from apollia_core.errors import ModelLoadError
from apollia_core.models import elsewhere, gguf_files
from apollia_core.models.cache import Entry
from apollia_core.models.hub_names import HubName

_QUANTISED = re.compile(r"(.+):(\w[\w-]*)", re.DOTALL)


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
    hub = HubName.parse(text.strip())
    if found := (hub and Entry("hub", *hub.folders).find(hub.label)) or elsewhere.find(text.strip()):
        return found
    # A mistyped path can look like a file of a repository.
    if hub and not (hub.file and os.path.isdir(text.partition("/")[0])):
        return _from_hub(hub, progress)
    raise ModelLoadError(
        f"no such file or folder: {name}. A model is a .gguf file, a folder of safetensors, "
        "owner/repo[:QUANT] on Hugging Face, or a name in `apollia-core list`"
    )


def looks_like_reference(text: str) -> bool:
    """For the command line, where a word may be a model or a question."""
    path = Path(os.path.expanduser(match[1] if (match := _QUANTISED.fullmatch(text)) else text))
    if text.lower().endswith(".gguf"):
        return not re.search(r"\s", text) or os.path.isfile(path)
    is_checkpoint = os.path.isdir(path) and any(f.suffix in (".gguf", ".safetensors") for f in path.iterdir())
    return is_checkpoint or bool(HubName.parse(text) or elsewhere.find(text))


def gguf_file(path: str | os.PathLike[str]) -> Path:
    if not (file := Path(path).expanduser().absolute()).is_file():
        raise ModelLoadError(f"no such file: {file}")
    return gguf_files.checked(file)


def projector_of(model: Path) -> Path | None:
    """The image encoder that belongs to this model's file."""
    if model.parent.name == "blobs":
        return next((held.projector for held in elsewhere.held_models() if held.path == model), None)
    is_download = "snapshots" in model.parts[-4:-2]
    # A repository may keep each quantisation in a folder, and the projector above them.
    for folder in model.parents[: 2 if is_download else 1]:
        names = [path.name for path in folder.glob("*.[gG][gG][uU][fF]")]
        if name := gguf_files.projector_among(names, model.name, is_one_model=is_download):
            return folder / name
    return None


def _from_folder(folder: Path, quantisation: str | None, progress: bool) -> Path:
    files = {
        path.relative_to(folder).as_posix(): path.stat()
        for pattern in ("*", "*/*")
        for path in sorted(folder.glob(pattern))
        if path.is_file()
    }
    sizes = {name: status.st_size for name, status in files.items()}
    if parts := gguf_files.choose(sizes, quantisation, where=str(folder), is_one_model=False):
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


def _from_hub(name: HubName, progress: bool) -> Path:
    entry, quantisation = Entry("hub", *name.folders), name.quantisation

    def build() -> Path:
        from apollia_core.models.convert import check_supported, convert
        from apollia_core.models.hub import Snapshot

        snapshot = Snapshot(name.repository, name.revision, progress=progress)
        if name.file and name.file not in snapshot.sizes:
            offered = ", ".join(sorted(filter(gguf_files.is_model, snapshot.sizes))) or "no GGUF file"
            raise ModelLoadError(f"{snapshot.description} has no {name.file}; it offers {offered}")
        if parts := (
            gguf_files.parts_of(name.file)
            if name.file
            else gguf_files.choose(snapshot.sizes, quantisation, where=snapshot.description)
        ):
            projector = gguf_files.projector_among(snapshot.sizes, parts[0])
            return gguf_files.checked(snapshot.download([*parts, *filter(None, [projector])]) / parts[0])
        files = snapshot.checkpoint_files()
        # Refuse before the weights are downloaded.
        check_supported(snapshot.download([f for f in files if not f.endswith(".safetensors")]), quantisation)
        model = name.repository.partition("/")[2]
        return convert(snapshot.download(files), model, quantisation, entry, progress=progress)

    return entry.find_or_build(name.label, build)
