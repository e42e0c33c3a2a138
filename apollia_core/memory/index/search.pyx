# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# distutils: include_dirs = csrc
# distutils: extra_compile_args = -O3
"""Answering queries: a walk or a scan of the codes proposes candidates, and their rows rank them."""

cimport cython
from libc.math cimport INFINITY, log10f, logf, sqrtf
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free

from apollia_core.memory.index.codec cimport Probe
from apollia_core.memory.index.graph cimport EXPANDED, Graph, Walk, codes_suit
from apollia_core.memory.index.matches cimport Filter, Filters, Matches, list_slots
from apollia_core.memory.index.native cimport (
    BATCH_SLOTS,
    Candidate,
    CodedQuery,
    Slot,
    Slots,
    allocate,
    bit_at,
    init_lock,
    lock_exclusive,
    lock_shared,
    lowest_bit,
    record_at,
    unlock,
)
from apollia_core.memory.index.table cimport Table, raise_if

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
    cdef Py_ssize_t i, count = matches.count
    if not matches.slots:
        list_slots(matches, table.capacity)
    cdef Candidate *bounds = <Candidate *>allocate(count * sizeof(Candidate))
    if count <= FEW:
        for i in range(count):
            bounds[i] = Candidate(matches.slots[i], -INFINITY)
    else:
        count = shortlist(table, probe, matches, bounds, best)
        bring_forward(bounds, count, best)
    rank(table, probe, bounds, count, best)
    free(bounds)
    return 0


cdef Py_ssize_t shortlist(
    Table table, Probe *probe, const Matches *matches, Candidate *bounds, Best *best
) noexcept nogil:
    """The matches whose lower bound is under the `best.limit`th upper bound so far. Returns how many."""
    cdef CodedQuery query = probe.coded
    cdef Slots now = Slots(matches.slots, 0), coming = now
    cdef float lower[BATCH_SLOTS]
    cdef Py_ssize_t i, kept = 0, left = matches.count
    cdef uint32_t near
    cdef float margin
    query.doubt, best.size = SCAN_DOUBT * probe.noise, 0
    while left or coming.count:
        now = coming
        coming = Slots(now.slots + now.count, min(<Py_ssize_t>BATCH_SLOTS, left))
        left -= coming.count
        near = table.codec.kernels.estimate(table.layout, &query, now, coming, reach(best), lower)
        while near:
            i = lowest_bit(near)
            near &= near - 1
            bounds[kept] = Candidate(now.slots[i], lower[i])
            kept += 1
            margin = query.doubt * record_at(table.layout, now.slots[i]).error
            offer(best, lower[i] + 2 * margin, now.slots[i])
    return kept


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
    graph.visit_landmarks(walk)
    graph.explore(walk, 0, walk.most)
    for i in range(walk.size):
        slot = walk.pool[i].slot & ~EXPANDED
        walk.pool[count] = Candidate(
            slot, walk.pool[i].distance - doubt * record_at(graph.table.layout, slot).error
        )
        count += bit_at(matches.bits, slot)
        # A filter that shuns the query's surroundings leaves its matches where the walk was not thorough.
        if i == walk.anchor + walk.anchor // 2 and count < best.limit:
            break
    if count < best.limit:
        return False
    rank(graph.table, &walk.probe, walk.pool, count, best)
    if graph.was_misled(walk, best.heap[0]):
        descend(graph, walk, True, walk.least)
        return finish(graph, walk, matches, best)
    return True


