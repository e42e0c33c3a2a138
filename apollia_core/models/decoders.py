"""The chat architectures that can be converted, each as its differences from Llama."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gguf import MODEL_ARCH, Keys

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Decoder:
    architecture: MODEL_ARCH
    # Whether llama.cpp's RoPE rotates neighbouring rows here. transformers always rotates a head's halves.
    rotates_neighbours: bool = True
    # What transformers assumes where config.json is silent.
    defaults: Config = field(default_factory=dict)
    # GGUF key: the config.json key that holds its number.
    scales: Mapping[str, str] = field(default_factory=dict)
    feed_forward_key: str = "intermediate_size"
    # A layer's matrix: the Llama matrices that it holds, one above the other.
    stacked: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # A layer's tensors that the model needs, but whose absence llama.cpp would not notice.
    required: tuple[str, ...] = ()
    # Raises ValueError for a variant that llama.cpp would compute differently.
    check: Callable[[Config], None] = lambda _: None


def _check_plain_attention(config: Config) -> None:
    if others := set(config["layer_types"] or ["mamba"]) - {"attention", "full_attention"}:
        raise ValueError(f"it has {', '.join(sorted(others))} layers, and only attention is supported")
    if config["num_local_experts"]:
        raise ValueError("a mixture of experts is not supported")
    if config["position_embedding_type"] != "rope":
        raise ValueError(f"the position embedding {config['position_embedding_type']!r} is not supported")


def _check_every_fourth_layer_lacks_rope(config: Config) -> None:
    layers = range(1, config["num_hidden_layers"] + 1)
    has_rope = config.get("no_rope_layers") or [n % config["no_rope_layer_interval"] for n in layers]
    if [bool(flag) for flag in has_rope[: len(layers)]] != [n % 4 != 0 for n in layers]:
        raise ValueError("no_rope_layers is supported only if exactly every fourth layer has no RoPE")


_GRANITE_SCALES = {
    Keys.LLM.EMBEDDING_SCALE: "embedding_multiplier",
    Keys.Attention.SCALE: "attention_multiplier",
    Keys.LLM.RESIDUAL_SCALE: "residual_multiplier",
    Keys.LLM.LOGIT_SCALE: "logits_scaling",
}
_GRANITE = Decoder(
    MODEL_ARCH.GRANITE, scales=_GRANITE_SCALES, defaults=dict.fromkeys(_GRANITE_SCALES.values(), 1.0)
)

# By `model_type` in config.json.
DECODERS = {
    "llama": Decoder(MODEL_ARCH.LLAMA),
    "mistral": Decoder(MODEL_ARCH.LLAMA),
    "granite": _GRANITE,
    "granitemoehybrid": replace(
        _GRANITE,
        defaults={
            **_GRANITE.defaults,
            "layer_types": None,
            "num_local_experts": 8,
            "position_embedding_type": None,
        },
        feed_forward_key="shared_intermediate_size",
        stacked={
            "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
            "shared_mlp.output_linear": ("mlp.down_proj",),
        },
        check=_check_plain_attention,
    ),
    "smollm3": Decoder(
        MODEL_ARCH.SMOLLM3,
        defaults={"rope_theta": 2_000_000, "no_rope_layer_interval": 4, "use_sliding_window": False},
        check=_check_every_fourth_layer_lacks_rope,
    ),
    "qwen2": Decoder(
        MODEL_ARCH.QWEN2,
        rotates_neighbours=False,
        defaults={"use_sliding_window": False},
        required=("self_attn.q_proj.bias", "self_attn.k_proj.bias", "self_attn.v_proj.bias"),
    ),
    "qwen3": Decoder(
        MODEL_ARCH.QWEN3, rotates_neighbours=False, defaults={"head_dim": 128, "use_sliding_window": False}
    ),
}
