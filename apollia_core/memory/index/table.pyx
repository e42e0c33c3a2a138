# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# distutils: include_dirs = csrc
# distutils: extra_compile_args = -O3
"""Vectors in numbered slots, and the keys that name them.

A slot goes from vacant to hidden (`stage`), visible (`publish`), hidden (`publish` of the same key,
or `withdraw`) and vacant (`wipe`). The graph links and unlinks slots while they are hidden, so
searches wait only for these short steps. One thread writes at a time.
"""

cimport cython
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memset

from apollia_core.memory.index.codec cimport Codec, Probe
from apollia_core.memory.index.native cimport (
    Slot,
    address,
    bit_at,
    clear_shared_bit,
    init_lock,
    lock_exclusive,
    lock_shared,
    prefetch_bytes,
    record_at,
    row_at,
    scramble,
    set_shared_bit,
    unlock,
)

import numpy as np

from apollia_core.errors import CorruptFile
from apollia_core.memory.index.arrays import aligned_zeros, grown

cdef enum:
    LOOKAHEAD = 16  # Keys between the stages of a lookup, each of which may miss the cache.
    ROWS_AHEAD = 3


cdef inline uint64_t home(uint64_t key, uint64_t bucket_count) noexcept nogil:
    return (scramble(key) >> 32) * bucket_count >> 32


cdef int raise_if(bint damaged) except -1 nogil:
    if damaged:
        with gil:
            raise CorruptFile("the index file is damaged: a vector does not match its checksum")
    return 0


