# cython: language_level=3
# distutils: sources = csrc/engine/targets/[a-z]*.c
# distutils: include_dirs = csrc
# distutils: extra_compile_args = -O3
"""Holds the one compiled copy of csrc/engine, for the graph hook and the sampler."""

import os


cdef extern from "engine/kernels.h":
    const apollia_kernels *apollia_runnable_kernels(int rank)


def runnable_targets():
    """The instruction sets that this CPU has kernels for, fastest first. The last is "portable"."""
    names = []
    while apollia_runnable_kernels(len(names)) != NULL:
        names.append(apollia_runnable_kernels(len(names)).name.decode())
    return names


def chosen_target():
    names, wanted = runnable_targets(), os.environ.get("APOLLIA_VECTOR_KERNELS")
    return wanted if wanted in names else names[0]


cdef const apollia_kernels *kernels_named(str name) except NULL:
    return apollia_runnable_kernels(runnable_targets().index(name))


cdef const apollia_kernels *choose_kernels(bint portable) except NULL:
    return kernels_named("portable" if portable else chosen_target())
