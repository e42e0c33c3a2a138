"""A model's logits in two ways: by llama.cpp from its GGUF file, and by numpy from its checkpoint.

The numpy side follows transformers and shares no code with the converter. scripts/check_reference.py holds
it to transformers.
"""

import json

import llama_cpp
import ml_dtypes  # noqa: F401  Teaches numpy bfloat16.
import numpy as np
from safetensors.numpy import load_file

TOKENS = np.random.default_rng(1).integers(0, 257, 48).tolist()
# llama.cpp keeps keys and values in 16 bits. A wrong tensor or scale gives many times this.
TOLERANCE = 0.01


def error(logits, expected):
    """The largest difference, in standard deviations of the expected logits."""
    return float(np.abs(np.subtract(logits, expected)).max() / np.std(expected))


def by_llama_cpp(path, tokens=TOKENS):
    options = {"n_ctx": len(tokens), "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    model = llama_cpp.Llama(str(path), logits_all=True, **options)
    model.eval(tokens)
    logits = model.scores[: len(tokens)].copy()
    model.close()
    return logits


def by_numpy(folder):
    config = json.loads((folder / "config.json").read_text())
    weights = {name: w.astype(np.float64) for name, w in load_file(folder / "model.safetensors").items()}
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]

    def norm(x, name):
        return (
            x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]
        )

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def attend(x, name, has_rope):
        q, k, v = (
            linear(x, f"{name}.{letter}_proj").reshape(len(x), count, -1).swapaxes(0, 1)
            for letter, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
        )
        if config["model_type"] == "qwen3":
            q, k = norm(q, f"{name}.q_norm"), norm(k, f"{name}.k_norm")
        if has_rope:
            q, k = _rotated(q, config), _rotated(k, config)
        k, v = k.repeat(heads // kv_heads, 0), v.repeat(heads // kv_heads, 0)
        scores = q @ k.swapaxes(1, 2) * config.get("attention_multiplier", q.shape[-1] ** -0.5)
        shares = np.tril(np.exp(scores))
        mixed = shares / shares.sum(-1, keepdims=True) @ v
        return linear(mixed.swapaxes(0, 1).reshape(len(x), -1), f"{name}.o_proj")

    def feed_forward(x, layer):
        if config["model_type"] == "granitemoehybrid":
            gate, up = np.split(linear(x, f"{layer}.shared_mlp.input_linear"), 2, -1)
            down = f"{layer}.shared_mlp.output_linear"
        else:
            gate, up = linear(x, f"{layer}.mlp.gate_proj"), linear(x, f"{layer}.mlp.up_proj")
            down = f"{layer}.mlp.down_proj"
        return linear(gate / (1 + np.exp(-gate)) * up, down)

    x = weights["model.embed_tokens.weight"][TOKENS] * config.get("embedding_multiplier", 1)
    residual = config.get("residual_multiplier", 1)
    for index, has_rope in enumerate(config.get("no_rope_layers", [1] * config["num_hidden_layers"])):
        layer = f"model.layers.{index}"
        x = x + residual * attend(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", has_rope)
        x = x + residual * feed_forward(norm(x, f"{layer}.post_attention_layernorm"), layer)
    head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    return linear(norm(x, "model.norm"), head) / config.get("logits_scaling", 1)


def _rotated(x, config):
    half, base = x.shape[-1] // 2, config["rope_theta"]
    frequencies = base ** -(np.arange(half) / half)
    rope = config.get("rope_scaling") or {"rope_type": "default", "factor": 1}
    turns = rope.get("original_max_position_embeddings", 0) / (2 * np.pi)
    slowed, gain = 1, 1  # How much of `factor` applies to each frequency, and the vectors' new length.
    if rope["rope_type"] == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        slowed = np.clip((high - turns * frequencies) / (high - low), 0, 1)
    if rope["rope_type"] == "yarn":
        first, last = (half * np.log(turns / count) / np.log(base) for count in (32, 1))
        slowed = np.interp(np.arange(half), (max(np.floor(first), 0), np.ceil(last)), (0, 1))
        gain = 1 + 0.1 * np.log(rope["factor"])
    angles = np.arange(x.shape[1])[:, None] * frequencies * (1 - slowed + slowed / rope["factor"])
    turned = (x[..., :half] + 1j * x[..., half:]) * gain * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)
