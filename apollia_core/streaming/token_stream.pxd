cimport cython


cdef struct StopMatcher:
    const char *pattern
    Py_ssize_t size
    Py_ssize_t matched  # The longest start of the pattern that the input ends in.
    Py_ssize_t *fallback  # Knuth-Morris-Pratt


@cython.final
cdef class TokenStream:
    cdef cython.pymutex _lock
    cdef char *_buffer
    cdef Py_ssize_t _size, _allocated
    cdef Py_ssize_t _held  # Bytes at the end that may turn out to start a stop string.
    cdef Py_ssize_t _capacity
    cdef StopMatcher *_matchers
    cdef Py_ssize_t _matcher_count, _stopped_by
    cdef bint _closed, _reader_waits
    cdef list _stops
    cdef object _wake_reader, _wake_writer, _error

    # For one compiled producer, with or without the GIL. `push` never waits, and gives 0 once no more
    # is wanted. All else here is internal.
    cdef int push(self, const char *data, Py_ssize_t size) except -1 nogil
    cdef int finish(self) except -1 nogil

    cdef int _append(self, const char *data, Py_ssize_t size) noexcept nogil
    cdef int _wake(self) except -1 nogil
    cdef bint _is_full(self) noexcept nogil
    cdef bint _is_readable(self) noexcept
    cdef str _take(self, wake)
