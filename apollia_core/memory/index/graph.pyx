# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# distutils: include_dirs = csrc
# distutils: extra_compile_args = -O3
"""The layers of links, and the walk over them.

A slot's level follows from its number, so each layer is one array that can be mapped from a file,
and a stale link leads at worst to a closed slot or to a stranger of the right level. That is why
walks can read links with no lock while a writer changes them.
"""

cimport cython
from libc.math cimport INFINITY, sqrtf
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memmove, memset

from apollia_core.memory.index.native cimport (
    BATCH_SLOTS,
    Candidate,
    RecordHeader,
    Slot,
    Slots,
    VectorKernels,
    VectorLayout,
    address,
    allocate,
    bit_at,
    bitmap_bytes,
    load_slot,
    lock_exclusive,
    lowest_bit,
    prefetch_bytes,
    record_at,
    scramble,
    unlock,
)
from apollia_core.memory.index.table cimport Table

import numpy as np

from apollia_core.errors import CorruptFile
from apollia_core.memory.index.arrays import aligned_zeros, grown

MOST_LANDMARKS = BATCH_SLOTS


def layer_shapes(Py_ssize_t slots):
    return [(((slots - 1) >> (LAYER_BITS * layer)) + 1, degree_of(layer)) for layer in range(LAYERS)]


cdef inline float separation(Walk *walk, const VectorLayout *layout, Candidate candidate) noexcept nogil:
    """The distance, shifted so that it is 0 for a perfect match."""
    if layout.inner_product:
        candidate.distance += walk.probe.length * record_at(layout, candidate.slot & ~EXPANDED).length
    return max(candidate.distance, <float>0)


cdef inline int gather(Graph graph, Walk *walk, Slot slot, int layer, Slot *fresh) noexcept nogil:
    """Collect the slot's unvisited links, and mark them."""
    cdef Slot links[BASE_DEGREE]
    cdef uint64_t *visited = walk.visited
    cdef size_t count = 0
    cdef uint32_t bits = graph.table.codec.kernels.unvisited(
        links_of(graph, slot, layer), degree_of(layer), visited, links
    )
    while bits:
        slot = links[lowest_bit(bits)]
        bits &= bits - 1
        if first_visit(visited, slot):  # A list that is being rewritten may hold a slot twice.
            fresh[count] = slot
            count += 1
    return count


cdef inline void narrow(Walk *walk, const VectorLayout *layout) noexcept nogil:
    """Bring the horizon in, and drop what now lies beyond it."""
    if walk.size < walk.least:
        return
    cdef Candidate *pool = walk.pool
    cdef Candidate anchor = pool[walk.anchor - 1]
    cdef float slack = walk.slack + walk.extra_slack * walk.size
    cdef float horizon = anchor.distance + slack * separation(walk, layout, anchor)
    horizon = max(horizon, pool[walk.least - 1].distance)
    if walk.size >= walk.most:
        walk.size = walk.most
        horizon = min(horizon, pool[walk.most - 1].distance)
    while walk.size > walk.least and pool[walk.size - 1].distance > horizon:
        walk.size -= 1
    walk.horizon = horizon


