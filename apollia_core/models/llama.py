"""Llama, and the chat architectures that differ from it in a few details."""

from __future__ import annotations

import gguf
import numpy as np

from apollia_core.models.checkpoint import Checkpoint, Tensor
from apollia_core.models.decoders import DECODERS, Config, Decoder
from apollia_core.models.generation import write_generation
from apollia_core.models.vocabulary import write_vocabulary

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# llama.cpp computes YaRN with these values.
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


def check(checkpoint: Checkpoint) -> None:
    """Raises ValueError if config.json describes a variant that cannot be converted."""
    decoder, config = _decoder_of(checkpoint)
    if config.get("hidden_act", "silu") != "silu":
        raise ValueError(f"the activation {config['hidden_act']} is not supported")
    kind, rope = _rope_of(config)
    if kind not in _ROPE_TYPES:
        raise ValueError(f"the position scaling {kind!r} is not supported")
    for key, usual in _YARN_DEFAULTS.items():
        if kind == "yarn" and rope.get(key) not in (None, usual):
            raise ValueError(f"YaRN with {key} {rope[key]} is not supported")
    decoder.check(config)


def describe(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> dict[str, Tensor]:
    decoder, config = _decoder_of(checkpoint)
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_context_length(_context_length(config))
    writer.add_feed_forward_length(config[decoder.feed_forward_key])
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    for key, source in decoder.scales.items():
        writer.add_float32(key.format(arch=writer.arch), config[source])

    tensors = _tensors(checkpoint, head_size)
    size = write_vocabulary(checkpoint, writer, padded_size=tensors["model.embed_tokens.weight"].shape[0])
    write_generation(checkpoint, writer, size)
    return tensors | _describe_rope(config, head_size, writer)


def _decoder_of(checkpoint: Checkpoint) -> tuple[Decoder, Config]:
    decoder = DECODERS[checkpoint.config["model_type"]]
    return decoder, {**decoder.defaults, **checkpoint.config}


def _rope_of(config: Config) -> tuple[str, Config]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return rope.get("rope_type") or rope.get("type", "default"), rope


def _context_length(config: Config) -> int:
    positions: int = config["max_position_embeddings"]
    kind, rope = _rope_of(config)
    if kind == "yarn":  # Users switch it on in config.json and often leave the old length there.
        original = rope.get("original_max_position_embeddings", positions)
        positions = max(positions, int(rope["factor"] * original))
    # llama.cpp gives these models full attention, which equals a sliding window only inside the window.
    window = config.get("use_sliding_window", True) and config.get("sliding_window")
    return min(positions, window or positions)


def _tensors(checkpoint: Checkpoint, head_size: int) -> dict[str, Tensor]:
    decoder, config = _decoder_of(checkpoint)
    tensors = {name: tensor for name, tensor in checkpoint.tensors().items() if "rotary_emb" not in name}
    layers = [f"model.layers.{layer}" for layer in range(config["num_hidden_layers"])]
    required = [f"{layer}.{name}" for layer in layers for name in decoder.required]
    if tied := config.get("tie_word_embeddings"):
        tensors.pop("lm_head.weight", None)
    elif tied is False:  # Without this matrix, llama.cpp would tie the embeddings.
        required.append("lm_head.weight")
    for name in required:
        if name not in tensors:
            raise KeyError(name)

    for layer in layers:
        for stack, parts in decoder.stacked.items():
            matrix = tensors.pop(f"{layer}.{stack}.weight")
            rows = matrix.shape[0] // len(parts)
            for index, part in enumerate(parts):
                tensors[f"{layer}.{part}.weight"] = matrix.rows(index * rows, rows)
    for name, tensor in tensors.items():
        if decoder.rotates_neighbours and (".q_proj." in name or ".k_proj." in name):
            tensors[name] = _interleaved(tensor, head_size)
    return tensors


def _interleaved(tensor: Tensor, head_size: int) -> Tensor:
    """transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    order = np.arange(tensor.shape[0]).reshape(-1, 2, head_size // 2).transpose(0, 2, 1).ravel()
    return Tensor(tensor.shape, lambda: tensor.read()[order])


def _describe_rope(config: Config, head_size: int, writer: gguf.GGUFWriter) -> dict[str, Tensor]:
    kind, rope = _rope_of(config)
    base = rope.get("rope_theta") or config.get("rope_theta", 10_000)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(base)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind == "yarn":
        original = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
        writer.add_rope_scaling_orig_ctx_len(original)
    if kind != "llama3":
        return {}
    # Frequencies that turn few times in the original context are slowed; fast ones are kept.
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
    limits = rope["low_freq_factor"], rope["high_freq_factor"]
    divisors = 1 / np.interp(turns, limits, (1 / rope["factor"], 1))
    return {"rope_freqs.weight": Tensor(divisors.shape, lambda: divisors)}
