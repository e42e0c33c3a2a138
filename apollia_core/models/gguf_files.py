"""What the names of GGUF files say: their quantisation, and the parts of a split file."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from apollia_core.errors import ModelLoadError

SMALL_MODEL_PARAMETERS = 1_000_000_000  # Below this, four bits cost too much accuracy and save little.

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"(?<![A-Z0-9])"
    r"((?:UD-)?(?:[IT]?Q\d(?:_(?:\d+|K|XXS|XS|XL|NL|[SMLP]))*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?))"
    r"(?![A-Z0-9])"
)
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "MXFP4", "F16", "BF16", "F32")


def parts_of(name: str) -> list[str]:
    """Every file of the model that `name` belongs to, in order."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)] or [name]


def checked(path: Path) -> Path:
    """The first part of the model at `path`, once every part is seen to be a GGUF file."""
    parts = [path.with_name(name) for name in parts_of(path.name)]
    for part in parts:
        if not part.is_file():
            raise ModelLoadError(f"{part} is missing: the model is split into {len(parts)} files")
        with part.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelLoadError(f"{part} is not a GGUF file. For safetensors, name their folder")
    return parts[0]


def choose(sizes: Mapping[str, int | None], quantisation: str | None, *, where: str) -> list[str]:
    """The parts of the GGUF model to use among these files, or none if safetensors must be converted."""
    models: dict[str, list[str]] = {}
    # Shortest name first: longer ones are variants. A projector (mmproj) is not a model.
    for name in sorted(sizes, key=lambda name: (len(name), name)):
        if name.lower().endswith(".gguf") and not re.search("mmproj|imatrix.gguf", name.lower()):
            found = _QUANTISATION.findall(name.upper())
            label = re.sub("^FP", "F", found[-1]) if found else Path(_PART.sub(r"\1\3", name)).stem.upper()
            models.setdefault(label, parts_of(name))

    label = quantisation or _default(models, sizes)
    if label in models:
        return models[label]
    if "config.json" in sizes and any(name.endswith(".safetensors") for name in sizes):
        return []
    if not models:
        raise ModelLoadError(f"{where} holds neither GGUF files nor safetensors with a config.json")
    problem = f"has no {quantisation} file" if quantisation else "needs a quantisation after a colon"
    raise ModelLoadError(f"{where} {problem}; it offers {', '.join(sorted(models))}")


def _default(models: Mapping[str, list[str]], sizes: Mapping[str, int | None]) -> str:
    # Q8_0 takes about a byte for each parameter.
    if 0 < sum(sizes.get(part) or 0 for part in models.get("Q8_0", ())) < SMALL_MODEL_PARAMETERS:
        return "Q8_0"
    if len(models) == 1:
        return next(iter(models))
    return next((label for label in _PREFERRED if label in models), "")
