cimport cython

from apollia_core.toolcalls.buffer cimport byte
from apollia_core.toolcalls.states cimport State


@cython.final
cdef class Skipper:
    cdef int edge  # the marker that ended the call, if one has
    cdef bint is_balanced  # or whether its brackets have, so that parsing goes on at `resume`
    cdef State resume

    cdef int depth
    cdef byte quote
    cdef bytes delimiter
    cdef bint quotes_strings, is_python, in_delimited

    cdef Py_ssize_t skip(self, State state, const byte* data, Py_ssize_t pos, Py_ssize_t end) except -1
