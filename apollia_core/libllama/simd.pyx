# cython: language_level=3
# distutils: sources = csrc/engine/avx2.c csrc/engine/portable.c
# distutils: include_dirs = csrc
# distutils: extra_compile_args = -O3
"""Holds the one compiled copy of csrc/engine, for the graph hook and the sampler."""

import os


cdef extern from "engine/kernels.h":
    const apollia_kernels *apollia_portable_kernels()
    const apollia_kernels *apollia_best_kernels()


cdef const apollia_kernels *choose_kernels(bint portable) except NULL:
    if portable or os.environ.get("APOLLIA_VECTOR_KERNELS") == "portable":
        return apollia_portable_kernels()
    return apollia_best_kernels()
