# The parser for Cython code, with or without the GIL. A parser serves one thread at a time.
from apollia_core.toolcalls.parser cimport ToolCallParser

cdef enum EventKind:
    EVENT_TEXT, EVENT_REASONING, EVENT_CALL_START, EVENT_ARGUMENTS, EVENT_CALL, EVENT_MALFORMED

cdef struct Span:  # UTF-8 as the model wrote it, with no terminator
    const char* data
    Py_ssize_t size

# An `Event`, valid until the handler returns. A call's arguments are its `arguments` events' text, as JSON.
cdef struct EventView:
    EventKind kind
    Span text, name, reason

# It must take the GIL if it needs it. What it raises ends the `push`, and drops that chunk's other events.
ctypedef int (*EventHandler)(void* context, const EventView* event) except -1 nogil

# `feed` and `close`. Prose, reasoning and the plain text of JSON strings pass with no GIL. For any other
# chunk the parser takes the GIL briefly, as it checks a call's values by building them.
cdef int push(
    ToolCallParser parser, const char* data, Py_ssize_t size, EventHandler handler, void* context
) except -1 nogil
cdef int finish(ToolCallParser parser, EventHandler handler, void* context) except -1 nogil
