"""Checks our kernels against the loaded llama.cpp, which a user may have built in any way."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type

from apollia_core.libllama import ggml
from apollia_core.libllama.graph_hook import GraphHook

_DEPTH = 256


def mismatch(hook: GraphHook) -> str | None:
    """Why `hook` must not be used, if there is a reason."""
    with ggml.Graph(16 << 20) as graph:
        if not _layout_matches(graph, hook):
            return "ggml's tensor layout has changed"
        for name, *nodes in _samples(graph, hook):
            node = nodes[-1]
            expected, taken = graph.compute(node, threads=1), hook.adopted + hook.fused
            for each in nodes:
                hook.visit(each)
            if hook.adopted + hook.fused == taken:
                return f"our {name} kernel did not recognise ggml's operation"
            if not np.abs(graph.compute(node, threads=1) - expected).max() < 0.02 * np.abs(expected).max():
                return f"our {name} kernel failed its check against ggml's"
    return None


def _layout_matches(graph: ggml.Graph, hook: GraphHook) -> bool:
    source = graph.tensor(np.zeros(1, np.float32))
    sources = (ctypes.c_void_p * 1)(source)
    node = graph.node("custom_4d", Type.F16, 2, 3, 4, 5, sources, 1, hook.callback, 7, hook.user_data)
    return hook.matches_layout(node, source, ggml.function("get_data")(node), ggml.function("get_name")(node))


def _wave(dtype: type, *shape: int) -> Any:
    return np.sin(np.arange(np.prod(shape)) ** 1.5).reshape(shape).astype(dtype)


def _samples(graph: ggml.Graph, hook: GraphHook) -> Iterator[tuple[str, *tuple[int, ...]]]:
    yield "attention", _attention(graph)
    values, inputs = _wave(np.float32, 16, _DEPTH), _wave(np.float32, 12, 1, _DEPTH)
    one, several = graph.tensor(inputs[0]), graph.tensor(inputs)
    choices = graph.tensor(np.array([[0, 1]] * 2 + [[2, 1]] * 10, np.int32))
    for kind in filter(hook.has_kernel, Type):
        stored = ggml.quantise(values, kind)
        yield kind.name, graph.node("mul_mat", graph.weights(stored, kind, _DEPTH), one)
        experts = graph.weights(np.stack([np.roll(stored, i, axis=0) for i in range(3)]), kind, _DEPTH)
        yield kind.name, graph.node("mul_mat_id", experts, several, choices)
    if hook.multiplies:
        norm = graph.node("rms_norm", several, 0.1)
        yield "norm", norm, graph.node("mul_inplace", norm, one)
    yield "8-bit attention", _attention(graph, Type.Q8_0)
    yield "integer attention", _attention(graph)  # The hook has now seen quantised weights.


def _attention(graph: ggml.Graph, cache: Type = Type.F16) -> int:
    mask = np.where(_wave(np.float32, 2, 1, 8, 40) > 0.5, -np.inf, 0).astype(np.float16)
    cells = (np.arange(80, dtype=np.int32) * 7 % 48).reshape(2, 40)
    keys = ggml.quantise(_wave(np.float32, 2, 48, 64), cache)
    k, v = (graph.weights(stored, cache, 64) for stored in (keys, keys[:, ::-1]))
    attention = graph.tensor(_wave(np.float32, 2, 4, 8, 64)), k, v, graph.tensor(mask), graph.tensor(cells)
    node = graph.node("flash_attn_ext_rows", *attention, 0.25, 0.0, 0.0)
    ggml.function("flash_attn_ext_add_sinks")(node, graph.tensor(np.arange(4, dtype=np.float32)))
    return node
