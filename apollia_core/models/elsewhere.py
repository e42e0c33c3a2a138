"""Models that Ollama or LM Studio already holds. They are read where they lie, and never changed."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from apollia_core.errors import ModelLoadError
from apollia_core.models import gguf_files
from apollia_core.models.hub_names import HubName

_LAYER = "application/vnd.ollama.image."


class Held(NamedTuple):
    name: str
    path: Path
    holder: str
    projector: Path | None = None
    adapter: Path | None = None


def held_models() -> Iterator[Held]:
    yield from _in_ollama()
    for folder in _lm_studio_folders():
        for path in sorted(folder.glob("*/*/*.gguf")):
            if gguf_files.is_model(path.name) and gguf_files.parts_of(path.name)[0] == path.name:
                yield Held(path.relative_to(folder).as_posix(), path, "LM Studio")


def find(text: str) -> Path | None:
    hub = HubName.parse(text)
    if hub and hub.revision:
        return None
    names = {text.lower(), f"{text.lower()}:latest"}
    if hub and not hub.file:
        names |= {
            f"{host}/{hub.repository}:{hub.quantisation or 'latest'}".lower()
            for host in ("hf.co", "huggingface.co")
        }
    in_repository = {}
    for held in held_models():
        if held.name.lower() in names:
            if held.adapter:
                raise ModelLoadError(
                    f"{held.name} has an adapter. Name the model {held.path}, and lora {held.adapter}"
                )
            return held.path
        if hub and held.holder == "LM Studio" and held.name.lower().startswith(f"{hub.repository.lower()}/"):
            in_repository[held.path.name] = held.path
    if not hub or hub.file or not in_repository:
        return None
    with suppress(ModelLoadError):  # It holds another quantisation.
        sizes = {name: path.stat().st_size for name, path in in_repository.items()}
        return in_repository[gguf_files.choose(sizes, hub.quantisation, where=text)[0]]
    return None


def _in_ollama() -> Iterator[Held]:
    chosen = os.environ.get("OLLAMA_MODELS")
    # The last is that of Linux's service.
    for store in map(Path, [chosen] if chosen else ["~/.ollama/models", "/usr/share/ollama/.ollama/models"]):
        manifests = store.expanduser() / "manifests"
        for manifest in sorted(manifests.glob("*/*/*/*")) if os.access(manifests, os.R_OK) else ():
            name = f"{manifest.parent.relative_to(manifests).as_posix()}:{manifest.name}"
            name = name.removeprefix("registry.ollama.ai/").removeprefix("library/")
            with suppress(
                OSError, ValueError, LookupError, TypeError, AttributeError
            ):  # Cloud models have none.
                blobs = {
                    layer["mediaType"].removeprefix(_LAYER): manifests.with_name("blobs")
                    / layer["digest"].replace(":", "-")
                    for layer in json.loads(manifest.read_bytes())["layers"]
                }
                if blobs["model"].is_file():
                    yield Held(name, blobs["model"], "Ollama", blobs.get("projector"), blobs.get("adapter"))


def _lm_studio_folders() -> list[Path]:
    return [Path(folder).expanduser() for folder in ("~/.lmstudio/models", "~/.cache/lm-studio/models")]
