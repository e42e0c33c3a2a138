# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# distutils: include_dirs = csrc
# distutils: extra_compile_args = -O3
"""Linking slots into the graph, and taking them out.

Links go one way. Those into a leaving slot are looked for within two hops of it; the few that are
missed are harmless, and go when their owner's list is next rewritten. Copies of one vector form a
chain, two links each, so that they cannot fill each other's lists.
"""

cimport cython
from libc.math cimport INFINITY
from libc.string cimport memset

from apollia_core.memory.index.graph cimport (
    BASE_DEGREE,
    EXPANDED,
    Graph,
    Walk,
    codes_suit,
    degree_of,
    first_visit,
    links_of,
)
from apollia_core.memory.index.native cimport (
    Candidate,
    RecordHeader,
    Slot,
    VectorKernels,
    VectorLayout,
    address,
    bit_at,
    bitmap_bytes,
    clear_shared_bit,
    load_slot,
    lock_shared,
    prefetch_bytes,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
    record_at,
    set_shared_bit,
    store_slot,
    unlock,
)

cdef enum:
    STRIPES = 256
    MOST_CANDIDATES = 200
    MOST_SOURCES = 128  # Links into a leaving slot that get a replacement.
    COPY_LINKS = 2
    UPPER_BEAM = 8

# A candidate is left out when a picked link is nearer to it than the owner is, by this factor.
cdef float RELAXATION = 1.05


cdef inline void sort(Candidate *candidates, int count) noexcept nogil:
    cdef Candidate moving
    cdef int i, place
    for i in range(1, count):
        moving, place = candidates[i], i
        while place and candidates[place - 1].distance > moving.distance:
            candidates[place] = candidates[place - 1]
            place -= 1
        candidates[place] = moving


cdef inline bint contains(const Slot *slots, int count, Slot slot) noexcept nogil:
    cdef int i
    for i in range(count):
        if load_slot(slots + i) == slot:
            return True
    return False


