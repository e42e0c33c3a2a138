# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# distutils: include_dirs = csrc
# distutils: extra_compile_args = -O3
"""The way in to a search, from C and from Python."""

from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport INT32_MAX, uint64_t
from libc.string cimport strcmp

from apollia_core.memory.index.graph cimport Graph
from apollia_core.memory.index.native cimport address
from apollia_core.memory.index.search cimport Request, Searcher

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from apollia_core.memory.index.arguments import as_count, as_keys, as_vectors, thread_count

cdef object empty = np.empty, ndarray = np.ndarray, KEY = np.dtype("uint64"), DISTANCE = np.dtype("float32")

cdef enum:
    QUERIES_PER_TURN = 64  # A write waits for the turns in progress, not for a whole batch.


cdef struct Queries:
    const float *vectors
    Py_ssize_t count
    bint single  # A vector, not a matrix.


cdef bint view_queries(array, int dim, Queries *queries) except -1:
    """Whether the array can be read as it is, which is the usual case and spares a conversion."""
    if type(array) is not ndarray:
        return False
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
    cdef bint fits = 1 <= view.ndim <= 2 and view.shape[view.ndim - 1] == dim
    fits = fits and strcmp(view.format, b"f") == 0 and PyBuffer_IsContiguous(&view, b"C")
    queries[0] = Queries(<float *>view.buf, view.len // (dim * sizeof(float)), view.ndim == 1)
    PyBuffer_Release(&view)
    return fits


cdef Py_ssize_t capped_count(str name, value) except -1:
    if type(value) is int and 0 < value < INT32_MAX:
        return value
    return min(as_count(name, value), INT32_MAX)  # No index holds more.


cdef inline int check_ready(IndexCore index) except -1 nogil:
    if not index.dim:
        with gil:
            raise ValueError("this index was never initialised")
    return 0


cdef class IndexCore:
    def _search_in(self, Graph graph not None):
        if self.dim:
            if graph.table.codec.dim != self.dim:
                raise ValueError(f"this index has {self.dim} dimensions for good")
            (<Searcher>self._searcher).switch_to(graph)
        else:
            self._searcher, self.dim = Searcher(graph), graph.table.codec.dim

    cdef Py_ssize_t nearest(
        self,
        const float *queries,
        Py_ssize_t count,
        Py_ssize_t k,
        uint64_t *keys,
        float *distances,
        Py_ssize_t ef=0,
        const uint64_t *allow=NULL,
        Py_ssize_t allow_count=0,
    ) except -1 nogil:
        check_ready(self)
        if min(count, k, ef, allow_count) < 0:
            with gil:
                raise ValueError("count, k, ef and allow_count must not be negative")
        cdef Request request = Request(queries, count, k, ef, allow, allow_count, keys, distances)
        return (<Searcher>self._searcher).answer(&request)

    def search(self, queries, k, ef=None, allow=None, threads=None):
        """The keys and distances of the min(k, matches) nearest vectors, nearest first.

        A matrix of queries gives one row for each. A larger `ef` buys recall with time. `allow`
        restricts the search to those keys.
        """
        check_ready(self)
        cdef Queries batch
        if not view_queries(queries, self.dim, &batch):
            queries = as_vectors(queries, self.dim)
            view_queries(queries, self.dim, &batch)
        cdef Py_ssize_t width = min(capped_count("k", k), (<Searcher>self._searcher).graph.table.count)
        cdef Py_ssize_t effort = 0 if ef is None else capped_count("ef", ef), allow_count = 0
        cdef const uint64_t *allowed = NULL
        if allow is not None:
            allow = as_keys(allow)
            allowed, allow_count = <uint64_t *>address(allow), len(allow)
            width = min(width, allow_count)
        if threads is not None:
            as_count("threads", threads)
        if batch.count > QUERIES_PER_TURN:
            return self._search_in_turns(queries, k, ef, allow, thread_count(threads))

        shape = <object>width if batch.single else (<object>batch.count, <object>width)
        keys, distances = empty(shape, KEY), empty(shape, DISTANCE)
        cdef uint64_t *key_rows = <uint64_t *>address(keys)
        cdef float *distance_rows = <float *>address(distances)
        cdef Py_ssize_t found
        with nogil:
            found = self.nearest(
                batch.vectors, batch.count, width, key_rows, distance_rows, effort, allowed, allow_count
            )
        if found < width:
            return keys[..., :found].copy(), distances[..., :found].copy()
        return keys, distances

    def _search_in_turns(self, vectors, k, ef, allow, threads):
        (<Searcher>self._searcher).codec.validate(vectors)
        turns = np.array_split(vectors, (len(vectors) - 1) // QUERIES_PER_TURN + 1)
        with ThreadPoolExecutor(threads) as pool:
            answers = list(pool.map(lambda turn: self.search(turn, k, ef, allow), turns))
        width = min([keys.shape[1] for keys, _ in answers])  # A write between turns may change the matches.
        return tuple([np.concatenate([part[:, :width] for part in parts]) for parts in zip(*answers)])
