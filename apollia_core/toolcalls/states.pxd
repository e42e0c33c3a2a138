cimport cython

from apollia_core.toolcalls.buffer cimport byte

# Mirrors of automaton.Kind and automaton.Slot.
cdef enum Kind:
    TEXT, REASONING, GAP, MARKUP, HEADER, SKIP

cdef enum Slot:
    NONE, NAME, ID, KEY, IS_STRING, RAW, JSON, KEYWORDS, FIELDS, JSON_NAME, JSON_KEY, JSON_UNUSED

cdef enum:
    NO_MATCH = -1
    PARTIAL = -2  # more bytes will tell

cdef struct Marker:
    const byte* text
    Py_ssize_t size


@cython.final
cdef class State:
    cdef Kind kind
    cdef Slot slot
    cdef bint padded, unfinished, completes
    cdef int depth, count
    cdef bytes delimiter
    cdef State after_slot, resume
    cdef list texts, targets  # longest marker first; `texts` owns what `markers` points to
    cdef Marker* markers
    cdef byte[256] begins_marker


@cython.final
cdef class Machine:
    cdef State start, text, reasoning, after_reasoning, skip, header_call
    cdef bytes reasoning_end
    cdef bint quotes_strings


cdef Machine machine_for(object dialect)


cdef inline int compare(
    const byte* data, Py_ssize_t size, const byte* text, Py_ssize_t length
) noexcept nogil:
    """0 if `data` starts with `text`."""
    cdef Py_ssize_t i
    for i in range(length):
        if i == size:
            return PARTIAL
        if data[i] != text[i]:
            return NO_MATCH
    return 0


cdef inline int match(State state, const byte* data, Py_ssize_t size, bint is_final) noexcept nogil:
    """The index of the longest marker that `data` starts with. `size` is at least 1."""
    cdef int index, result
    if state.begins_marker[data[0]]:
        for index in range(state.count):
            result = compare(data, size, state.markers[index].text, state.markers[index].size)
            if result == 0:
                return index
            if result == PARTIAL and not is_final:
                return PARTIAL
    return NO_MATCH
