# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# distutils: include_dirs = csrc
# distutils: extra_compile_args = -O3
"""Answering queries: a walk or a scan of the codes proposes candidates, and their rows rank them."""

from libc.math cimport INFINITY, log10f, logf, sqrtf
from libc.stdint cimport uint64_t
from libc.stdlib cimport free
from libc.string cimport memset

from apollia_core.memory.index.codec cimport Probe
from apollia_core.memory.index.graph cimport EXPANDED, Graph, Walk, codes_suit
from apollia_core.memory.index.native cimport (
    Candidate,
    Slot,
    address,
    allocate,
    bit_at,
    bitmap_bytes,
    prefetch_bytes,
    record_at,
)
from apollia_core.memory.index.table cimport Table

from numpy import dtype, empty

cdef object KEY = dtype("uint64"), DISTANCE = dtype("float32")

cdef enum:
    BATCH = 16
    ANCHOR = 10  # Fewer neighbours say too little about how crowded the query's surroundings are.
    SMALL = 2048  # So few matches are always scanned.
    FEW = 128  # So few candidates are ranked without a look at their codes.
    SCANNED_PER_STEP = 64  # A scan passes this many codes in the time of a walk's step.

# A candidate's row is read unless its estimate is out of reach by this many standard deviations.
cdef float WALK_DOUBT = 2.5
cdef float SCAN_DOUBT = 5


cdef struct Best:  # The nearest so far, as a heap with the farthest on top.
    Candidate *heap
    Py_ssize_t size, limit


cdef struct Matches:  # The slots that a search may return.
    const uint64_t *bits
    Py_ssize_t count
    Slot *slots  # Listed when the first scan needs them.
    Candidate *bounds  # Room for a scan.


cdef inline float reach(const Best *best) noexcept nogil:
    return best.heap[0].distance if best.size == best.limit else INFINITY


cdef inline void sink(Best *best, Candidate candidate) noexcept nogil:
    """Replace the top of the heap."""
    cdef Py_ssize_t place = 0, child = 1
    while child < best.size:
        child += child + 1 < best.size and best.heap[child + 1].distance > best.heap[child].distance
        if best.heap[child].distance <= candidate.distance:
            break
        best.heap[place] = best.heap[child]
        place, child = child, 2 * child + 1
    best.heap[place] = candidate


