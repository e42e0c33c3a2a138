"""Tries a model file in a child process first. llama.cpp aborts on many values that a damaged file can hold.

A file that has passed is remembered by a digest of its header, so this costs time only once.
"""

from __future__ import annotations

import importlib.metadata
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import xxhash

from apollia_core.errors import ModelLoadError
from apollia_core.machine import cache_root

_HEADER_BYTES = 32 << 20  # The metadata of the largest vocabularies takes half of this.
_EVALUATED_BYTES = 4 << 30  # A larger model's graph is only built, so that its weights are not read twice.
_STARTED = "started"
_CHILD = (
    "import sys; sys.path[:0] = sys.argv[4:]; "
    "from apollia_core.libllama.trial import load; load(*sys.argv[1:4])"
)


def try_loading(model: Path, *, projector: Path | None = None, adapter: Path | None = None) -> None:
    """Raises only for a crash. What llama.cpp refuses by itself, the real load reports."""
    path = projector or adapter or model
    try:
        with path.open("rb") as file:
            digest = xxhash.xxh3_128(file.read(_HEADER_BYTES), seed=path.stat().st_size)
    except OSError:
        return
    digest.update(importlib.metadata.version("llama-cpp-python").encode())
    passed = cache_root() / "tried-v1" / digest.hexdigest()
    # In a frozen or embedding program, `sys.executable` is that program.
    if passed.exists() or not Path(sys.executable or "").name.lower().startswith("python"):
        return
    command = [
        sys.executable,
        "-I",
        "-c",
        _CHILD,
        *map(str, [model, projector or "", adapter or "", *sys.path]),
    ]
    child = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, env=os.environ | {"GGML_NO_BACKTRACE": "1"}
    )
    if child.returncode < 0 and child.stdout.startswith(_STARTED.encode()):
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2].rpartition("/")[2]
        raise ModelLoadError(
            f"cannot load {path}: it is damaged, and llama.cpp would crash on it "
            f"({last_words[-300:] or f'signal {-child.returncode}'})"
        )
    if child.returncode == 0:
        with suppress(OSError):
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()


def load(name: str, projector: str, adapter: str) -> None:
    """The child's part."""
    import resource
    import threading

    from apollia_core.libllama.context import Context
    from apollia_core.libllama.encoder import Encoder
    from apollia_core.libllama.model import Model
    from apollia_core.libllama.projector import Projector
    from apollia_core.libllama.vocabulary import Vocabulary
    from apollia_core.machine import default_threads

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print(_STARTED, flush=True)
    path, threads = Path(name), default_threads()
    is_large = path.stat().st_size > _EVALUATED_BYTES and not adapter
    model = Model(path, gpu_layers=0, sizes_only=is_large, repack=False)
    if projector:
        Projector(Path(projector), model, threads, threading.Lock(), own_kernels=False).layout(640, 480)
        return
    if adapter:
        model.adapt(Path(adapter))
    tokens = Vocabulary(model).tokenize("A é\n")
    if model.metadata(f"{model.metadata('general.architecture')}.attention.causal") == "false":
        encoder = Encoder(model, max_tokens=64, threads=threads, own_kernels=False)
        if not is_large:
            encoder.encode([tokens[:1] or [0]])
    else:
        context = Context(model, 256, 1, threads, threading.Lock(), own_kernels=False)
        if not is_large:
            context.probe()