@cython.final
cdef class Linker:
    """`link` and `unlink` may each run on many threads at once, but not beside each other."""

    cdef Graph graph
    cdef const VectorLayout *layout
    cdef const VectorKernels *kernels
    cdef pthread_mutex_t stripes[STRIPES]  # A list is rewritten under its owner's stripe.
    cdef pthread_mutex_t entry_lock, chain_lock

    def __init__(self, Graph graph not None):
        self.graph, self.layout, self.kernels = graph, graph.table.layout, graph.table.codec.kernels
        cdef int i
        for i in range(STRIPES):
            pthread_mutex_init(&self.stripes[i], NULL)
        pthread_mutex_init(&self.entry_lock, NULL)
        pthread_mutex_init(&self.chain_lock, NULL)

    def link(self, slots):
        self.each(slots, True)

    def unlink(self, slots):
        self.each(slots, False)

    def move_entry(self):
        """Make sure that the entry point is not among the hidden slots, which are about to leave."""
        cdef Slot slot, best = 0
        cdef int best_level = -1
        if bit_at(self.graph.table.visible, self.graph.entry):
            return
        for slot in range(self.graph.table.used):
            if bit_at(self.graph.table.visible, slot) and self.graph.level(slot) > best_level:
                best, best_level = slot, self.graph.level(slot)
        store_slot(&self.graph.entry, best)

    cdef int each(self, slots, bint joining) except -1:
        cdef const Slot *slot = <Slot *>address(slots)
        cdef Py_ssize_t i, count = len(slots)
        cdef Walk walk
        walk.anchor, walk.least, walk.most = 10, 80, MOST_CANDIDATES
        walk.slack, walk.extra_slack = 0.2, 0
        with nogil:
            lock_shared(&self.graph.table.lock)
            try:
                self.graph.open_walk(&walk)
                for i in range(count):
                    if joining:
                        self.join(&walk, slot[i])
                    else:
                        self.leave(&walk, slot[i])
            finally:
                self.graph.close_walk(&walk)
                unlock(&self.graph.table.lock)
        return 0

    cdef bint are_copies(self, Slot a, Slot b) noexcept nogil:
        cdef const RecordHeader *first = record_at(self.layout, a)
        cdef const RecordHeader *second = record_at(self.layout, b)
        return first.checksum == second.checksum and first.step == second.step

    cdef int read_links(self, Slot owner, int layer, Slot *out) noexcept nogil:
        """The owner's links to open slots."""
        cdef const Slot *links = links_of(self.graph, owner, layer)
        cdef int i, count = 0
        for i in range(degree_of(layer)):
            out[count] = load_slot(links + i)
            count += not bit_at(self.graph.closed, out[count])
        return count

    cdef void write_links(self, Slot owner, int layer, const Slot *slots, int count) noexcept nogil:
        cdef Slot *links = links_of(self.graph, owner, layer)
        cdef int i
        for i in range(degree_of(layer)):
            store_slot(links + i, slots[i] if i < count else 0)

    cdef void rank(self, const float *vector, const Slot *slots, int count, Candidate *out) noexcept nogil:
        cdef float distances[MOST_CANDIDATES]
        cdef int i
        self.graph.table.measure(vector, slots, count, distances)
        for i in range(count):
            out[i].distance, out[i].slot = distances[i], slots[i]
        sort(out, count)

    cdef int choose(
        self, Slot owner, const Candidate *ranked, int count, int limit, float *spare, Slot *chosen
    ) noexcept nogil:
        """Pick up to `limit` links, nearest first, leaving out those that a picked one leads to."""
        cdef Slot slots[MOST_CANDIDATES]
        cdef float from_owner[MOST_CANDIDATES]
        cdef float from_picked[MOST_CANDIDATES]
        cdef float relaxation = 1 if self.layout.inner_product else RELAXATION
        cdef int i, kept, left = 0, picked = 0
        for i in range(count):
            if not self.are_copies(owner, ranked[i].slot):
                slots[left], from_owner[left] = ranked[i].slot, ranked[i].distance
                left += 1
            elif picked < COPY_LINKS:
                chosen[picked] = ranked[i].slot
                picked += 1
        while left:
            chosen[picked] = slots[0]
            picked += 1
            if picked == limit:
                break
            self.kernels.decode(self.layout, slots[0], spare)
            self.kernels.measure(self.layout, spare, slots + 1, left - 1, from_picked + 1)
            kept = 0
            for i in range(1, left):
                slots[kept], from_owner[kept] = slots[i], from_owner[i]
                kept += relaxation * from_picked[i] >= from_owner[i]
            left = kept
        return picked

    cdef void connect(self, Slot owner, Slot target, int layer, float *spare, Slot instead_of) noexcept nogil:
        cdef Slot slots[BASE_DEGREE + 1]
        cdef Candidate ranked[BASE_DEGREE + 1]
        cdef int i, count, degree = degree_of(layer)
        pthread_mutex_lock(&self.stripes[owner % STRIPES])
        count = self.read_links(owner, layer, slots)
        if not contains(slots, count, target):
            i = 0
            while i < count and slots[i] != instead_of:
                i += 1
            slots[i] = target
            count += i == count
            if count > degree:
                self.kernels.decode(self.layout, owner, spare)
                self.rank(spare, slots, count, ranked)
                # Leaving room spares the next few links this work.
                count = self.choose(owner, ranked, count, degree * 7 // 8, spare, slots)
            self.write_links(owner, layer, slots, count)
        pthread_mutex_unlock(&self.stripes[owner % STRIPES])

    cdef bint find_links(self, Walk *walk, Slot slot, bint exact) noexcept nogil:
        """Write the slot's own lists. Returns false if the codes were too coarse for that."""
        cdef Slot slots[MOST_CANDIDATES]
        cdef Candidate ranked[MOST_CANDIDATES]
        cdef int i, count, layer, level = self.graph.level(slot)
        for layer in range(self.graph.begin(walk, exact), -1, -1):
            self.graph.explore(walk, layer, walk.most if layer <= level else UPPER_BEAM)
            if layer > level:
                continue
            count = walk.size
            for i in range(count):
                slots[i] = walk.pool[i].slot & ~EXPANDED
            self.rank(walk.probe.values, slots, count, ranked)
            if count >= walk.anchor and self.graph.was_misled(walk, ranked[walk.anchor - 1]):
                return False
            count = self.choose(slot, ranked, count, degree_of(layer) * 3 // 4, walk.probe.spare, slots)
            self.write_links(slot, layer, slots, count)
        return True

    cdef void join(self, Walk *walk, Slot slot) noexcept nogil:
        cdef Slot slots[BASE_DEGREE]
        cdef int i, count, layer, level = self.graph.level(slot)
        # A slot that opens a new layer keeps the others waiting, lest two open it unaware of each other.
        pthread_mutex_lock(&self.entry_lock)
        cdef bint highest = not self.graph.entry or level > self.graph.level(self.graph.entry)
        if not highest:
            pthread_mutex_unlock(&self.entry_lock)
        self.graph.table.codec.recall(&walk.probe, slot)
        self.graph.table.codec.code_query(&walk.probe)
        if not (codes_suit(self.graph) and self.find_links(walk, slot, False)):
            self.find_links(walk, slot, True)
        clear_shared_bit(self.graph.closed, slot)
        for layer in range(level + 1):
            count = self.read_links(slot, layer, slots)
            if count and self.are_copies(slot, slots[0]):
                self.join_chain(slot, slots, count, layer, walk.probe.spare)
            else:
                for i in range(count):
                    self.connect(slots[i], slot, layer, walk.probe.spare, 0)
        if highest:
            store_slot(&self.graph.entry, slot)
            pthread_mutex_unlock(&self.entry_lock)

    cdef void join_chain(self, Slot slot, Slot *links, int count, int layer, float *spare) noexcept nogil:
        """Step in between the copy `links[0]` and the next one, if it has a next."""
        cdef Slot others[BASE_DEGREE]
        cdef Slot previous = links[0], following = 0, stray = 0
        cdef int i
        pthread_mutex_lock(&self.chain_lock)
        for i in range(self.read_links(previous, layer, others)):
            if others[i] != slot and self.are_copies(slot, others[i]):
                following = others[i]
        if following:
            if count > 1 and self.are_copies(slot, links[1]):
                stray = links[1]
            self.connect(slot, following, layer, spare, stray)
            self.connect(following, slot, layer, spare, previous)
        self.connect(previous, slot, layer, spare, following)
        pthread_mutex_unlock(&self.chain_lock)

    cdef int find_sources(
        self, Walk *walk, Slot slot, int layer, const Slot *targets, int target_count, Slot *sources
    ) noexcept nogil:
        """The slots within two hops that link to this one."""
        cdef Slot nearby[BASE_DEGREE * (BASE_DEGREE + 1)]
        cdef Slot links[BASE_DEGREE + 1]
        cdef int i, j, count, found = 0, total = 0, degree = degree_of(layer)
        memset(walk.visited, 0, bitmap_bytes(self.graph.capacity))
        for i in range(target_count):
            count = self.read_links(targets[i], layer, links)
            links[count] = targets[i]
            for j in range(count + 1):
                if first_visit(walk.visited, links[j]):
                    prefetch_bytes(links_of(self.graph, links[j], layer), degree * sizeof(Slot))
                    nearby[total] = links[j]
                    total += 1
        for i in range(total):
            if found < MOST_SOURCES and contains(links_of(self.graph, nearby[i], layer), degree, slot):
                sources[found] = nearby[i]
                found += 1
        return found

    cdef void leave(self, Walk *walk, Slot slot) noexcept nogil:
        set_shared_bit(self.graph.closed, slot)
        cdef int layer
        for layer in range(self.graph.level(slot) + 1):
            self.bridge(walk, slot, layer)
            pthread_mutex_lock(&self.stripes[slot % STRIPES])
            self.write_links(slot, layer, NULL, 0)
            pthread_mutex_unlock(&self.stripes[slot % STRIPES])

    cdef void bridge(self, Walk *walk, Slot slot, int layer) noexcept nogil:
        """Give each source of a leaving slot its nearest new target, and each target its nearest source."""
        cdef Slot sources[MOST_SOURCES]
        cdef Slot targets[BASE_DEGREE]
        cdef Slot links[BASE_DEGREE]
        cdef Slot best_source[BASE_DEGREE]
        cdef float best_distance[BASE_DEGREE]
        cdef float distances[BASE_DEGREE]
        cdef float *spare = walk.probe.spare
        cdef int i, j, nearest, link_count
        cdef int target_count = self.read_links(slot, layer, targets)
        for j in range(target_count):
            best_source[j], best_distance[j] = 0, INFINITY
        for i in range(self.find_sources(walk, slot, layer, targets, target_count, sources)):
            self.kernels.decode(self.layout, sources[i], spare)
            self.kernels.measure(self.layout, spare, targets, target_count, distances)
            link_count = self.read_links(sources[i], layer, links)
            nearest = -1
            for j in range(target_count):
                if targets[j] == sources[i] or contains(links, link_count, targets[j]):
                    continue
                if nearest < 0 or distances[j] < distances[nearest]:
                    nearest = j
                if distances[j] < best_distance[j]:
                    best_source[j], best_distance[j] = sources[i], distances[j]
            if nearest >= 0:
                self.connect(sources[i], targets[nearest], layer, spare, 0)
        for j in range(target_count):
            if best_source[j]:
                self.connect(best_source[j], targets[j], layer, spare, 0)
