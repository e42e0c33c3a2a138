# cython: language_level=3, boundscheck=False, wraparound=False, auto_pickle=False
"""Reads one unquoted value up to its closing tag, and gives it a type that its schema allows."""

cimport cython
from cpython.unicode cimport PyUnicode_DecodeUTF8

from apollia_core.toolcalls.buffer cimport append_escaped, is_space, put
from apollia_core.toolcalls.literals cimport DONE, PYTHON, STRICT_JSON
from apollia_core.toolcalls.states cimport NO_MATCH, PARTIAL, compare, match

from apollia_core.schemas.types import type_of


@cython.no_gc
cdef class RawReader:
    def __cinit__(self, State state not None, frozenset types not None, Scanner scanner not None):
        self.state, self.types, self.scanner = state, types, scanner
        self.is_string = len(types) == 1 and "string" in types
        self.start = -1

    cdef Py_ssize_t read(self, const byte* data, Py_ssize_t pos, Py_ssize_t end, Buffer* json) except -1:
        """Read on from `pos`, writing the value to `json`, and return where to go on."""
        cdef const byte* tag = self.state.delimiter
        cdef Py_ssize_t tag_size = len(self.state.delimiter)
        cdef Py_ssize_t stop
        cdef int found = NO_MATCH
        if self.start < 0:
            pos = self.start = self.sent = pos + (self.state.padded and data[pos] == c'\n')
            if self.is_string:
                put(json, c'"')
        while found == NO_MATCH and pos < end:
            found = compare(data + pos, end - pos, tag, tag_size)
            if found == 0:  # The tag counts only before another parameter or the end of the call.
                self.lookahead = max(self.lookahead, pos + tag_size)
                while self.lookahead < end and is_space(data[self.lookahead]):
                    self.lookahead += 1
                found = PARTIAL
                if self.lookahead < end:
                    found = match(self.state.after_slot, data + self.lookahead, end - self.lookahead, False)
            pos += found == NO_MATCH
        stop = pos - (self.state.padded and pos > self.start and data[pos - 1] == c'\n')
        self.is_done = found >= 0
        if not self.is_string:
            if not self.is_done:
                return pos
            if self._read_literal(data[self.start:stop], json):
                return self.lookahead
            put(json, c'"')
        append_escaped(json, data + self.sent, stop - self.sent)
        self.sent = stop
        if not self.is_done:
            return pos
        put(json, c'"')
        self.value = PyUnicode_DecodeUTF8(<const char*>data + self.start, stop - self.start, "replace")
        return self.lookahead

    cdef bint _read_literal(self, bytes text, Buffer* json) except -1:
        """Take `text` as the value if it is a literal that the types allow."""
        cdef Py_ssize_t before = json.size
        cdef Py_ssize_t stop
        text = text.strip() + b"   "  # Quotes and numbers look ahead.
        for notation in (STRICT_JSON, PYTHON):
            self.scanner.begin(notation, None, json)
            stop = self.scanner.scan(text, 0, len(text))
            if self.scanner.step == DONE and stop == len(text) - 3:
                kind = type_of(self.scanner.value)
                if "string" not in self.types or (kind != "string" and kind in self.types):
                    self.value = self.scanner.value
                    return True
            json.size = before
        return False
