# cython: language_level=3
"""Parses a model's reply without the GIL: prose goes to a stream, and each call searches an index."""

from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf

from apollia_core.memory.index.core cimport IndexCore
from apollia_core.streaming.token_stream cimport TokenStream
from apollia_core.toolcalls.native cimport EVENT_CALL, EVENT_TEXT, EventView, finish, push
from apollia_core.toolcalls.parser cimport ToolCallParser


cdef struct Context:  # It borrows everything from the arguments of `relay`.
    void* stream
    void* index
    const float* query


cdef int on_event(void* pointer, const EventView* event) except -1 nogil:
    cdef Context* context = <Context*>pointer
    cdef uint64_t key
    cdef float distance
    cdef char[32] note
    cdef int size
    if event.kind == EVENT_TEXT:
        (<TokenStream>context.stream).push(event.text.data, event.text.size)
    elif event.kind == EVENT_CALL:
        if (<IndexCore>context.index).nearest(context.query, 1, 1, &key, &distance):
            size = snprintf(note, sizeof(note), b"[note %llu]", <unsigned long long>key)
            (<TokenStream>context.stream).push(note, size)
    return 0


def relay(bytes reply not None, TokenStream stream not None, IndexCore index not None, float[::1] query):
    """Write `reply` to `stream`, with the key nearest to `query` in place of each tool call."""
    if len(query) != index.dim:
        raise ValueError(f"expected {index.dim} dimensions, got {len(query)}")
    cdef ToolCallParser parser = ToolCallParser("hermes")
    cdef Context context = Context(<void*>stream, <void*>index, &query[0])
    cdef const char* data = reply
    cdef Py_ssize_t size = len(reply)
    cdef Py_ssize_t at
    try:
        with nogil:
            for at in range(0, size, 4):  # A token's worth at a time, as in an inference loop.
                push(parser, data + at, min(size - at, 4), on_event, &context)
            finish(parser, on_event, &context)
    finally:
        stream.finish()
