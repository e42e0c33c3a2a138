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
    BATCH_SLOTS,
    Slot,
    allocate,
    bit_at,
    bitmap_bytes,
    lowest_bit,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_unlock,
)
from apollia_core.memory.index.table cimport Table


cdef int list_slots(Matches *matches, Py_ssize_t capacity) except -1 nogil:
    """In the order of memory, which a scan reads fastest, and with a batch of zeros at the end."""
    cdef Slot *slots = <Slot *>allocate((matches.count + BATCH_SLOTS) * sizeof(Slot))
    cdef uint64_t bits
    cdef Py_ssize_t word
    matches.slots = slots
    for word in range(capacity // 64 + 1):
        bits = matches.bits[word]
        while bits:
            slots[0] = 64 * word + lowest_bit(bits)
            slots += 1
            bits &= bits - 1
    memset(slots, 0, BATCH_SLOTS * sizeof(Slot))
    return 0


cdef Filter *resolve(Table table, const uint64_t *keys, Py_ssize_t count) except NULL nogil:
    cdef size_t bitmap = bitmap_bytes(table.capacity)
    cdef Filter *new = <Filter *>allocate(sizeof(Filter) + bitmap + count * (sizeof(uint64_t) + sizeof(Slot)))
    new.revision, new.key_count, new.keys = table.revision, count, <uint64_t *>(new + 1)
    cdef uint64_t *bits = new.keys + count
    cdef Slot *slots = <Slot *>(<char *>bits + bitmap)
    memcpy(new.keys, keys, count * sizeof(uint64_t))
    memset(bits, 0, bitmap)
    table.find(new.keys, count, slots)
    new.matches = Matches(bits, 0, NULL)
    cdef Py_ssize_t i
    for i in range(count):
        if slots[i] and not bit_at(bits, slots[i]):
            bits[slots[i] >> 6] |= 1ULL << (slots[i] & 63)
            new.matches.count += 1
    return new


cdef void discard(Filter *old) noexcept nogil:
    if old:
        free(old.matches.slots)
        free(old)


@cython.final
cdef class Filters:
    def __cinit__(self):
        pthread_mutex_init(&self.lock, NULL)

    def __dealloc__(self):
        discard(self.last)

    cdef Filter *take(self, Table table, const uint64_t *keys, Py_ssize_t count) except NULL nogil:
        """The caller holds the table's lock, and owns the filter until it calls `keep`."""
        cdef Filter *last = self.exchange(NULL)
        if last and last.revision == table.revision and last.key_count == count:
            if memcmp(last.keys, keys, count * sizeof(uint64_t)) == 0:
                return last
        discard(last)
        return resolve(table, keys, count)

    cdef void keep(self, Filter *used) noexcept nogil:
        discard(self.exchange(used))

    cdef Filter *exchange(self, Filter *other) noexcept nogil:
        pthread_mutex_lock(&self.lock)
        other, self.last = self.last, other
        pthread_mutex_unlock(&self.lock)
        return other
