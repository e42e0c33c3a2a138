cimport cython
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE
from cpython.object cimport PyObject
from libc.string cimport memcpy

from apollia_core.toolcalls.buffer cimport byte


cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject*)


@cython.final
cdef class Event:
    cdef readonly str kind, name, reason
    cdef dict values
    # The text, as UTF-8 in `small` or inside `owner`. It is decoded on demand: few callers read arguments so.
    cdef const byte* data
    cdef Py_ssize_t size
    cdef object owner
    cdef byte[32] small


@cython.final
cdef class Outbox:
    cdef list events  # for the current chunk, or None
    cdef list held  # if set, takes all new events: calls inside reasoning count only if they end the output
    # What the last two chunks gave. Allocation is most of a chunk's cost, so, like zip() with its tuple,
    # the outbox reuses a result that the caller has let go.
    cdef list last, before_last


cdef inline int set_text(Event event, const byte* data, Py_ssize_t size, object owner) except -1:
    """Copy the text, unless it lies inside an immutable `owner`."""
    event.size = size
    if size <= <Py_ssize_t>sizeof(event.small):
        event.data = <const byte*>memcpy(event.small, data, size)
    elif owner is not None:
        event.data, event.owner = data, owner
    else:
        event.owner = data[:size]
        event.data = <bytes>event.owner
    return 0


cdef inline bint is_abandoned(PyObject* events) noexcept:
    """Whether `events` is a list of one Event, and nothing but its one holder can reach either."""
    return (
        events != <PyObject*>None and Py_REFCNT(events) == 1 and PyList_GET_SIZE(<object>events) == 1
        and Py_REFCNT(PyList_GET_ITEM(<object>events, 0)) == 1
        and type(<object>PyList_GET_ITEM(<object>events, 0)) is Event
    )


cdef inline Event emit(Outbox outbox, str kind):
    cdef Event event
    if outbox.events is None and outbox.held is None and is_abandoned(<PyObject*>outbox.before_last):
        outbox.events = outbox.before_last
        event = <Event>outbox.events[0]
        if event.kind is kind and event.values is None:
            return event
        outbox.events = None
    event = Event.__new__(Event)
    event.kind, event.name, event.reason = kind, "", ""
    if outbox.held is not None:
        outbox.held.append(event)
    elif outbox.events is None:
        outbox.events = [event]
    else:
        outbox.events.append(event)
    return event


cdef inline list take(Outbox outbox):
    if outbox.events is None:
        return []
    outbox.before_last, outbox.last, outbox.events = outbox.last, outbox.events, None
    return outbox.last
