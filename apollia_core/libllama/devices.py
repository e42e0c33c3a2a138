"""The memory that GPUs have free, and the memory that a context takes."""

from __future__ import annotations

from collections import Counter
from ctypes import CFUNCTYPE, byref, c_bool, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

from apollia_core.libllama.breakdown import memory_breakdown
from apollia_core.libllama.library import address_of, start

_GPU_TYPES = (1, 2)  # with memory of their own, and integrated
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "dev_count": (c_size_t,),
    "dev_get": (c_void_p, c_size_t),
    "dev_type": (c_int, c_void_p),
    "dev_name": (c_char_p, c_void_p),
    "dev_memory": (None, c_void_p, c_void_p, c_void_p),
    "buft_is_host": (c_bool, c_void_p),
    "buft_get_device": (c_void_p, c_void_p),
    "cpu_buffer_type": (c_void_p,),
}


def _backend(name: str, *arguments: object) -> Any:
    return CFUNCTYPE(*_SIGNATURES[name])(address_of(f"ggml_backend_{name}"))(*arguments)


@dataclass(frozen=True)
class Footprint:
    """In bytes. A cache is the KV cache and any recurrent states."""

    cache: int
    host_cache: int  # the part of it that is not on a GPU
    gpus: dict[str, int]  # weights, cache and scratch space together


def footprint(context: int) -> Footprint:
    cache = host_cache = 0
    gpus = Counter[str]()
    for buffer_type, weights, held, scratch in memory_breakdown(context, address_of):
        cache += held
        # The buffer that a GPU pins in host memory names that GPU as its device.
        device = not _backend("buft_is_host", buffer_type) and _backend("buft_get_device", buffer_type)
        if device and _backend("dev_type", device) in _GPU_TYPES:
            gpus[_backend("dev_name", device).decode()] += weights + held + scratch
        else:
            host_cache += held
    return Footprint(cache, host_cache, +gpus)


def free_memory() -> dict[str, int]:
    """The bytes that each GPU has free now. Empty if llama.cpp was built for none, or finds none."""
    start()
    gpus, free, total = {}, c_size_t(), c_size_t()
    for index in range(_backend("dev_count")):
        device = _backend("dev_get", index)
        if _backend("dev_type", device) in _GPU_TYPES:
            _backend("dev_memory", device, byref(free), byref(total))
            gpus[_backend("dev_name", device).decode()] = free.value
    return gpus


def host_buffer_type() -> int:
    return int(_backend("cpu_buffer_type"))
