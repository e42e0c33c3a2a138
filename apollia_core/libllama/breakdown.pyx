# cython: language_level=3
# distutils: language = c++
"""llama.cpp's own account of a context's memory, which it offers to C++ alone (src/llama-ext.h)."""

from libc.stdint cimport uintptr_t
from libcpp.map cimport map


cdef struct Bytes:  # llama_memory_breakdown_data
    size_t model
    size_t context
    size_t compute

ctypedef map[void *, Bytes] (*Breakdown)(void *) noexcept


def memory_breakdown(uintptr_t context, address_of):
    """For each buffer type: its address, and the bytes of weights, of cache and of scratch space."""
    cdef Breakdown call = <Breakdown><uintptr_t>address_of("_Z26llama_get_memory_breakdownPK13llama_context")
    cdef map[void *, Bytes] sizes = call(<void *>context)
    return [(<uintptr_t>row.first, row.second.model, row.second.context, row.second.compute) for row in sizes]
