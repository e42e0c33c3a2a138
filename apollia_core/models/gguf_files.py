"""What the names of GGUF files say: their quantisation, and the parts of a split file."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from apollia_core.errors import ModelLoadError

SMALL_MODEL_PARAMETERS = 1_000_000_000  # Below this, four bits cost too much accuracy and save little.

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"(?<![A-Z0-9])"
    r"((?:UD-)?(?:[IT]?Q\d(?:_(?:\d+|K|XXS|XS|XL|NL|[SMLP]))*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?))"
    r"(?![A-Z0-9])"
)
_PREFERRED = (  # llama.cpp's two, and then the nearest to them
    *("Q4_K_M", "Q8_0", "Q4_K_S", "Q4_K_XL", "Q4_0", "MXFP4", "MXFP4_MOE", "IQ4_XS", "Q5_K_M", "Q6_K"),
    *("F16", "BF16", "F32"),
)
# Projectors, draft models and the like, by llama.cpp's names for them. In capitals, MTP marks a whole model.
_NOT_A_MODEL = re.compile(r"(?i:mmproj|(^|[-_.])imatrix\.gguf|^draft-)|(mtp|dflash|eagle3|dspark)-")
_NOT_OF_THE_NAME = re.compile(r"MMPROJ|\bI1\b|\bIMATRIX\b|[\W_]")


def is_model(name: str) -> bool:
    return name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(name.rpartition("/")[2])


def quantisation_of(name: str) -> str:
    found = _QUANTISATION.findall(name.upper())
    return re.sub("^FP", "F", found[-1]) if found else _whole_name(name)


def _whole_name(name: str) -> str:
    return Path(_PART.sub(r"\1\3", name)).stem.upper()


def _family(name: str) -> str:
    """What the files of one model have in common."""
    return _NOT_OF_THE_NAME.sub("", _QUANTISATION.sub("", _whole_name(name)))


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


def choose(
    sizes: Mapping[str, int | None], quantisation: str | None, *, where: str, is_one_model: bool = True
) -> list[str]:
    """The parts of the GGUF model to use among these files, or none if safetensors must be converted.

    A repository holds one model. A folder may hold any number, and is then not guessed at.
    """
    names = sorted(filter(is_model, sizes), key=lambda name: (len(name), name))  # Longer ones are variants.
    fitting = [name for name in names if quantisation in (None, quantisation_of(name))]
    if not is_one_model and len(set(map(_family, fitting))) > 1:
        listed = ", ".join(sorted({parts_of(name)[0] for name in fitting}))
        raise ModelLoadError(f"{where} holds several models; name one of its files: {listed}")
    models: dict[str, list[str]] = {}
    for name in names:
        models.setdefault(quantisation_of(name), parts_of(name))

    label = quantisation or _default(models, sizes)
    if parts := models.get(label) or models.get(f"UD-{label}"):
        return parts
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
    return next((label for label in _PREFERRED if models.keys() & {label, f"UD-{label}"}), "")


def projector_among(names: Collection[str], model: str, *, is_one_model: bool = True) -> str | None:
    """Beside other models, only a projector that bears this one's name is known to be its own."""
    projectors = [name for name in names if name.lower().endswith(".gguf") and "mmproj" in name.lower()]
    own = [name for name in projectors if _family(name) == _family(model)]
    if not own and (is_one_model or len({_family(name) for name in names if is_model(name)}) == 1):
        own = [name for name in projectors if is_one_model or _family(name) in ("", "MODEL")]
    order = {"F16": 0, "BF16": 1, "Q8_0": 2 if quantisation_of(model) in ("F16", "BF16", "F32") else -1}
    return min(own, key=lambda name: (order.get(quantisation_of(name), 3), name), default=None)