@cython.final
cdef class Table:
    def __init__(self, Codec codec not None):
        init_lock(&self.lock)
        self.codec, self.layout = codec, &codec.layout
        self.used = self.first_vacant = 1
        self.hidden = np.empty(0, np.uint32)
        self.install(
            aligned_zeros((1, codec.record_bytes), np.uint8), aligned_zeros((1, codec.row_bytes), np.uint8)
        )

    @property
    def nbytes(self):
        return self.records.nbytes + self.rows.nbytes + self.visible_array.nbytes + self.buckets_array.nbytes

    cdef Slot *bucket_of(self, uint64_t key) noexcept nogil:
        """The bucket that holds the key's slot, or the empty one that would."""
        cdef uint64_t at = home(key, self.bucket_count)
        while self.buckets[at] and record_at(self.layout, self.buckets[at]).key != key:
            at = at + 1 if at + 1 < self.bucket_count else 0
        return self.buckets + at

    cdef void empty_bucket(self, Slot *bucket) noexcept nogil:
        # The rest of the run is placed again, so lookups need no tombstones.
        cdef uint64_t at = bucket - self.buckets
        cdef Slot moved
        bucket[0] = 0
        while True:
            at = (at + 1) % self.bucket_count
            moved = self.buckets[at]
            if not moved:
                return
            self.buckets[at] = 0
            self.bucket_of(record_at(self.layout, moved).key)[0] = moved

    cdef void find(self, const uint64_t *keys, Py_ssize_t count, Slot *slots) noexcept nogil:
        """The slot of each key, or 0."""
        cdef Py_ssize_t i
        cdef uint64_t at
        for i in range(-2 * LOOKAHEAD, count):
            if i + 2 * LOOKAHEAD < count:
                prefetch_bytes(self.buckets + home(keys[i + 2 * LOOKAHEAD], self.bucket_count), 1)
            if 0 <= i + LOOKAHEAD < count:
                at = home(keys[i + LOOKAHEAD], self.bucket_count)
                prefetch_bytes(record_at(self.layout, self.buckets[at]), 1)
                prefetch_bytes(record_at(self.layout, self.buckets[min(at + 1, self.bucket_count - 1)]), 1)
            if i >= 0:
                slots[i] = self.bucket_of(keys[i])[0]

    cdef void measure(self, const float *query, const Slot *slots, int count, float *out) noexcept nogil:
        """Distances to rows that are probably not in the cache."""
        cdef int i
        for i in range(-ROWS_AHEAD, count):
            if i + ROWS_AHEAD < count:
                prefetch_bytes(record_at(self.layout, slots[i + ROWS_AHEAD]), 1)
                prefetch_bytes(row_at(self.layout, slots[i + ROWS_AHEAD]), self.layout.row_bytes)
            if i >= 0:
                self.codec.kernels.measure(self.layout, query, slots + i, 1, out + i)
        if self.unverified:
            for i in range(count):
                if self.codec.checksum(slots[i]) != record_at(self.layout, slots[i]).checksum:
                    self.damaged = True

    def verify(self):
        """Check every row that has not been checked yet."""
        cdef Slot slot
        if self.unverified:
            with nogil:
                for slot in range(self.used):
                    if self.codec.checksum(slot) != record_at(self.layout, slot).checksum:
                        self.damaged = True
            raise_if(self.damaged)
            self.unverified = False

    cdef int install(self, records, rows) except -1:
        """Switch to these arrays, in which every slot that holds a vector is visible."""
        cdef Py_ssize_t count = 0, capacity = len(records)
        visible = np.zeros(capacity // 64 + 1, np.uint64)
        buckets = np.zeros(2 * capacity, np.uint32)
        pointers = records, rows, visible, buckets
        cdef void *memory[4]
        cdef Slot slot
        for slot in range(4):
            memory[slot] = address(pointers[slot])
        cdef Slot *bucket
        with nogil:
            lock_exclusive(&self.lock)
            self.layout.records, self.layout.rows = <unsigned char *>memory[0], <unsigned char *>memory[1]
            self.visible, self.buckets = <uint64_t *>memory[2], <Slot *>memory[3]
            self.capacity, self.bucket_count = capacity, 2 * capacity
            for slot in range(1, self.used):
                if record_at(self.layout, slot).step != 0:
                    bucket = self.bucket_of(record_at(self.layout, slot).key)
                    self.damaged |= bucket[0] != 0
                    bucket[0] = slot
                    set_shared_bit(self.visible, slot)
                    count += 1
            self.visible_count = count
            self.revision += 1
            unlock(&self.lock)
        self.count = self.visible_count
        self.records, self.rows, self.visible_array, self.buckets_array = pointers
        return 0

    def restore(self, centre, records, rows):
        self.codec.centre[:] = centre
        self.used, self.unverified = len(records), True
        self.install(records, rows)
        raise_if(self.damaged)

    def grow(self, Py_ssize_t capacity):
        self.install(grown(self.records, capacity), grown(self.rows, capacity))

    def stage(self, keys, vectors):
        """Write vectors to vacant slots, which become `hidden`. Nothing may be hidden yet."""
        cdef Py_ssize_t i, count = len(keys)
        cdef const uint64_t *key = <uint64_t *>address(keys)
        cdef const float *vector = <float *>address(vectors)
        staged = np.empty(count, np.uint32)
        cdef Slot *slots = <Slot *>address(staged)
        cdef Probe probe
        with nogil:
            self.codec.open_probe(&probe)
            for i in range(count):
                while bit_at(self.visible, self.first_vacant):
                    if not ~self.visible[self.first_vacant >> 6]:
                        self.first_vacant |= 63
                    self.first_vacant += 1
                slots[i] = self.first_vacant
                self.first_vacant += 1
                self.codec.load(&probe, vector + i * self.codec.dim)
                self.codec.write_row(&probe, slots[i])
                self.codec.write_code(&probe, slots[i])
                record_at(self.layout, slots[i]).key = key[i]
            free(probe.values)
        self.used = max(self.used, <Py_ssize_t>self.first_vacant)
        self.hidden = staged

    def publish(self):
        """Make the hidden slots visible; those that they replace become `hidden`."""
        cdef Slot *slots = <Slot *>address(self.hidden)
        cdef Py_ssize_t i, replaced = 0, count = len(self.hidden)
        cdef Slot *bucket
        cdef Slot old
        with nogil:
            lock_exclusive(&self.lock)
            for i in range(count):
                bucket = self.bucket_of(record_at(self.layout, slots[i]).key)
                old, bucket[0] = bucket[0], slots[i]
                set_shared_bit(self.visible, slots[i])
                if old:
                    clear_shared_bit(self.visible, old)
                    slots[replaced] = old
                    replaced += 1
            self.visible_count += count - replaced
            self.revision += 1
            unlock(&self.lock)
        self.count = self.visible_count
        self.hidden = self.hidden[:replaced]

    def withdraw(self, keys):
        """Make the slots of these keys `hidden`. Nothing may be hidden yet."""
        cdef Py_ssize_t i, found = 0, count = len(keys)
        cdef const uint64_t *key = <uint64_t *>address(keys)
        withdrawn = np.empty(count, np.uint32)
        cdef Slot *slots = <Slot *>address(withdrawn)
        cdef Slot *bucket
        with nogil:
            lock_exclusive(&self.lock)
            for i in range(count):
                bucket = self.bucket_of(key[i])
                if bucket[0]:
                    slots[found] = bucket[0]
                    found += 1
                    clear_shared_bit(self.visible, bucket[0])
                    self.empty_bucket(bucket)
            self.visible_count -= found
            self.revision += 1
            unlock(&self.lock)
        self.count = self.visible_count
        self.hidden = withdrawn[:found]

    def wipe(self):
        """Zero the hidden slots, once the searches that may have reached them have ended."""
        cdef const Slot *slots = <Slot *>address(self.hidden)
        cdef Py_ssize_t i, count = len(self.hidden)
        with nogil:
            lock_exclusive(&self.lock)
            for i in range(count):
                memset(record_at(self.layout, slots[i]), 0, self.layout.record_bytes)
                memset(row_at(self.layout, slots[i]), 0, self.layout.row_bytes)
                self.first_vacant = min(self.first_vacant, slots[i])
            unlock(&self.lock)
        self.hidden = self.hidden[:0]

    def recentre(self, centre):
        """Derive every code again, around a new centre."""
        cdef const float *origin = <float *>address(centre)
        cdef Probe probe
        cdef Py_ssize_t i
        with nogil:
            self.codec.open_probe(&probe)
            lock_exclusive(&self.lock)
            for i in range(self.codec.dim):
                self.codec.origin[i] = origin[i]
            for i in range(self.used):
                if bit_at(self.visible, i):
                    self.codec.write_code(&probe, i)
            unlock(&self.lock)
            free(probe.values)

    def slots_of(self, keys):
        """The slot of each key, or 0."""
        cdef Py_ssize_t count = len(keys)
        cdef const uint64_t *key = <uint64_t *>address(keys)
        found = np.empty(count, np.uint32)
        cdef Slot *slots = <Slot *>address(found)
        with nogil:
            lock_shared(&self.lock)
            self.find(key, count, slots)
            unlock(&self.lock)
        return found

    # The rest is for the writer alone.

    def visible_slots(self):
        bits = np.unpackbits(self.visible_array.view(np.uint8), bitorder="little")
        return np.flatnonzero(bits).astype(np.uint32)

    def keys_at(self, slots):
        cdef const Slot *slot = <Slot *>address(slots)
        keys = np.empty(len(slots), np.uint64)
        cdef uint64_t *key = <uint64_t *>address(keys)
        cdef Py_ssize_t i
        for i in range(len(slots)):
            key[i] = record_at(self.layout, slot[i]).key
        return keys

    def checksums_at(self, slots):
        cdef const Slot *slot = <Slot *>address(slots)
        checksums = np.empty(len(slots), np.uint32)
        cdef uint32_t *checksum = <uint32_t *>address(checksums)
        cdef Py_ssize_t i
        for i in range(len(slots)):
            checksum[i] = record_at(self.layout, slot[i]).checksum
        return checksums

    def vectors_at(self, slots):
        cdef const Slot *slot = <Slot *>address(slots)
        padded = np.empty((len(slots), self.layout.row_dim), np.float32)
        cdef float *out = <float *>address(padded)
        cdef Py_ssize_t i
        for i in range(len(slots)):
            self.codec.kernels.decode(self.layout, slot[i], out + i * self.layout.row_dim)
        return np.ascontiguousarray(padded[:, :self.codec.dim])
