"""Whether a peer is built from the same llama.cpp as we are."""

from __future__ import annotations

import ctypes
import re
import subprocess
from pathlib import Path

from apollia_core.libllama.library import address_of


def describe_version(program: Path) -> str:
    """What a llama.cpp program says of itself, against the libllama that we use."""
    output = subprocess.run([program, "--version"], capture_output=True, text=True)
    line = re.search(r"version.*", output.stdout + output.stderr)
    return compare_with_ours(program.name, line[0] if line else "unknown version")


def compare_with_ours(name: str, version: str) -> str:
    # The source distribution leaves some of llama.cpp's files out, which git calls dirty.
    ours = ctypes.CFUNCTYPE(ctypes.c_char_p)(address_of("ggml_commit"))().decode().removesuffix("-dirty")
    if ours == "unknown":
        return f"{name}, {version}: our libllama does not record its commit, so they may differ"
    if ours[:7] in version:
        return f"{name} is built from the same llama.cpp commit as ours, {ours}"
    return f"{name}, {version}, is NOT built from our llama.cpp commit, {ours}"
