"""An XLM-RoBERTa embedder with first-token pooling on ONNX Runtime, built from its safetensors.

The graph has the fused operators that ONNX Runtime's transformer optimiser would give it.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from apollia_core.bench.workloads.vectors import Vectors, equal_lengths, onnx_session, plain_tokenizer
from apollia_core.machine import cache_root
from apollia_core.models.checkpoint import Checkpoint
from apollia_core.models.hub import Snapshot


def onnx_encoder(repository: str, threads: int, *, int8: bool) -> Callable[[list[str]], Vectors]:
    snapshot = Snapshot(repository, progress=False)
    checkpoint = Checkpoint(snapshot.download(snapshot.checkpoint_files()))
    path = cache_root() / "bench" / f"{repository.replace('/', '--')}-fp32.onnx"
    _write_once(path, lambda draft: draft.write_bytes(_graph(checkpoint).SerializeToString()))
    if int8:
        from onnxruntime.quantization import quantize_dynamic

        source, path = path, path.with_stem(path.stem.replace("fp32", "int8"))
        options = {"per_channel": True, "extra_options": {"DefaultTensorType": 1}}  # 1 is float32.
        _write_once(path, lambda draft: quantize_dynamic(source, draft, **options))
    session, tokenizer = onnx_session(path, threads), plain_tokenizer(checkpoint.folder / "tokenizer.json")
    tensors = checkpoint.tensors()
    words, positions, types = (
        tensors[f"embeddings.{name}_embeddings.weight"].read().astype(np.float32)
        for name in ("word", "position", "token_type")
    )
    positions = positions[checkpoint.config["pad_token_id"] + 1 :] + types[0]

    def embed(texts: list[str]) -> Vectors:
        vectors = np.empty((len(texts), words.shape[1]), np.float32)
        for rows, ids in equal_lengths([tokenizer.encode(text).ids for text in texts]):
            vectors[rows] = session.run(None, {"input": words[ids] + positions[: ids.shape[1]]})[0][:, 0]
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    return embed


def _write_once(path: Path, write: Callable[[Path], object]) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(draft := path.with_suffix(f".{os.getpid()}.onnx"))
        draft.replace(path)


def _graph(checkpoint: Checkpoint) -> Any:
    from onnx import TensorProto, helper, numpy_helper

    config, tensors = checkpoint.config, checkpoint.tensors()
    epsilon = config["layer_norm_eps"]
    nodes: list[Any] = []
    weights: list[Any] = []

    def weight(*names: str) -> str:
        """Transposed for MatMul, and joined if there are several."""
        joined = np.concatenate([tensors[name].read().astype(np.float32) for name in names])
        weights.append(numpy_helper.from_array(np.ascontiguousarray(joined.T), names[0]))
        return names[0]

    def node(operator: str, *inputs: str, **attributes: Any) -> str:
        domain = "" if operator in ("MatMul", "LayerNormalization") else "com.microsoft"
        output = f"node{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [output], output, domain=domain, **attributes))
        return output

    def norm(prefix: str) -> tuple[str, str]:
        return weight(f"{prefix}.LayerNorm.weight"), weight(f"{prefix}.LayerNorm.bias")

    def output(prefix: str, states: str, skipped: str) -> str:
        product, bias = (
            node("MatMul", states, weight(f"{prefix}.dense.weight")),
            weight(f"{prefix}.dense.bias"),
        )
        return node("SkipLayerNormalization", product, skipped, *norm(prefix), bias, epsilon=epsilon)

    states = node("LayerNormalization", "input", *norm("embeddings"), epsilon=epsilon)
    for layer in (f"encoder.layer.{number}" for number in range(config["num_hidden_layers"])):
        parts = [f"{layer}.attention.self.{part}" for part in ("query", "key", "value")]
        joined = [weight(*(f"{part}.{kind}" for part in parts)) for kind in ("weight", "bias")]
        attended = node("Attention", states, *joined, num_heads=config["num_attention_heads"])
        states = output(f"{layer}.attention.output", attended, states)
        wide = node("MatMul", states, weight(f"{layer}.intermediate.dense.weight"))
        wide = node("BiasGelu", wide, weight(f"{layer}.intermediate.dense.bias"))
        states = output(f"{layer}.output", wide, states)
    shape = ["texts", "tokens", config["hidden_size"]]
    first, last = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in ("input", states)
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "encoder", [first], [last], weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)