cdef inline int admit(Graph graph, Walk *walk, Slots now, Slots coming, int cursor) noexcept nogil:
    """Score slots and pool the near ones. Returns `cursor`, the first unexpanded place, updated."""
    cdef const VectorKernels *kernels = graph.table.codec.kernels
    cdef Candidate *pool = walk.pool
    cdef float distances[BASE_DEGREE]
    cdef int i, place
    cdef Slot likely
    cdef const Slot *slots = now.slots
    cdef uint32_t near = 0
    if walk.exact:
        graph.table.measure(walk.probe.values, slots, now.count, distances)
        for i in range(now.count):
            near |= <uint32_t>(distances[i] < walk.horizon) << i
    else:
        near = kernels.estimate(graph.table.layout, &walk.probe.coded, now, coming, walk.horizon, distances)
    if not near:
        return cursor
    while near:
        i = lowest_bit(near)
        near &= near - 1
        place = kernels.insert(pool, walk.size, Candidate(slots[i], distances[i]))
        if pool[max(place - walk.anchor, 0)].distance == distances[i] and place >= walk.anchor:
            # More copies of one vector than were asked for would only crowd others out.
            memmove(pool + place, pool + place + 1, (walk.size - place) * sizeof(Candidate))
            continue
        walk.size += 1
        cursor = min(cursor, place)
        # The likely next step gets its links fetched. Slot 0 stands in for the rest, to spare a branch.
        likely = slots[i] & -<Slot>(place == cursor)
        prefetch_bytes(links_of(graph, likely, 0), BASE_DEGREE * sizeof(Slot))
    narrow(walk, graph.table.layout)
    return cursor


cdef void jump(Graph graph, Walk *walk, const Slot *slots, int count) noexcept nogil:
    """Visit slots that no link led to."""
    cdef Slot fresh[BATCH_SLOTS]
    cdef int i, size = 0
    memset(fresh, 0, sizeof(fresh))
    for i in range(count):
        fresh[size] = slots[i]
        size += first_visit(walk.visited, slots[i])
    admit(graph, walk, Slots(&fresh[0], size), Slots(&fresh[0], 0), 0)


