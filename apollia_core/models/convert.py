"""Converts a safetensors checkpoint to GGUF."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from tqdm import tqdm

from apollia_core.errors import ModelLoadError
from apollia_core.libllama.model import Model
from apollia_core.libllama.quantize import QUANTISATIONS, quantize
from apollia_core.models import bert, llama, vision
from apollia_core.models.cache import Entry
from apollia_core.models.checkpoint import Checkpoint, Tensor
from apollia_core.models.decoders import DECODERS
from apollia_core.models.gguf_files import SMALL_MODEL_PARAMETERS
from apollia_core.models.vocabulary import check_vocabulary


class _Family(NamedTuple):
    architecture: gguf.MODEL_ARCH
    # Reads config.json alone, so that a model is refused before its weights are downloaded.
    check: Callable[[Checkpoint], None]
    # Writes the family's own metadata, and returns the tensors to keep under their checkpoint names.
    describe: Callable[[Checkpoint, gguf.GGUFWriter], dict[str, Tensor]]


_FAMILIES = {
    **{name: _Family(each.architecture, llama.check, llama.describe) for name, each in DECODERS.items()},
    "bert": _Family(gguf.MODEL_ARCH.BERT, bert.check, bert.describe),
    "xlm-roberta": _Family(gguf.MODEL_ARCH.BERT, bert.check, bert.describe),
}
_FLOATS = {"F16": gguf.LlamaFileType.MOSTLY_F16, "F32": gguf.LlamaFileType.ALL_F32}
_USE_GGUF = "use a repository that holds GGUF files of this model"
# ggml adds these to float32 activations, or convolves with them.
_ALWAYS_F32 = ("position_embd.weight", "token_types.weight", "v.position_embd.weight", "v.patch_embd.weight")


def _language_model(whole: Checkpoint) -> Checkpoint:
    return vision.TextPart(whole) if whole.config.get("model_type") in vision.MODEL_TYPES else whole


def check_supported(folder: Path, quantisation: str | None) -> None:
    """From config.json, and from the tokenizer if it is there yet."""
    checkpoint = _language_model(Checkpoint(folder))
    config = checkpoint.config
    if config.get("model_type") not in _FAMILIES:
        raise ModelLoadError(
            f"cannot convert the architecture {config.get('model_type')!r}, only "
            f"{', '.join([*_FAMILIES, *vision.MODEL_TYPES])}: "
            f"{_USE_GGUF}"
        )
    with _explained(f"this {config['model_type']} model", advice=f": {_USE_GGUF}"):
        _FAMILIES[config["model_type"]].check(checkpoint)
        if (folder / "tokenizer.json").is_file():
            check_vocabulary(checkpoint)
    if "quantization_config" in config:
        raise ModelLoadError("cannot convert weights that are already quantised: use the original model")
    if quantisation and quantisation not in (*_FLOATS, *QUANTISATIONS):
        raise ModelLoadError(
            f"cannot convert to {quantisation}; choose from {', '.join((*_FLOATS, *QUANTISATIONS))}"
        )


def convert(folder: Path, name: str, quantisation: str | None, entry: Entry, *, progress: bool) -> Path:
    """The checkpoint in `folder` as a GGUF file in the cache."""
    check_supported(folder, quantisation)
    checkpoint = _language_model(whole := Checkpoint(folder))
    parameters = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors().values())
    if quantisation is None:
        small = parameters < SMALL_MODEL_PARAMETERS
        default = "Q8_0" if small else "Q4_K_M"
        return entry.find_or_build(default, lambda: convert(folder, name, default, entry, progress=progress))

    needed, free = parameters * (2 if quantisation == "F16" else 4), shutil.disk_usage(entry.folder).free
    if free < needed:
        raise ModelLoadError(
            f"not enough disk space in {entry.folder}: converting {name} needs {needed / 1e9:.1f} GB and "
            f"{free / 1e9:.1f} GB is free. APOLLIA_CACHE chooses another folder"
        )
    if checkpoint is not whole:
        precision = quantisation if quantisation in _FLOATS else "Q8_0"
        with entry.writing(entry.folder / f"mmproj-{name}-{precision}.gguf") as draft:
            _write_projector(whole, precision, draft, progress)
    target = entry.folder / f"{name}-{quantisation}.gguf"
    with entry.writing(target) as draft:
        if quantisation in _FLOATS:
            _write(checkpoint, name, quantisation, draft, progress)
        else:
            unquantised = draft.with_name("unquantised")
            _write(checkpoint, name, "F16", unquantised, progress)
            with tqdm(
                desc=f"Quantising to {quantisation}", total=1, unit="file", disable=not progress
            ) as bar:
                quantize(unquantised, draft, quantisation)
                bar.update()
        Model(draft, gpu_layers=0).close()  # A checkpoint that lacks a tensor must not be cached.
    return target


@contextmanager
def _explained(model: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ModelLoadError(f"cannot convert {model}: it lacks {error}") from error
    except ValueError as error:
        raise ModelLoadError(f"cannot convert {model}: {error}{advice}") from error


def _write(checkpoint: Checkpoint, name: str, precision: str, path: Path, progress: bool) -> None:
    architecture, _, describe = _FAMILIES[checkpoint.config["model_type"]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name(name)
    writer.add_file_type(_FLOATS[precision])
    with _explained(str(checkpoint.folder)):
        config = checkpoint.config
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_head_count(config["num_attention_heads"])
        tensors = describe(checkpoint, writer)

    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    _write_tensors(writer, tensors, names, precision, name, progress)


def _write_projector(checkpoint: Checkpoint, precision: str, path: Path, progress: bool) -> None:
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.MMPROJ])
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_file_type(_FLOATS.get(precision, gguf.LlamaFileType.MOSTLY_Q8_0))
    with _explained(str(checkpoint.folder)):
        tensors, layers = vision.describe(checkpoint, writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, layers)
    _write_tensors(writer, tensors, names, precision, "the projector", progress)


def _write_tensors(
    writer: gguf.GGUFWriter,
    tensors: dict[str, Tensor],
    names: gguf.TensorNameMap,
    precision: str,
    name: str,
    progress: bool,
) -> None:
    planned = []
    for source, tensor in tensors.items():
        if (renamed := names.get_name(source, try_suffixes=(".weight", ".bias"))) is None:
            raise ModelLoadError(f"cannot convert {name}: unknown tensor {source}")
        is_matrix = len(tensor.shape) > 1 and renamed not in _ALWAYS_F32
        kind = gguf.GGMLQuantizationType[precision if is_matrix else "F32"]
        if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = gguf.GGMLQuantizationType.F16
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        writer.add_tensor_info(renamed, tensor.shape, np.dtype(np.float32), size, raw_dtype=kind)
        planned.append((tensor, kind))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, kind in tqdm(planned, desc=f"Converting {name}", unit="tensor", disable=not progress):
            weights = tensor.read()
            writer.write_tensor_data(
                gguf.quantize(weights if kind.name in _FLOATS else weights.astype(np.float32), kind)
            )
    except OSError as error:
        raise ModelLoadError(f"cannot write {writer.path} (is the disk full?): {error}") from error
    finally:
        writer.close()
