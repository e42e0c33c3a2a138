"""The parts of ggml that llama-cpp-python does not bind: single operations on arrays, and GGUF headers."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, Self

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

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
    "init": (c_void_p, _InitParams),
    "free": (None, c_void_p),
    "op_name": (c_char_p, c_int),
    "backend_dev_count": (c_size_t,),
    "backend_buffer_get_base": (c_size_t, c_void_p),
    "backend_buffer_get_size": (c_size_t, c_void_p),
    "new_tensor_4d": (c_void_p, c_void_p, *_SHAPE),
    "custom_4d": (c_void_p, c_void_p, *_SHAPE, c_void_p, c_int, c_void_p, c_int, c_void_p),
    "cpu_has_amx_int8": (c_int,),
    "quantize_chunk": (c_size_t, c_int, c_char_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "get_data": (c_void_p, c_void_p),
    "get_name": (c_void_p, c_void_p),
    "nelements": (c_int64, c_void_p),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "flash_attn_ext_rows": (c_void_p, *[c_void_p] * 6, c_float, c_float, c_float),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "graph_compute_with_ctx": (c_int, c_void_p, c_void_p, c_int),
}


@functools.cache
def function(name: str) -> Any:
    return ctypes.CFUNCTYPE(*_SIGNATURES[name])(address_of(name if "gguf" in name else f"ggml_{name}"))


def op_numbers() -> dict[str, int]:
    """Operations are renumbered between releases. Nothing gives their count, so stop at the last we need."""
    numbers: dict[str, int] = {}
    while "CUSTOM" not in numbers:
        number = len(numbers)
        numbers[function("op_name")(number).decode()] = number
    return numbers


def tensor_types(path: Path) -> dict[str, int]:
    """Empty for a file that cannot be read, which loading it will explain."""
    header = function("gguf_init_from_file")(os.fsencode(path), _GgufParams(True, None))
    if not header:
        return {}
    name, kind = function("gguf_get_tensor_name"), function("gguf_get_tensor_type")
    count = function("gguf_get_n_tensors")(header)
    types = {name(header, i).decode(errors="replace"): kind(header, i) for i in range(count)}
    function("gguf_free")(header)
    return types


def release_pages(buffer: int) -> None:
    """Give a CPU buffer's pages back to Linux. They read as zeros, and return as they are written."""
    base, page = function("backend_buffer_get_base")(buffer), mmap.PAGESIZE
    start, end = -(-base // page) * page, (base + function("backend_buffer_get_size")(buffer)) // page * page
    if end > start:
        ctypes.CDLL(None).madvise(c_void_p(start), c_size_t(end - start), mmap.MADV_DONTNEED)


class Graph:
    """A ggml context of `size` bytes."""

    def __init__(self, size: int = 8 << 20) -> None:
        self._context = function("init")(_InitParams(size, None, False))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        function("free")(self._context)

    def node(self, operation: str, *arguments: object) -> int:
        return int(function(operation)(self._context, *arguments))

    def tensor(self, array: NDArray[Any]) -> int:
        """A copy of `array`."""
        tensor = self.node("new_tensor_4d", _TYPES[array.dtype.name], *[*array.shape[::-1], 1, 1, 1][:4])
        ctypes.memmove(function("get_data")(tensor), array.tobytes(), array.nbytes)
        return tensor

    def quantised(self, matrix: NDArray[np.float32], kind: int) -> int:
        rows, depth = matrix.shape
        tensor = self.node("new_tensor_4d", kind, depth, rows, 1, 1)
        function("quantize_chunk")(kind, matrix.tobytes(), function("get_data")(tensor), 0, rows, depth, None)
        return tensor

    def compute(self, node: int, threads: int) -> NDArray[np.float32]:
        graph = self.node("new_graph")
        function("build_forward_expand")(graph, node)
        data, size = function("get_data")(node), 4 * function("nelements")(node)
        ctypes.memset(data, 0xFF, size)  # NaN: an earlier result must not pass for this one.
        function("graph_compute_with_ctx")(self._context, graph, threads)
        return np.frombuffer(ctypes.string_at(data, size), np.float32)