@cython.final
cdef class Graph:
    def __init__(self, Table table not None):
        self.table = table
        self.install([aligned_zeros(shape, np.uint32) for shape in layer_shapes(1)], 1)

    @property
    def nbytes(self):
        return self.closed_array.nbytes + sum([layer.nbytes for layer in self.layers])

    cdef int install(self, list layers, Py_ssize_t capacity) except -1:
        """Switch to these arrays, in which exactly the visible slots are linked."""
        closed_array = ~grown(self.table.visible_array, capacity // 64 + 1)
        cdef uint64_t *closed = <uint64_t *>address(closed_array)
        cdef Slot *links[LAYERS]
        cdef int layer
        for layer in range(LAYERS):
            links[layer] = <Slot *>address(layers[layer])
        with nogil:
            lock_exclusive(&self.table.lock)
            memcpy(self.links, links, sizeof(links))
            self.closed, self.capacity = closed, capacity
            unlock(&self.table.lock)
        self.layers, self.closed_array = layers, closed_array
        return 0

    def restore(self, list layers, Slot entry):
        """Take the links of a restored table, refusing any that would lead a walk out of bounds."""
        if max([entry] + [layer.max() for layer in layers]) >= self.table.used:
            raise CorruptFile("the index file is damaged: a link points past the last vector")
        if not (bit_at(self.table.visible, entry) if entry else self.table.count == 0):
            raise CorruptFile("the index file is damaged: its entry point is not a vector")
        self.install(layers, self.table.used)
        self.entry = entry

    def grow(self, Py_ssize_t capacity):
        shapes = layer_shapes(capacity)
        self.install([grown(layer, shape[0]) for layer, shape in zip(self.layers, shapes)], capacity)
        self.table.grow(capacity)

    def set_default_ef(self, Py_ssize_t ef):
        with nogil:
            lock_exclusive(&self.table.lock)
            self.default_ef = ef
            unlock(&self.table.lock)

    def set_landmarks(self, slots):
        """Have every search look at the first few of these. One that later leaves does no harm."""
        cdef const Slot *first = <Slot *>address(slots)
        cdef int count = min(len(slots), BATCH_SLOTS)
        with nogil:
            lock_exclusive(&self.table.lock)
            memcpy(self.landmarks, first, count * sizeof(Slot))
            self.landmark_count = count
            unlock(&self.table.lock)

    cdef int level(self, Slot slot) noexcept nogil:
        # Each run of 32 promotes one member, picked by a hash so that periodic data has no say.
        cdef int level = 0
        while level < LAYERS - 1:
            if (slot & 31) != scramble((slot >> LAYER_BITS) * <uint64_t>LAYERS + level) >> (64 - LAYER_BITS):
                break
            slot >>= LAYER_BITS
            level += 1
        return level

    cdef int open_walk(self, Walk *walk) except -1 nogil:
        """Allocate for a walk whose limits are set. Even if this fails, call `close_walk`."""
        walk.visited, walk.pool, walk.probe.values = NULL, NULL, NULL
        walk.visited = <uint64_t *>allocate(bitmap_bytes(self.capacity))
        walk.pool = <Candidate *>allocate((<size_t>walk.most + BASE_DEGREE + 4) * sizeof(Candidate))
        return self.table.codec.open_probe(&walk.probe)

    cdef void close_walk(self, Walk *walk) noexcept nogil:
        free(walk.visited)
        free(walk.pool)
        free(walk.probe.values)

    cdef int begin(self, Walk *walk, bint exact) noexcept nogil:
        """Start at the entry point, and return its level."""
        cdef Slot entry = load_slot(&self.entry)
        memcpy(walk.visited, self.closed, bitmap_bytes(self.capacity))
        walk.exact, walk.size, walk.horizon = exact, 0, INFINITY
        jump(self, walk, &entry, 1)
        return self.level(entry)

    cdef void visit_landmarks(self, Walk *walk) noexcept nogil:
        if self.landmark_count:
            jump(self, walk, self.landmarks, self.landmark_count)

    cdef void explore(self, Walk *walk, int layer, int beam) noexcept nogil:
        """Follow the layer's links until the pool's first `beam` entries have all been expanded.

        The pool carries over from the layer above, so nothing is scored twice.
        """
        cdef Candidate *pool = walk.pool
        cdef Slot buffers[2][BATCH_SLOTS]
        cdef Slot *fresh = buffers[0]
        cdef Slot *waiting = buffers[1]
        cdef int i, fresh_count, waiting_count = 0, cursor = 0
        memset(buffers, 0, sizeof(buffers))
        for i in range(walk.size):
            pool[i].slot &= ~EXPANDED
        while True:
            fresh_count = 0
            if cursor < min(walk.size, beam):
                fresh_count = gather(self, walk, pool[cursor].slot, layer, fresh)
                pool[cursor].slot |= EXPANDED
                while cursor < walk.size and pool[cursor].slot & EXPANDED:
                    cursor += 1
                if cursor < walk.size:
                    prefetch_bytes(links_of(self, pool[cursor].slot, layer), BASE_DEGREE * sizeof(Slot))
            elif not waiting_count:
                return
            # Scoring runs one expansion behind, which gives memory the time to answer.
            cursor = admit(self, walk, Slots(waiting, waiting_count), Slots(fresh, fresh_count), cursor)
            fresh, waiting, waiting_count = waiting, fresh, fresh_count

    cdef bint was_misled(self, Walk *walk, Candidate anchor) noexcept nogil:
        """Whether the codes' noise could have pushed true neighbours over the horizon.

        `anchor` is the `anchor`th nearest found, with its exact distance. This happens in clusters
        that are tight for their distance from the centre; the walk must then be done again on rows.
        """
        if walk.exact:
            return False
        cdef const RecordHeader *header = record_at(self.table.layout, anchor.slot)
        cdef float apart = separation(walk, self.table.layout, anchor)
        cdef float noise = walk.probe.noise
        if not self.table.layout.inner_product:
            noise = min(noise, 2 * sqrtf(apart))  # Only the query's offset from the vector meets the error.
        noise *= header.error
        if noise > apart / 8:
            return True
        # The horizon was set from estimates. Has it ended up both close in and well short of its aim?
        cdef float margin = walk.horizon - anchor.distance
        return margin < 1.5 * noise and margin < walk.slack * apart - 1.5 * noise
