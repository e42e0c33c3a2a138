# Other Cython code drives a parser through native.pxd. What follows is internal.
cimport cython

from apollia_core.toolcalls.buffer cimport Buffer, byte
from apollia_core.toolcalls.events cimport Outbox
from apollia_core.toolcalls.literals cimport Scanner
from apollia_core.toolcalls.raw cimport RawReader
from apollia_core.toolcalls.skipping cimport Skipper
from apollia_core.toolcalls.states cimport Machine, Slot, State

cdef enum:
    MAX_BYTES = 64 << 20
    MAX_WORD_BYTES = 1024


@cython.final
cdef class ToolCallParser:
    cdef Machine machine
    cdef State state
    cdef Scanner scanner
    cdef Outbox outbox
    cdef dict schemas
    cdef bint is_closed, is_overflowed

    cdef Buffer input
    cdef object borrowed  # the chunk that `input` points into, during _run_in_place
    cdef Py_ssize_t pos  # the next byte to read
    cdef Py_ssize_t mark  # where the current gap or word starts
    cdef Py_ssize_t begin  # where the current call's markup starts
    cdef Py_ssize_t held_from  # where the calls start that the outbox holds back
    # Where text would resume while a call with no marker may still turn out to be prose, or -1.
    cdef Py_ssize_t unsure_from
    cdef bint in_slot

    cdef str name, key
    cdef dict arguments
    cdef bint is_announced
    cdef Buffer json  # arguments not yet sent, for notations other than JSON
    cdef Py_ssize_t json_from, json_to  # the same for JSON, within `input`
    cdef frozenset types  # of the next raw value, if the markup gave them
    cdef RawReader raw

    cdef Skipper skipper  # of a broken call
    cdef str reason
    cdef bint just_failed

    cdef int _run_in_place(self, object chunk, const char* text, Py_ssize_t size) except -1
    cdef inline Py_ssize_t _drop_settled(self) noexcept
    cdef int _run(self) except -1
    cdef bint _end(self) except -1
    cdef inline str _decode(self, Py_ssize_t start, Py_ssize_t end)
    cdef int _emit_text(self, str kind, Py_ssize_t start, Py_ssize_t end) except -1
    cdef int _announce(self) except -1
    cdef int _send_arguments(self, bint is_last) except -1
    cdef void _forget_call(self) noexcept
    cdef int _complete(self) except -1
    cdef int _enter(self, State state) except -1
    cdef inline int _take(self, int edge) except -1
    cdef int _fail(self, str reason) except -1
    cdef int _release(self) except -1
    cdef int _report(self) except -1
    cdef inline int _match(self, State state, Py_ssize_t pos, bint is_final) noexcept
    cdef inline Py_ssize_t _after_space(self, Py_ssize_t pos) noexcept
    cdef bint _prose(self) except -1
    cdef bint _gap(self) except -1
    cdef bint _markup(self) except -1
    cdef bint _header(self) except -1
    cdef bint _word(self) except -1
    cdef int _begin_literal(self, Slot slot, byte first) except -1
    cdef bint _literal(self) except -1
    cdef int _begin_raw(self) except -1
    cdef bint _raw(self) except -1
    cdef bint _skip(self) except -1
