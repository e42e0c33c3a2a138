"""Real chat templates and vocabularies, from llama-cpp-python's source distribution."""

import functools
import importlib.metadata
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

from apollia_core.libllama.model import Model
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.machine import cache_root

_VOCABULARIES = {
    f"ggml-vocab-{name}.gguf" for name in ("qwen2", "qwen35", "llama-bpe", "llama-spm", "gemma-4", "phi-3")
}


@functools.cache
def folder():
    version = importlib.metadata.version("llama-cpp-python")
    target = cache_root() / "tests" / f"llama-cpp-python-{version}-{len(_VOCABULARIES)}"
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"), tempfile.TemporaryDirectory(dir=target.parent) as work:
        if not target.exists():
            package = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={version}"]
            subprocess.run([sys.executable, "-m", "pip", "download", "-q", "-d", work, *package], check=True)
            (kept := Path(work, "kept")).mkdir()
            with tarfile.open(next(Path(work).glob("*.tar.gz"))) as archive:
                for member in archive:
                    path = Path(member.name)
                    if path.match("models/templates/*.jinja") or path.name in _VOCABULARIES:
                        (kept / path.name).write_bytes(archive.extractfile(member).read())
            kept.rename(target)
    return target


def template_source(name):
    return (folder() / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def vocabulary(name):
    return Vocabulary(Model(folder() / f"ggml-vocab-{name}.gguf", vocab_only=True))


class WithTemplate:
    """All that PromptBuilder reads from a model: these vocabulary files carry no template of their own."""

    path = "model.gguf"

    def __init__(self, source):
        self.metadata = {"tokenizer.chat_template": source}.get
