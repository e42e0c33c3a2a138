cimport cython
from libc.stdint cimport uint32_t

from apollia_core.memory.index.native cimport CodedQuery, Slot, VectorKernels, VectorLayout


cdef struct Probe:  # A vector made ready for comparison with stored ones.
    float *values  # Padded with zeros; the start of the probe's one allocation.
    float *spare  # Room for two more vectors.
    CodedQuery coded
    float length
    float noise  # Times a record's `error`, the standard deviation of an estimate.


@cython.final
cdef class Codec:
    cdef readonly int dim
    cdef readonly str metric
    cdef readonly object centre
    cdef bint cosine
    cdef VectorLayout layout
    cdef const VectorKernels *kernels
    cdef float *origin  # The memory of `centre`.
    cdef object signs_array
    cdef float *signs
    cdef int stages

    cdef int check(self, const float *vectors, Py_ssize_t count) except -1 nogil
    cdef int open_probe(self, Probe *probe) except -1 nogil
    cdef void load(self, Probe *probe, const float *vector) noexcept nogil
    cdef void recall(self, Probe *probe, Slot slot) noexcept nogil
    cdef void code_query(self, Probe *probe) noexcept nogil
    cdef void write_row(self, Probe *probe, Slot slot) noexcept nogil
    cdef void write_code(self, Probe *probe, Slot slot) noexcept nogil
    cdef uint32_t checksum(self, Slot slot) noexcept nogil
