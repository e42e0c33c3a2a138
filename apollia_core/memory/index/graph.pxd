cimport cython
from libc.stdint cimport uint64_t

from apollia_core.memory.index.codec cimport Probe
from apollia_core.memory.index.native cimport BATCH_SLOTS, Candidate, Slot
from apollia_core.memory.index.table cimport Table

cdef enum:
    LAYERS = 6
    LAYER_BITS = 5  # One slot in 32 of each layer is in the next.
    BASE_DEGREE = 32
    UPPER_DEGREE = 16
    EXPANDED = 0x80000000  # Marks a candidate's slot once its links have been followed.


cdef struct Walk:
    Probe probe
    bint exact  # Walk on rows, not codes.
    uint64_t *visited
    Candidate *pool  # Nearest first.
    int size
    # The pool keeps what is within `slack` of its `anchor`th entry, and from `least` to `most` entries.
    int anchor, least, most
    float slack  # A share of the anchor's distance.
    float extra_slack  # For each entry of the pool: a crowded neighbourhood is a hard one.
    float horizon  # Nothing this far or farther enters the pool.


@cython.final
cdef class Graph:
    cdef readonly Table table
    cdef readonly list layers
    cdef readonly Slot entry  # A slot of the highest level, or 0.
    cdef readonly Py_ssize_t default_ef  # For ten neighbours, if the data needs more than usual; or 0.
    cdef Py_ssize_t capacity
    cdef Slot *links[LAYERS]
    cdef object closed_array
    cdef uint64_t *closed  # Slots that no walk may enter.
    cdef Slot landmarks[BATCH_SLOTS]
    cdef int landmark_count

    cdef int level(self, Slot slot) noexcept nogil
    cdef int open_walk(self, Walk *walk) except -1 nogil
    cdef void close_walk(self, Walk *walk) noexcept nogil
    cdef int begin(self, Walk *walk, bint exact) noexcept nogil
    cdef void visit_landmarks(self, Walk *walk) noexcept nogil
    cdef void explore(self, Walk *walk, int layer, int beam) noexcept nogil
    cdef bint was_misled(self, Walk *walk, Candidate anchor) noexcept nogil
    cdef int install(self, list layers, Py_ssize_t capacity) except -1


cdef inline bint first_visit(uint64_t *visited, Slot slot) noexcept nogil:
    cdef uint64_t word = visited[slot >> 6]
    if word >> (slot & 63) & 1:
        return False
    visited[slot >> 6] = word | 1ULL << (slot & 63)
    return True


cdef inline int degree_of(int layer) noexcept nogil:
    return UPPER_DEGREE if layer else BASE_DEGREE


cdef inline Slot *links_of(Graph graph, Slot slot, int layer) noexcept nogil:
    return graph.links[layer] + <size_t>(slot >> (LAYER_BITS * layer)) * degree_of(layer)


cdef inline bint codes_suit(Graph graph) noexcept nogil:
    """In few dimensions neighbours are too close for codes to tell apart, and rows are short anyway."""
    return graph.table.codec.dim >= 32
