cimport cython
from libc.stdint cimport uint64_t

from apollia_core.memory.index.codec cimport Codec
from apollia_core.memory.index.graph cimport Graph
from apollia_core.memory.index.matches cimport Filters
from apollia_core.memory.index.native cimport FairLock


cdef struct Request:  # The arguments of `IndexCore.nearest`.
    const float *queries
    Py_ssize_t count, k, ef
    const uint64_t *allow
    Py_ssize_t allow_count
    uint64_t *keys
    float *distances


@cython.final
cdef class Searcher:
    cdef Codec codec  # Checks queries.
    cdef Filters filters
    cdef Graph graph
    cdef void *borrowed  # The graph, for searches. With no GIL they own no reference, so they hold the lock.
    cdef FairLock lock

    cdef int switch_to(self, Graph graph) except -1
    cdef Py_ssize_t answer(self, const Request *request) except -1 nogil
