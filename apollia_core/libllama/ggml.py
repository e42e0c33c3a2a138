"""The parts of ggml that llama-cpp-python does not bind: single operations on arrays, and GGUF headers."""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import os
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from apollia_core.libllama.graph_hook import operation_of
from apollia_core.libllama.library import address_of

_TYPES = {"float32": Type.F32, "float16": Type.F16, "int32": Type.I32}


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class _GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


_SHAPE = (c_int, *[c_int64] * 4)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "gguf_init_from_file": (c_void_p, c_char_p, _GgufParams),
    "gguf_free": (None, c_void_p),
    "gguf_get_n_tensors": (c_int64, c_void_p),
    "gguf_get_tensor_name": (c_char_p, c_void_p, c_int64),
    "gguf_get_tensor_type": (c_int, c_void_p, c_int64),
    "gguf_get_tensor_size": (c_size_t, c_void_p, c_int64),
    "init": (c_void_p, _InitParams),
    "free": (None, c_void_p),
    "set_no_alloc": (None, c_void_p, c_bool),
    "type_name": (c_char_p, c_int),
    "row_size": (c_size_t, c_int, c_int64),
    "backend_dev_count": (c_size_t,),
    "backend_buffer_get_base": (c_size_t, c_void_p),
    "backend_buffer_get_size": (c_size_t, c_void_p),
    "new_tensor_4d": (c_void_p, c_void_p, *_SHAPE),
    "custom_4d": (c_void_p, c_void_p, *_SHAPE, c_void_p, c_int, c_void_p, c_int, c_void_p),
    "cpu_has_avx512": (c_int,),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "get_data": (c_void_p, c_void_p),
    "get_name": (c_void_p, c_void_p),
    "nelements": (c_int64, c_void_p),
    "rms_norm": (c_void_p, c_void_p, c_void_p, c_float),
    "reshape_1d": (c_void_p, c_void_p, c_void_p, c_int64),
    "mul": (c_void_p, c_void_p, c_void_p, c_void_p),
    "mul_inplace": (c_void_p, c_void_p, c_void_p, c_void_p),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "mul_mat_id": (c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "flash_attn_ext_add_sinks": (None, c_void_p, c_void_p),
    "flash_attn_ext_rows": (c_void_p, *[c_void_p] * 6, c_float, c_float, c_float),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_free": (None, c_void_p),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_buft_get_alloc_size": (c_size_t, c_void_p, c_void_p),
    "backend_buft_alloc_buffer": (c_void_p, c_void_p, c_size_t),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_alloc": (c_int, c_void_p, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
}


@functools.cache
def function(name: str) -> Any:
    return ctypes.CFUNCTYPE(*_SIGNATURES[name])(address_of(name if "gguf" in name else f"ggml_{name}"))


@functools.cache
def op_numbers() -> dict[str, int]:
    """Operations are renumbered between releases, so read each one's number from a node of that kind."""
    with Graph(1 << 16) as graph:
        floats, halves, ints = (graph.tensor(np.zeros(1, dtype)) for dtype in ("f4", "f2", "i4"))
        nodes = {
            "dense": graph.node("mul_mat", floats, floats),
            "experts": graph.node("mul_mat_id", floats, floats, ints),
            "attention": graph.node("flash_attn_ext_rows", floats, halves, halves, None, None, 1, 0, 0),
            "norm": graph.node("rms_norm", floats, 0),
            "times": graph.node("mul", floats, floats),
            "idle": graph.node("reshape_1d", floats, 1),  # ggml skips it, and its barrier
            "custom": graph.node("custom_4d", Type.F32, 1, 1, 1, 1, None, 0, None, 1, None),
        }
        return {name: operation_of(node) for name, node in nodes.items()}


class Stored(NamedTuple):
    name: str
    kind: int
    size: int  # in bytes


def stored_tensors(path: Path) -> list[Stored]:
    """Empty for a file that cannot be read, which loading it will explain."""
    header = function("gguf_init_from_file")(os.fsencode(path), _GgufParams(True, None))
    if not header:
        return []
    name, kind, size = (function(f"gguf_get_tensor_{field}") for field in ("name", "type", "size"))
    indices = range(function("gguf_get_n_tensors")(header))
    tensors = [
        Stored(name(header, i).decode(errors="replace"), kind(header, i), size(header, i)) for i in indices
    ]
    function("gguf_free")(header)
    return tensors


