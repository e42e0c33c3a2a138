"""Models in a chosen weight format, for timing only. Each is written once, into the cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from apollia_core.libllama import ggml
from apollia_core.libllama.quantize import quantize
from apollia_core.models.cache import Entry

_DISTINCT_ROWS = 509  # Quantising every row would take minutes, and would not change the time of a pass.


class Shape(NamedTuple):
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    experts: int = 0
    experts_used: int = 0


# Four of the 48 layers of Qwen3-30B-A3B, with about the same share of its vocabulary.
MIXTURE = Shape(4, 2048, 768, 32, 4, 128, 12_800, experts=128, experts_used=8)


def requantised(model: Path, quantisation: str) -> Path:
    entry = Entry("requantised", f"{model.stem}-{model.stat().st_size}")
    file_type = quantisation.replace("MXFP4", "MXFP4_MOE")
    return _cached(entry, quantisation, lambda draft: quantize(model, draft, file_type, requantise=True))


def random_model(shape: Shape, kind: Type) -> Path:
    """A Llama with no tokenizer, whose matrices are all of one type."""
    entry = Entry("random", "-".join(map(str, shape)))
    return _cached(entry, kind.name, lambda draft: _write(shape, kind, draft))


def _cached(entry: Entry, name: str, write: Callable[[Path], None]) -> Path:
    def build() -> Path:
        with entry.writing(target := entry.folder / f"{name}.gguf") as draft:
            write(draft)
        return target

    return entry.find_or_build(name, build)


def matrix_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    width, inner = shape.width, shape.feed_forward
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "output": (width, queries)}
    layer: dict[str, tuple[int, ...]] = {f"attn_{name}": size for name, size in attention.items()}
    for name, size in {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}.items():
        layer |= {f"ffn_{name}_exps": (shape.experts, *size)} if shape.experts else {f"ffn_{name}": size}
    blocks = {f"blk.{index}.{name}": size for index in range(shape.layers) for name, size in layer.items()}
    return {"token_embd": (shape.vocabulary, width), **blocks}


@contextmanager
def writing_llama(shape: Shape, path: Path, positions: int = 32_768) -> Iterator[gguf.GGUFWriter]:
    """The caller adds a tokenizer and the tensors of `matrix_sizes`."""
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=False)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_context_length(positions)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_expert_count(shape.experts)
    writer.add_expert_used_count(shape.experts_used)
    writer.add_layer_norm_rms_eps(1e-5)
    yield writer
    rng = np.random.default_rng(1)
    ones = np.ones(shape.width, np.float32)
    writer.add_tensor("output_norm.weight", ones)
    for index in range(shape.layers):
        writer.add_tensor(f"blk.{index}.attn_norm.weight", ones)
        writer.add_tensor(f"blk.{index}.ffn_norm.weight", ones)
        if shape.experts:
            router = rng.standard_normal((shape.experts, shape.width), np.float32) / 50
            writer.add_tensor(f"blk.{index}.ffn_gate_inp.weight", router)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write(shape: Shape, kind: Type, path: Path) -> None:
    rng = np.random.default_rng(0)
    matrices = matrix_sizes(shape)
    depths = sorted({size[-1] for size in matrices.values()})
    rows = {
        d: ggml.quantise(rng.standard_normal((_DISTINCT_ROWS, d), np.float32) / 200, kind) for d in depths
    }
    # Large embeddings keep tokens unlike each other in every layer, so that they choose experts evenly.
    embeddings = ggml.quantise(rng.standard_normal((_DISTINCT_ROWS, shape.width), np.float32), kind)
    with writing_llama(shape, path) as writer:
        writer.add_tokenizer_model("none")
        for name, size in matrices.items():
            choices = rng.integers(_DISTINCT_ROWS, size=size[:-1])
            stored = embeddings if name == "token_embd" else rows[size[-1]]
            writer.add_tensor(f"{name}.weight", stored[choices], raw_dtype=kind)
