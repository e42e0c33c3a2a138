# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# distutils: include_dirs = csrc
# distutils: extra_compile_args = -O3
"""From a filter's keys to slots.

Looking a key up costs more than scoring its code, and a filter is often used again, so the last one is
kept. It is recognised by its contents: the caller may have changed the array.
"""

cimport cython
from libc.stdint cimport uint64_t
from libc.stdlib cimport free
from libc.string cimport memcmp, memcpy, memset

from apollia_core.memory.index.native cimport (
    Slot,
    allocate,
    bit_at,
    bitmap_bytes,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_unlock,
)
from apollia_core.memory.index.table cimport Table


cdef Filter *resolve(Table table, const uint64_t *keys, Py_ssize_t count) except NULL nogil:
    cdef size_t bitmap = bitmap_bytes(table.capacity)
    cdef Filter *new = <Filter *>allocate(sizeof(Filter) + bitmap + count * (sizeof(uint64_t) + sizeof(Slot)))
    new.revision, new.key_count, new.keys = table.revision, count, <uint64_t *>(new + 1)
    cdef uint64_t *bits = new.keys + count
    cdef Slot *slots = <Slot *>(<char *>bits + bitmap)
    memcpy(new.keys, keys, count * sizeof(uint64_t))
    memset(bits, 0, bitmap)
    table.find(new.keys, count, slots)
    cdef Py_ssize_t i, found = 0
    cdef Slot slot
    for i in range(count):
        slot = slots[i]
        if slot and not bit_at(bits, slot):
            bits[slot >> 6] |= 1ULL << (slot & 63)
            slots[found] = slot
            found += 1
    new.matches = Matches(bits, found, slots)
    return new


@cython.final
cdef class Filters:
    def __cinit__(self):
        pthread_mutex_init(&self.lock, NULL)

    def __dealloc__(self):
        free(self.last)

    cdef Filter *take(self, Table table, const uint64_t *keys, Py_ssize_t count) except NULL nogil:
        """The caller holds the table's lock, and owns the filter until it calls `keep`."""
        cdef Filter *last = self.exchange(NULL)
        if last and last.revision == table.revision and last.key_count == count:
            if memcmp(last.keys, keys, count * sizeof(uint64_t)) == 0:
                return last
        free(last)
        return resolve(table, keys, count)

    cdef void keep(self, Filter *used) noexcept nogil:
        free(self.exchange(used))

    cdef Filter *exchange(self, Filter *other) noexcept nogil:
        pthread_mutex_lock(&self.lock)
        other, self.last = self.last, other
        pthread_mutex_unlock(&self.lock)
        return other