cdef inline void offer(Best *best, float distance, Slot slot) noexcept nogil:
    cdef Py_ssize_t place = best.size
    if place < best.limit:
        best.size += 1
        while place and best.heap[(place - 1) // 2].distance < distance:
            best.heap[place] = best.heap[(place - 1) // 2]
            place = (place - 1) // 2
        best.heap[place] = Candidate(slot, distance)
    elif distance < best.heap[0].distance:
        sink(best, Candidate(slot, distance))


cdef void rank(Table table, Probe *probe, Candidate *bounds, Py_ssize_t count, Best *best) noexcept nogil:
    """Offer every candidate whose lower bound is within reach. It pays to put the likeliest first."""
    cdef Slot slots[BATCH]
    cdef float distances[BATCH]
    cdef Py_ssize_t at = 0
    cdef int i, size
    cdef float limit
    best.size = 0
    while at < count:
        size, limit = 0, reach(best)
        while at < count and size < BATCH:
            slots[size] = bounds[at].slot
            size += bounds[at].distance < limit or limit == INFINITY
            at += 1
        table.measure(probe.values, slots, size, distances)
        for i in range(size):
            offer(best, distances[i], slots[i])


cdef int scan(Table table, Probe *probe, Matches *matches, Best *best) except -1 nogil:
    cdef Py_ssize_t i, at, count = matches.count
    cdef float estimates[BATCH]
    cdef float doubt
    cdef Slot slot
    cdef int size
    if not matches.slots:
        matches.slots = <Slot *>allocate((count + 1) * sizeof(Slot))
        at = 0
        for slot in range(table.capacity):
            matches.slots[at] = slot
            at += bit_at(matches.bits, slot)
    if not matches.bounds:
        matches.bounds = <Candidate *>allocate(count * sizeof(Candidate))
    cdef Candidate *bounds = matches.bounds
    if count <= FEW:
        for i in range(count):
            bounds[i] = Candidate(matches.slots[i], -INFINITY)
    else:
        at, doubt = 0, SCAN_DOUBT * probe.noise
        while at < count:
            size = min(<Py_ssize_t>BATCH, count - at)
            for i in range(at + size, min(at + size + BATCH, count)):
                prefetch_bytes(record_at(table.layout, matches.slots[i]), table.layout.record_bytes)
            table.codec.kernels.estimate(table.layout, &probe.coded, matches.slots + at, size, estimates)
            for i in range(size):
                slot = matches.slots[at + i]
                bounds[at + i] = Candidate(slot, estimates[i] - doubt * record_at(table.layout, slot).error)
            at += size
        bring_forward(bounds, count, best)
    rank(table, probe, bounds, count, best)
    return 0


cdef void bring_forward(Candidate *bounds, Py_ssize_t count, Best *best) noexcept nogil:
    """Move the `best.limit` lowest bounds to the front."""
    cdef Py_ssize_t i, front = 0
    best.size = 0
    for i in range(count):
        offer(best, bounds[i].distance, bounds[i].slot)
    cdef float limit = reach(best)
    for i in range(count):
        if bounds[i].distance <= limit:
            bounds[front], bounds[i] = bounds[i], bounds[front]
            front += 1


cdef void descend(Graph graph, Walk *walk, bint exact, int beam) noexcept nogil:
    cdef int layer
    for layer in range(graph.begin(walk, exact), 0, -1):
        graph.explore(walk, layer, beam)


cdef bint travel(Graph graph, Walk *walk, const Matches *matches, Best *best) noexcept nogil:
    """Walk the graph and rank the matches that it finds. Returns whether they were enough."""
    # Only the narrowest walks come down the upper layers greedily.
    descend(graph, walk, not codes_suit(graph), 1 + walk.most // 256 + walk.least // 20)
    if not finish(graph, walk, matches, best):
        return False
    if walk.size > walk.most // 2:  # So many, all equally far: perhaps this is the wrong cluster.
        descend(graph, walk, walk.exact, walk.most)
        if has_better_start(graph.table, walk, best):
            return finish(graph, walk, matches, best)
    return True


cdef bint has_better_start(Table table, Walk *walk, const Best *best) noexcept nogil:
    cdef Slot start = walk.pool[0].slot & ~EXPANDED if walk.size else 0
    cdef float distance
    cdef Py_ssize_t i
    for i in range(best.size):
        if best.heap[i].slot == start:
            return False
    table.measure(walk.probe.values, &start, 1, &distance)
    return distance < reach(best)


cdef bint finish(Graph graph, Walk *walk, const Matches *matches, Best *best) noexcept nogil:
    """The walk's bottom layer, and the ranking."""
    cdef int i, count = 0
    cdef Slot slot
    cdef float doubt = 0 if walk.exact else WALK_DOUBT * walk.probe.noise
    graph.explore(walk, 0, walk.most)
    for i in range(walk.size):
        slot = walk.pool[i].slot & ~EXPANDED
        walk.pool[count] = Candidate(
            slot, walk.pool[i].distance - doubt * record_at(graph.table.layout, slot).error
        )
        count += bit_at(matches.bits, slot)
    if count < best.limit:
        return False
    rank(graph.table, &walk.probe, walk.pool, count, best)
    if graph.was_misled(walk, best.heap[0]):
        descend(graph, walk, True, walk.least)
        return finish(graph, walk, matches, best)
    return True


cdef int match_keys(Table table, const uint64_t *keys, Py_ssize_t count, Matches *matches) except -1 nogil:
    cdef uint64_t *bits = <uint64_t *>allocate(bitmap_bytes(table.capacity))
    memset(bits, 0, bitmap_bytes(table.capacity))
    matches.bits, matches.count = bits, 0
    matches.slots = <Slot *>allocate(count * sizeof(Slot))
    table.find(keys, count, matches.slots)
    cdef Py_ssize_t i
    cdef Slot slot
    for i in range(count):
        slot = matches.slots[i]
        if slot and not bit_at(bits, slot):
            bits[slot >> 6] |= 1ULL << (slot & 63)
            matches.slots[matches.count] = slot
            matches.count += 1
    return 0


cdef bint plan(Walk *walk, Table table, Py_ssize_t k, double ef, Py_ssize_t matches) noexcept nogil:
    """Set the walk's limits. Returns false if a scan is cheaper.

    The walk stops by distance, not after `ef` candidates, so easy queries end early and hard ones go
    on. The factors were tuned on sentence embeddings, where the pool then holds about `ef`.
    """
    cdef double dilution = <double>table.count / matches
    cdef double anchor = max(k, <Py_ssize_t>ANCHOR)
    cdef double least
    if ef:
        ef = max(ef, anchor)
        least = anchor + 0.15 * (ef - anchor)
    else:  # The default has a high floor, for data on which every query is equally hard.
        ef, least = 2.5 * anchor, anchor * max(4.0, 0.9 * log10f(table.count))
    walk.most = 0
    if matches <= SMALL or matches <= SCANNED_PER_STEP * ef * dilution:
        return False
    walk.anchor = <int>(anchor * dilution)
    walk.least = <int>(least * dilution)
    walk.most = <int>(12 * ef * dilution)
    # Shorter codes are noisier, and need a wider margin.
    walk.slack = 0.09 * logf(ef / anchor) * sqrtf(max(1.0, 384.0 / table.layout.code_dim))
    walk.extra_slack = 2 * walk.slack / walk.most
    return True


cdef void report(Table table, Best *best, Py_ssize_t k, uint64_t *keys, float *distances) noexcept nogil:
    cdef Candidate farthest
    while best.size:
        farthest = best.heap[0]
        best.size -= 1
        sink(best, best.heap[best.size])
        if best.size >= k:
            continue
        keys[best.size] = record_at(table.layout, farthest.slot).key
        if table.codec.cosine:
            farthest.distance = min(farthest.distance / 2, <float>2)
        distances[best.size] = farthest.distance + table.layout.inner_product


def nearest(Graph graph not None, queries, double wanted, double ef, allow):
    """The nearest to a contiguous float32 vector or matrix of the right width; ef 0 is the default."""
    cdef Table table = graph.table
    cdef bint single = queries.ndim == 1, filtered = allow is not None, walking
    cdef Py_ssize_t i, count = 1 if single else len(queries)
    cdef const float *vectors = <float *>address(queries)
    table.codec.check(vectors, count)
    cdef const uint64_t *allowed = <uint64_t *>address(allow) if filtered else NULL
    cdef Py_ssize_t allowed_count = len(allow) if filtered else 0
    cdef Py_ssize_t k = <Py_ssize_t>min(wanted, table.count, allowed_count if filtered else table.count)
    shape = <object>k if single else (<object>count, <object>k)
    keys, distances = empty(shape, KEY), empty(shape, DISTANCE)
    cdef uint64_t *key_rows = <uint64_t *>address(keys)
    cdef float *distance_rows = <float *>address(distances)
    cdef Walk walk
    cdef Best best = Best(NULL, 0, 0)
    cdef Matches matches = Matches(NULL, 0, NULL, NULL)
    walk.visited, walk.pool, walk.probe.values = NULL, NULL, NULL
    with nogil:
        table.lock_shared()
        try:
            if filtered:
                match_keys(table, allowed, allowed_count, &matches)
            else:
                matches.bits, matches.count = table.visible, table.count
            best.limit = min(max(k, <Py_ssize_t>ANCHOR), matches.count)
            if best.limit and k:
                best.heap = <Candidate *>allocate(best.limit * sizeof(Candidate))
                walking = plan(&walk, table, k, ef, matches.count)
                graph.open_walk(&walk)
                for i in range(count):
                    table.codec.load(&walk.probe, vectors + i * table.codec.dim)
                    if matches.count > FEW:
                        table.codec.code_query(&walk.probe)
                    if not (walking and travel(graph, &walk, &matches, &best)):
                        scan(table, &walk.probe, &matches, &best)
                    report(table, &best, k, key_rows + i * k, distance_rows + i * k)
        finally:
            table.unlock()
            graph.close_walk(&walk)
            free(best.heap)
            free(matches.slots)
            free(matches.bounds)
            if filtered:
                free(<void *>matches.bits)
    table.raise_if_damaged()
    if best.limit < k:
        return keys[..., :best.limit].copy(), distances[..., :best.limit].copy()
    return keys, distances
