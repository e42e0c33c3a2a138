"""The Llama family, for chat."""

from __future__ import annotations

from typing import Any

import gguf
import numpy as np

from apollia_core.models.checkpoint import Checkpoint, Tensor
from apollia_core.models.vocabulary import write_vocabulary


def describe(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> dict[str, Tensor]:
    config = checkpoint.config
    if config.get("hidden_act", "silu") != "silu":
        raise ValueError(f"the activation {config['hidden_act']} is not supported")
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    positions = config["max_position_embeddings"]
    # llama.cpp gives this family full attention, which equals a sliding window only inside the window.
    writer.add_context_length(min(positions, config.get("sliding_window") or positions))
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tensors = {name: tensor for name, tensor in checkpoint.tensors().items() if "rotary_emb" not in name}
    if config.get("tie_word_embeddings"):
        tensors.pop("lm_head.weight", None)
    for name, tensor in tensors.items():
        if ".q_proj." in name or ".k_proj." in name:
            tensors[name] = _interleaved(tensor, head_size)
    write_vocabulary(checkpoint, writer, padded_size=tensors["model.embed_tokens.weight"].shape[0])
    return tensors | _describe_rope(config, head_size, writer)


def _interleaved(tensor: Tensor, head_size: int) -> Tensor:
    """transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    order = np.arange(tensor.shape[0]).reshape(-1, 2, head_size // 2).transpose(0, 2, 1).ravel()
    return Tensor(tensor.shape, lambda: tensor.read()[order])


def _describe_rope(config: dict[str, Any], head_size: int, writer: gguf.GGUFWriter) -> dict[str, Tensor]:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = rope.get("rope_theta") or config.get("rope_theta", 10_000)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(base)
    match rope.get("rope_type") or rope.get("type", "default"):
        case "default":
            return {}
        case "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope["factor"])
            return {}
        case "llama3":
            # Frequencies that turn few times in the original context are slowed; fast ones are kept.
            frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
            limits = rope["low_freq_factor"], rope["high_freq_factor"]
            divisors = 1 / np.interp(turns, limits, (1 / rope["factor"], 1))
            return {"rope_freqs.weight": Tensor(divisors.shape, lambda: divisors)}
        case other:
            raise ValueError(f"the position scaling {other!r} is not supported")
