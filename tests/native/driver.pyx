# cython: language_level=3
"""Calls the parser's and the stream's C interfaces for the tests."""

from posix.unistd cimport read, write

from apollia_core.streaming.token_stream cimport TokenStream
from apollia_core.toolcalls.native cimport EventView, Span, finish, push
from apollia_core.toolcalls.parser cimport ToolCallParser


cdef extern from "<poll.h>" nogil:
    enum: POLLIN
    struct pollfd:
        int fd
        short events
    int poll(pollfd*, unsigned long, int)

KINDS = ("text", "reasoning", "call_start", "arguments", "call", "malformed")


cdef str decoded(Span span):
    return span.data[:span.size].decode("utf-8", "replace")


cdef int call_back(void* callback, const EventView* event) except -1 with gil:
    (<object>callback)((KINDS[event.kind], decoded(event.text), decoded(event.name), decoded(event.reason)))
    return 0


cdef int forward(void* stream, const EventView* event) except -1 nogil:
    return (<TokenStream>stream).push(event.text.data, event.text.size)


def drive(ToolCallParser parser, list chunks, callback):
    cdef const char* data
    cdef Py_ssize_t size
    for chunk in chunks:
        data, size = chunk, len(chunk)
        with nogil:
            push(parser, data, size, call_back, <void*>callback)
    with nogil:
        finish(parser, call_back, <void*>callback)


def push_when_told(ToolCallParser parser, bytes chunk, TokenStream stream, int peer):
    """Without the GIL: say so to `peer`, wait for its word, push, and say so again."""
    cdef const char* data = chunk
    cdef Py_ssize_t size = len(chunk)
    cdef char word = 0
    with nogil:
        if write(peer, &word, 1) == 1 and read(peer, &word, 1) == 1:
            push(parser, data, size, forward, <void*>stream)
            size = write(peer, &word, 1)


def answers_while_gil_is_held(int peer, int milliseconds):
    cdef char word = 0
    cdef pollfd answer
    answer.fd, answer.events = peer, POLLIN
    return write(peer, &word, 1) == 1 and poll(&answer, 1, milliseconds) == 1
