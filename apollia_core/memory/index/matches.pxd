cimport cython
from libc.stdint cimport uint64_t

from apollia_core.memory.index.native cimport Slot, pthread_mutex_t
from apollia_core.memory.index.table cimport Table


cdef struct Matches:  # The slots that a search may return.
    const uint64_t *bits
    Py_ssize_t count
    Slot *slots  # NULL until a scan needs them.


cdef struct Filter:  # Keys, and their slots at one revision of the table.
    Matches matches
    uint64_t revision
    Py_ssize_t key_count
    uint64_t *keys


cdef int list_slots(Matches *matches, Py_ssize_t capacity) except -1 nogil


@cython.final
cdef class Filters:
    cdef Filter *last
    cdef pthread_mutex_t lock

    cdef Filter *take(self, Table table, const uint64_t *keys, Py_ssize_t count) except NULL nogil
    cdef void keep(self, Filter *used) noexcept nogil
    cdef Filter *exchange(self, Filter *other) noexcept nogil
