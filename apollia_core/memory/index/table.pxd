cimport cython
from libc.stdint cimport uint64_t

from apollia_core.memory.index.codec cimport Codec
from apollia_core.memory.index.native cimport FairLock, Slot, VectorLayout


@cython.final
cdef class Table:
    cdef readonly Codec codec
    cdef VectorLayout *layout
    cdef readonly Py_ssize_t count  # Visible slots, for whoever holds the GIL.
    cdef Py_ssize_t visible_count  # The same, for whoever holds the lock.
    cdef readonly Py_ssize_t used  # No slot from here on has ever held a vector.
    cdef readonly Py_ssize_t capacity
    cdef readonly object records, rows
    cdef readonly object hidden  # The slots that hold a vector but answer to no key.
    cdef readonly bint unverified  # Rows are mapped from a file, and checked as they are read.
    cdef bint damaged
    cdef object visible_array, buckets_array
    cdef uint64_t *visible
    cdef Slot *buckets  # Keys to slots, by linear probing. The keys themselves are in the records.
    cdef uint64_t bucket_count
    cdef Slot first_vacant  # No slot before it is vacant.
    cdef uint64_t revision  # Changes whenever a key's slot, or the capacity, may have.
    cdef FairLock lock

    cdef Slot *bucket_of(self, uint64_t key) noexcept nogil
    cdef void empty_bucket(self, Slot *bucket) noexcept nogil
    cdef void find(self, const uint64_t *keys, Py_ssize_t count, Slot *slots) noexcept nogil
    cdef void measure(self, const float *query, const Slot *slots, int count, float *out) noexcept nogil
    cdef int install(self, records, rows) except -1


cdef int raise_if(bint damaged) except -1 nogil
