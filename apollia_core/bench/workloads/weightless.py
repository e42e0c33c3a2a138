"""Models with a real vocabulary and chat template, and next to no weights: what is left to time is us."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, TypeAlias

import gguf
import numpy as np

from apollia_core.models.cache import Entry

Architecture: TypeAlias = Literal["llama", "mamba"]

POSITIONS = 2**18
_WIDTH = 32
_SQUARE = (_WIDTH, _WIDTH)
_SETTINGS: dict[Architecture, dict[str, int]] = {
    "llama": {"attention.head_count": 1, "feed_forward_length": _WIDTH},
    "mamba": {
        "ssm.conv_kernel": 2,
        "ssm.inner_size": 2 * _WIDTH,
        "ssm.state_size": 1,
        "ssm.time_step_rank": 1,
    },
}
_LAYER: dict[Architecture, dict[str, tuple[int, ...]]] = {
    "llama": {
        "ffn_norm.weight": (_WIDTH,),
        **{f"attn_{name}.weight": _SQUARE for name in ("q", "k", "v", "output")},
        **{f"ffn_{name}.weight": _SQUARE for name in ("gate", "up", "down")},
    },
    "mamba": {
        "ssm_in.weight": (4 * _WIDTH, _WIDTH),
        "ssm_conv1d.weight": (2 * _WIDTH, 2),
        "ssm_x.weight": (3, 2 * _WIDTH),
        "ssm_dt.weight": (2 * _WIDTH, 1),
        "ssm_a": (2 * _WIDTH, 1),
        "ssm_out.weight": (_WIDTH, 2 * _WIDTH),
        **dict.fromkeys(("ssm_conv1d.bias", "ssm_dt.bias", "ssm_d"), (2 * _WIDTH,)),
    },
}


def weightless(model: Path, architecture: Architecture) -> Path:
    """One narrow layer of zeros with the tokenizer of `model`. It is written once, into the cache."""
    entry = Entry("bench-models", model.stem)

    def build() -> Path:
        target = entry.folder / f"{architecture}.gguf"
        with entry.writing(target) as draft:
            _write(gguf.GGUFReader(model), architecture, draft)
        return target

    return entry.find_or_build(architecture, build)


def _write(source: gguf.GGUFReader, architecture: Architecture, path: Path) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    sizes = {"context_length": POSITIONS, "embedding_length": _WIDTH, "block_count": 1}
    for key, value in (sizes | _SETTINGS[architecture]).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, field in source.fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)

    is_text = np.equal(source.fields["tokenizer.ggml.token_type"].contents(), gguf.TokenType.NORMAL)
    embeddings = np.random.default_rng(0).normal(scale=0.1, size=(len(is_text), _WIDTH)).astype(np.float32)
    kind = gguf.GGMLQuantizationType.Q8_0
    # Text follows any token, so a reply runs to its `max_tokens`.
    for name, is_high in {"token_embd": np.ones_like(is_text), "output": is_text}.items():
        embeddings[:, 0] = np.where(is_high, 2, -2)
        writer.add_tensor(f"{name}.weight", gguf.quantize(embeddings, kind), raw_dtype=kind)
    writer.add_tensor("output_norm.weight", np.ones(_WIDTH, np.float32))
    for name, size in ({"attn_norm.weight": (_WIDTH,)} | _LAYER[architecture]).items():
        writer.add_tensor(f"blk.0.{name}", np.zeros(size, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
