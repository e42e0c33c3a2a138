"""Switches a context to our CPU kernels, once they are seen to agree with the loaded llama.cpp."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type

from apollia_core.libllama import ggml
from apollia_core.libllama.graph_hook import GraphHook
from apollia_core.libllama.library import address_of, api, logger, start
from apollia_core.libllama.model import Model

_REPACKED = {Type.Q4_0, Type.Q2_K, Type.Q4_K, Type.IQ4_NL, Type.MXFP4}  # on x86-64


@dataclass(frozen=True)
class Kernels:
    """Keep this alive as long as the context."""

    description: str
    hook: GraphHook | None = None


def new_hook(threads: int, *, portable: bool = False) -> GraphHook:
    start()
    # BLAS and other accelerators take matrix products in host memory, and know no custom operations.
    cpu_is_alone = ggml.function("backend_dev_count")() == 1
    is_host = address_of("ggml_backend_buffer_is_host")
    return GraphHook(ggml.op_numbers(), is_host, threads, matmul=cpu_is_alone, portable=portable)


def install(params: Any, model: Model) -> Kernels:
    """Set the callback in `params`, a `llama_context_params` whose thread counts are final."""
    if model.on_gpu:
        return Kernels("llama.cpp (the model is on a GPU)")
    if reason := _mismatch():
        logger.warning("using llama.cpp's kernels: %s", reason)
        return Kernels(f"llama.cpp ({reason})")
    hook = new_hook(max(params.n_threads, params.n_threads_batch))
    params.cb_eval = ctypes.cast(hook.callback, api.ggml_backend_sched_eval_callback)
    params.cb_eval_user_data = hook.user_data
    params.op_offload = params.offload_kqv = False
    return Kernels(hook.name, hook)


def replaces_repacking(path: Path) -> bool:
    """Whether this model runs faster with its weights as stored, which is how our kernels read them.

    llama.cpp copies some formats into a layout of its own at load, for all of a model or for none of it.
    """
    if _mismatch() or not new_hook(threads=1).multiplies or ggml.function("cpu_has_amx_int8")():
        return False
    tensors = ggml.tensor_types(path)
    left_to_llama_cpp = {kind for name, kind in tensors.items() if "_exps" in name or kind != Type.Q4_K}
    return Type.Q4_K in tensors.values() and not left_to_llama_cpp & _REPACKED


@functools.cache
def _mismatch() -> str | None:
    try:
        hook = new_hook(threads=1)
        with ggml.Graph() as graph:
            if not _layout_matches(graph, hook):
                return "ggml's tensor layout has changed"
            if not all(_results_match(graph, hook, node) for node in _sample_nodes(graph)):
                return "our kernels failed their check against ggml's"
    except AttributeError:
        return "this build does not export ggml's functions"
    return None


def _layout_matches(graph: ggml.Graph, hook: GraphHook) -> bool:
    source = graph.tensor(np.zeros(1, np.float32))
    sources = (ctypes.c_void_p * 1)(source)
    node = graph.node("custom_4d", Type.F16, 2, 3, 4, 5, sources, 1, hook.callback, 7, hook.user_data)
    return hook.matches_layout(node, source, ggml.function("get_data")(node), ggml.function("get_name")(node))


def _sample_nodes(graph: ggml.Graph) -> list[int]:
    def wave(dtype: type, *shape: int) -> Any:
        return np.sin(np.arange(np.prod(shape)) ** 1.5).reshape(shape).astype(dtype)

    mask = np.where(wave(np.float32, 2, 1, 3, 40) > 0.5, -np.inf, 0).astype(np.float16)
    cells = (np.arange(80, dtype=np.int32) * 7 % 48).reshape(2, 40)
    keys = wave(np.float16, 2, 48, 64)
    attention = map(graph.tensor, (wave(np.float32, 2, 4, 3, 64), keys, keys[:, ::-1], mask, cells))
    return [
        graph.node("flash_attn_ext_rows", *attention, 0.25, 0.0, 0.0),
        *(
            graph.node("mul_mat", graph.quantised(wave(np.float32, 16, 256), kind), inputs)
            for kind in (Type.Q8_0, Type.Q4_K, Type.Q5_K, Type.Q6_K)
            for inputs in (graph.tensor(wave(np.float32, columns, 256)) for columns in (1, 7))
        ),
    ]


def _results_match(graph: ggml.Graph, hook: GraphHook, node: int) -> bool:
    expected = graph.compute(node, threads=1)
    hook.visit(node)
    return bool(np.abs(graph.compute(node, threads=1) - expected).max() < 0.02 * np.abs(expected).max())
