# The index for other Cython code. Every `VectorIndex` is an `IndexCore`.
# The other .pxd files in this package are internal.

from libc.stdint cimport uint64_t


cdef class IndexCore:
    cdef readonly int dim
    cdef object _searcher

    # Searches `count` vectors of `dim` floats, and returns how many results each has: min(k, matches).
    # Those of vector i start at `keys + i * k` and `distances + i * k`, nearest first.
    # An `ef` of 0 is the default, and a NULL `allow` is no filter.
    # Any thread may call it, beside writes. It takes the GIL only to raise.
    cdef Py_ssize_t nearest(
        self,
        const float *queries,
        Py_ssize_t count,
        Py_ssize_t k,
        uint64_t *keys,
        float *distances,
        Py_ssize_t ef=*,
        const uint64_t *allow=*,
        Py_ssize_t allow_count=*,
    ) except -1 nogil
