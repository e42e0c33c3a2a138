# cython: language_level=3, auto_pickle=False
"""What the parser returns."""

cimport cython
from cpython.unicode cimport PyUnicode_DecodeUTF8


@cython.no_gc
@cython.freelist(16)
cdef class Event:
    """A piece of a reply. Fields that its `kind` does not use are empty."""

    def __init__(self):
        raise TypeError("events come from ToolCallParser")

    @property
    def text(self):
        return PyUnicode_DecodeUTF8(<const char*>self.data, self.size, "replace")

    @property
    def arguments(self):
        return {} if self.values is None else self.values

    def __repr__(self):
        fields = {key: getattr(self, key) for key in ("name", "arguments", "text", "reason")}
        shown = [f", {key}={value!r}" for key, value in fields.items() if value]
        return f"Event({self.kind!r}{''.join(shown)})"


@cython.no_gc
@cython.freelist(8)
cdef class Outbox:
    pass
