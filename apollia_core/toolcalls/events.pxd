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
