"""A Llama checkpoint with random weights, small enough to convert in milliseconds."""

import json

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

WIDTH = 64
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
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

    shapes = {"model.embed_tokens": (len(pieces) + 5, WIDTH), "model.norm": (WIDTH,)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        shapes[f"model.layers.0.{name}"] = (WIDTH,)
    for name in (*(f"self_attn.{x}" for x in "qkvo"), "mlp.up", "mlp.gate", "mlp.down"):
        shapes[f"model.layers.0.{name}_proj"] = (WIDTH, WIDTH)
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": random.normal(size=shape).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
        if name != without
    }
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    places = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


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
