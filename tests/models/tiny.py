"""Checkpoints with random weights, small enough to convert in milliseconds."""

import json

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

WIDTH = 64
CONFIG = {
    "model_type": "llama",
    "vocab_size": 262,  # The tokenizer has 258 tokens; checkpoints often have spare rows.
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}

_COMMON = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 257,
    "rope_theta": 500.0,
}
_GRANITE = {
    "embedding_multiplier": 5.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_UNTIED = {"tie_word_embeddings": False}
_STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 32}
# Each architecture and each option that changes its arithmetic, as changes to CONFIG.
VARIANTS = {
    name: _COMMON | changes
    for name, changes in {
        "llama": {},
        "llama-linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        "llama-3": {
            "rope_scaling": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **_STRETCHED,
            }
        },
        "mistral": {"model_type": "mistral", "head_dim": 32, **_UNTIED},
        "granite": {"model_type": "granite", **_GRANITE},
        "granite-biased": {"model_type": "granite", "attention_bias": True, **_GRANITE, **_UNTIED},
        "granitemoehybrid": {
            "model_type": "granitemoehybrid",
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "position_embedding_type": "rope",
            "shared_intermediate_size": 160,
            **_GRANITE,
        },
        "smollm3": {"model_type": "smollm3", "num_hidden_layers": 5, "no_rope_layers": [1, 1, 1, 0, 1]},
        "qwen2": {"model_type": "qwen2"},
        "qwen2-untied": {"model_type": "qwen2", **_UNTIED},
        "qwen3": {"model_type": "qwen3", "head_dim": 32},
        "qwen3-yarn": {
            "model_type": "qwen3",
            "head_dim": 32,
            "rope_scaling": {"rope_type": "yarn", **_STRETCHED},
            **_UNTIED,
        },
    }.items()
}


def write_checkpoint(folder, *, shards=1, without=None, **config):
    folder.mkdir(parents=True, exist_ok=True)
    pieces = [*gguf.vocab.bytes_to_unicode().values(), "ab"]
    tokenizer = {
        "model": {"type": "BPE", "vocab": {text: i for i, text in enumerate(pieces)}, "merges": ["a b"]},
        "pre_tokenizer": {"type": "ByteLevel"},
        "added_tokens": [{"id": len(pieces), "content": "<end>", "special": True}],
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    (folder / "config.json").write_text(json.dumps(CONFIG | config))

    random = np.random.default_rng(0)
    tensors = {}
    for name, shape in _shapes(CONFIG | config).items():
        # At these sizes, every tensor has a clear effect on the logits and none drowns the others.
        mean, spread = (0, shape[1] ** -0.5) if len(shape) == 2 else ("norm" in name, 0.3)
        if without not in (name, name.removesuffix(".weight")):
            tensors[name] = random.normal(mean, spread, shape).astype(ml_dtypes.bfloat16)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    places = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def _shapes(config):
    vocabulary_size = config["vocab_size"]
    kind, width, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    head = config.get("head_dim", width // heads)
    queries, keys = heads * head, config.get("num_key_value_heads", heads) * head
    inner = config.get("shared_intermediate_size", config["intermediate_size"])

    layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    layer |= {"self_attn.q_proj": (queries, width), "self_attn.o_proj": (width, queries)}
    layer |= {"self_attn.k_proj": (keys, width), "self_attn.v_proj": (keys, width)}
    if kind == "qwen3":
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    if kind == "granitemoehybrid":
        layer |= {"shared_mlp.input_linear": (2 * inner, width), "shared_mlp.output_linear": (width, inner)}
    else:
        layer |= {"mlp.up_proj": (inner, width), "mlp.gate_proj": (inner, width)}
        layer |= {"mlp.down_proj": (width, inner)}
    biased = "qkv" if kind == "qwen2" else "qkvo" if config.get("attention_bias") else ""

    shapes = {"model.embed_tokens.weight": (vocabulary_size, width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocabulary_size, width)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
        for name in (f"self_attn.{letter}_proj" for letter in biased):
            shapes[f"model.layers.{index}.{name}.bias"] = layer[name][:1]
    return shapes


def split(source, target, tensors_per_file):
    """Rewrite a GGUF file as target-00001-of-0000N.gguf and so on."""
    reader = gguf.GGUFReader(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(target, "llama", split_max_tensors=tensors_per_file)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
