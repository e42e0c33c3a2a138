cimport cython

from apollia_core.toolcalls.buffer cimport Buffer, byte

cdef enum:
    MAX_DEPTH = 256

cdef enum Notation:
    STRICT_JSON
    PYTHON
    PYTHON_CALL  # (key=PYTHON, ...)
    BARE_KEYS  # Gemma's

cdef enum Step:
    VALUE, FIRST, NEXT, COLON, AFTER, STRING, DELIMITED, ATOM, BARE_KEY, DONE, FAILED


@cython.final
cdef class Scanner:
    cdef Notation notation
    cdef Step step
    cdef bytes delimiter
    cdef Buffer* json  # if set, receives the value as JSON while it is read
    cdef Buffer text  # the current string up to `mark`, once it has held an escape
    cdef Py_ssize_t mark  # where the current token, or what `text` lacks of it, starts
    cdef byte quote  # of the open string, or 0
    cdef bint is_triple, is_key, has_keyword
    cdef int depth
    cdef byte[MAX_DEPTH] closers
    cdef list parents
    cdef object container, key, value
    cdef str error

    cdef void begin(self, Notation notation, bytes delimiter, Buffer* json) noexcept
    cdef Py_ssize_t scan(self, const byte* data, Py_ssize_t pos, Py_ssize_t end) except -1
    cdef int _fail(self, str error) except -1
    cdef inline int _write(self, const char* text) except -1
    cdef inline int _store(self, object value) except -1
    cdef int _open(self, object container, byte closer) except -1
    cdef int _close(self) except -1
    cdef int _end_string(self, const byte* data, Py_ssize_t end) except -1
    cdef Py_ssize_t _begin_item(self, const byte* data, Py_ssize_t pos, Py_ssize_t end) except -1
    cdef Py_ssize_t _string(self, const byte* data, Py_ssize_t pos, Py_ssize_t end) except -1
    cdef Py_ssize_t _delimited(self, const byte* data, Py_ssize_t pos, Py_ssize_t end) except -1
    cdef Py_ssize_t _bare_key(self, const byte* data, Py_ssize_t pos, Py_ssize_t end) except -1
    cdef Py_ssize_t _atom(self, const byte* data, Py_ssize_t pos, Py_ssize_t end) except -1