cdef bint plan(
    Walk *walk, Graph graph, Py_ssize_t k, double ef, Py_ssize_t matches, double dilution
) noexcept nogil:
    """Set the limits of a walk that passes `dilution` slots for each match. False if a scan is cheaper.

    The walk stops by distance, not after `ef` candidates, so easy queries end early and hard ones go
    on. The factors were tuned on sentence embeddings, where the pool then holds about `ef`.
    """
    cdef double anchor = max(k, <Py_ssize_t>ANCHOR)
    cdef double least = 0
    if not ef:  # The default has a high floor, for data on which every query is equally hard.
        ef = anchor * max(2.5, <double>graph.default_ef / <int>ANCHOR)
        least = anchor * max(4.0, 0.9 * log10f(graph.table.visible_count))
    ef = max(ef, anchor)
    least = max(least, anchor + 0.15 * (ef - anchor))
    walk.most = 0
    if matches <= SMALL or matches <= SCANNED_PER_STEP * ef * dilution:
        return False
    walk.anchor = <int>(anchor * dilution)
    walk.least = <int>(least * dilution)
    walk.most = <int>(12 * ef * dilution)
    # Shorter codes are noisier, and need a wider margin.
    walk.slack = 0.09 * logf(ef / anchor) * sqrtf(max(1.0, 384.0 / graph.table.layout.code_dim))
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


cdef int find_nearest(
    Graph graph, const float *query, Py_ssize_t ef, Matches *matches, Best *best
) except -1 nogil:
    """Walk ever wider until enough matches are found, or until a scan is cheaper."""
    cdef double dilution = <double>graph.table.visible_count / matches.count
    cdef Walk walk
    cdef bint walking
    while True:
        walking = plan(&walk, graph, best.limit, ef, matches.count, dilution)
        try:
            graph.open_walk(&walk)
            graph.table.codec.load(&walk.probe, query)
            if matches.count > FEW:
                graph.table.codec.code_query(&walk.probe)
            if not walking:
                return scan(graph.table, &walk.probe, matches, best)
            if travel(graph, &walk, matches, best):
                return 0
        finally:
            graph.close_walk(&walk)
        dilution *= 4


cdef Py_ssize_t answer_among(Graph graph, Matches *matches, const Request *request) except -1 nogil:
    cdef Py_ssize_t i, k = min(request.k, matches.count)
    if not k:
        return 0
    cdef Best best = Best(NULL, 0, min(max(k, <Py_ssize_t>ANCHOR), matches.count))
    best.heap = <Candidate *>allocate(best.limit * sizeof(Candidate))
    try:
        for i in range(request.count):
            find_nearest(graph, request.queries + i * graph.table.codec.dim, request.ef, matches, &best)
            report(graph.table, &best, k, request.keys + i * request.k, request.distances + i * request.k)
    finally:
        free(best.heap)
    return k


cdef Py_ssize_t answer_from(Graph graph, Filters filters, const Request *request) except -1 nogil:
    cdef Matches everything = Matches(graph.table.visible, graph.table.visible_count, NULL)
    cdef Filter *allowed = NULL
    try:
        if request.allow:
            allowed = filters.take(graph.table, request.allow, request.allow_count)
        return answer_among(graph, &allowed.matches if allowed else &everything, request)
    finally:
        if allowed:
            filters.keep(allowed)
        free(everything.slots)


@cython.final
cdef class Searcher:
    """Searches whichever graph the index has at the time."""

    def __init__(self, Graph graph not None):
        init_lock(&self.lock)
        self.codec, self.filters = graph.table.codec, Filters()
        self.switch_to(graph)

    cdef int switch_to(self, Graph graph) except -1:
        with nogil:
            lock_exclusive(&self.lock)
            self.borrowed = <void *>graph
            self.filters.keep(NULL)
            unlock(&self.lock)
        self.graph = graph
        return 0

    cdef Py_ssize_t answer(self, const Request *request) except -1 nogil:
        # Raising takes the GIL, which a thread that waits for a lock may hold: check before and after.
        self.codec.check(request.queries, request.count)
        cdef Py_ssize_t found
        cdef bint damaged
        lock_shared(&self.lock)
        lock_shared(&(<Graph>self.borrowed).table.lock)
        try:
            found = answer_from(<Graph>self.borrowed, self.filters, request)
            damaged = (<Graph>self.borrowed).table.damaged
        finally:
            unlock(&(<Graph>self.borrowed).table.lock)
            unlock(&self.lock)
        raise_if(damaged)
        return found