def quantise(weights: NDArray[np.floating], kind: int) -> NDArray[np.uint8]:
    """Each row becomes a row of bytes."""
    depth = weights.shape[-1]
    stored = np.empty((*weights.shape[:-1], function("row_size")(kind, depth)), np.uint8)
    function("quantize_chunk")(
        kind,
        np.ascontiguousarray(weights, np.float32).ctypes,
        stored.ctypes.data,
        0,
        weights.size // depth,
        depth,
        None,
    )
    return stored


def release_pages(buffer: int) -> None:
    """Give a CPU buffer's pages back to Linux. They read as zeros, and return as they are written."""
    base, page = function("backend_buffer_get_base")(buffer), mmap.PAGESIZE
    start, end = -(-base // page) * page, (base + function("backend_buffer_get_size")(buffer)) // page * page
    if end > start:
        ctypes.CDLL(None).madvise(c_void_p(start), c_size_t(end - start), mmap.MADV_DONTNEED)


class Graph:
    """A ggml context of `size` bytes, whose nodes run on the CPU."""

    def __init__(self, size: int = 8 << 20) -> None:
        self._owned = ExitStack()
        self._context = self._own(function("init")(_InitParams(size, None, False)), "free")
        self._backend = self._own(function("backend_cpu_init")(), "backend_free")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._owned.close()

    def _own(self, pointer: int | None, release: str) -> int:
        if not pointer:
            raise MemoryError("ggml could not allocate memory")
        self._owned.callback(function(release), pointer)
        return pointer

    def node(self, operation: str, *arguments: object) -> int:
        return int(function(operation)(self._context, *arguments))

    def _empty(self, kind: int, shape: tuple[int, ...]) -> int:
        return self.node("new_tensor_4d", kind, *[*shape[::-1], 1, 1, 1][:4])

    def tensor(self, array: NDArray[Any]) -> int:
        """A copy of `array`."""
        tensor = self._empty(_TYPES[array.dtype.name], array.shape)
        ctypes.memmove(function("get_data")(tensor), array.tobytes(), array.nbytes)
        return tensor

    def weights(self, stored: NDArray[np.uint8], kind: int, depth: int) -> int:
        """A copy of what `quantise` gave."""
        tensor = self._empty(kind, (*stored.shape[:-1], depth))
        ctypes.memmove(function("get_data")(tensor), stored.tobytes(), stored.nbytes)
        return tensor

    def repacked(
        self, stored: NDArray[np.uint8], kind: int, depth: int, use: Callable[[int], int]
    ) -> int | None:
        """The node `use(weights)`, in the layout that llama.cpp would give them at load, if any."""
        address = function("backend_reg_get_proc_address")(
            function("backend_cpu_reg")(), b"ggml_backend_dev_get_extra_bufts"
        )
        device = function("backend_get_device")(self._backend)
        for layout in itertools.takewhile(
            bool, ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(device)
        ):
            function("set_no_alloc")(self._context, True)
            tensor = self._empty(kind, (*stored.shape[:-1], depth))
            function("set_no_alloc")(self._context, False)
            size = function("backend_buft_get_alloc_size")(layout, tensor)
            buffer = self._own(function("backend_buft_alloc_buffer")(layout, size), "backend_buffer_free")
            function("backend_tensor_alloc")(buffer, tensor, function("backend_buffer_get_base")(buffer))
            if function("backend_supports_op")(self._backend, node := use(tensor)):
                function("backend_tensor_set")(tensor, np.ascontiguousarray(stored).ctypes, 0, stored.nbytes)
                return node
        return None

    def runner(self, node: int, threads: int) -> Callable[[], object]:
        graph = self.node("new_graph")
        function("build_forward_expand")(graph, node)
        function("backend_cpu_set_n_threads")(self._backend, threads)
        return functools.partial(function("backend_graph_compute"), self._backend, graph)

    def compute(self, node: int, threads: int) -> NDArray[np.float32]:
        data, size = function("get_data")(node), 4 * function("nelements")(node)
        ctypes.memset(data, 0xFF, size)  # NaN: an earlier result must not pass for this one.
        self.runner(node, threads)()
        return np.frombuffer(ctypes.string_at(data, size), np.float32)
