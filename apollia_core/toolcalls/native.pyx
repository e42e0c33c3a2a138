# cython: language_level=3, boundscheck=False, wraparound=False
"""Drives a parser from compiled code. A chunk that cannot change its state is passed on without the GIL."""

from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.string cimport memcpy

from apollia_core.toolcalls.buffer cimport byte, whole_characters
from apollia_core.toolcalls.escapes cimport plain_until
from apollia_core.toolcalls.events cimport Event
from apollia_core.toolcalls.literals cimport STRING
from apollia_core.toolcalls.parser cimport MAX_BYTES
from apollia_core.toolcalls.states cimport JSON, NO_MATCH, REASONING, TEXT, match

cdef tuple KINDS = ("text", "reasoning", "call_start", "arguments", "call", "malformed")  # as in EventKind


cdef int push(
    ToolCallParser parser, const char* data, Py_ssize_t size, EventHandler handler, void* context
) except -1 nogil:
    cdef const byte* chunk = <const byte*>data
    cdef EventView view
    view.text, view.name, view.reason = span(data, size), span(NULL, 0), span(NULL, 0)
    if size and is_flowing(parser) and whole_characters(chunk, 0, size) == size:
        if is_plain_prose(parser, chunk, size):
            view.kind = EVENT_TEXT if parser.state.kind == TEXT else EVENT_REASONING
            return handler(context, &view)
        if extend_string(parser, chunk, size):
            view.kind = EVENT_ARGUMENTS
            return handler(context, &view)
    return feed(parser, data, size, handler, context)


cdef int finish(ToolCallParser parser, EventHandler handler, void* context) except -1 nogil:
    with gil:
        return deliver(parser.close(), handler, context)


cdef inline Span span(const char* data, Py_ssize_t size) noexcept nogil:
    cdef Span text
    text.data, text.size = data if size else <const char*>b"", size
    return text


cdef inline bint is_flowing(ToolCallParser parser) noexcept nogil:
    """Whether all that was pushed has been passed on."""
    return (
        not parser.is_closed and not parser.is_overflowed and parser.outbox.held is None
        and parser.pos == parser.input.size and parser.json_from == parser.json_to
    )


cdef inline bint is_plain_prose(ToolCallParser parser, const byte* chunk, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t pos
    if parser.state.kind > REASONING:
        return False
    for pos in range(size):
        if match(parser.state, chunk + pos, size - pos, False) != NO_MATCH:
            return False
    return True


cdef inline bint extend_string(ToolCallParser parser, const byte* chunk, Py_ssize_t size) noexcept nogil:
    """Take a chunk that lies inside a string of JSON arguments, if the input has room for it."""
    cdef Py_ssize_t end = parser.pos + size
    if not (
        parser.is_announced and parser.in_slot and parser.state.slot == JSON and parser.scanner.step == STRING
        and end <= parser.input.capacity and end - parser.begin <= MAX_BYTES
        and plain_until(chunk, 0, size, c'"') == size
    ):
        return False
    memcpy(parser.input.data + parser.pos, chunk, size)
    parser.pos = parser.input.size = parser.json_from = parser.json_to = end
    return True


cdef int feed(
    ToolCallParser parser, const char* data, Py_ssize_t size, EventHandler handler, void* context
) except -1 with gil:
    return deliver(parser.feed(data[:size]), handler, context)


cdef int deliver(list events, EventHandler handler, void* context) except -1:
    cdef Event event
    cdef EventView view
    for event in events:
        view.kind = <EventKind><int>KINDS.index(event.kind)
        view.text = span(<const char*>event.data, event.size)
        view.name.data = PyUnicode_AsUTF8AndSize(event.name, &view.name.size)
        view.reason.data = PyUnicode_AsUTF8AndSize(event.reason, &view.reason.size)
        with nogil:
            handler(context, &view)
    return 0
