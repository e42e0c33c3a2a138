cimport cython

from apollia_core.toolcalls.buffer cimport Buffer, byte
from apollia_core.toolcalls.literals cimport Scanner
from apollia_core.toolcalls.states cimport State


@cython.final
cdef class RawReader:
    cdef bint is_done
    cdef object value

    cdef State state
    cdef frozenset types
    cdef Scanner scanner
    cdef bint is_string  # and so can be sent on before its end is known
    cdef Py_ssize_t start, sent, lookahead

    cdef Py_ssize_t read(self, const byte* data, Py_ssize_t pos, Py_ssize_t end, Buffer* json) except -1
    cdef bint _read_literal(self, bytes text, Buffer* json) except -1
