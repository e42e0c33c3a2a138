# cython: language_level=3, boundscheck=False, wraparound=False, auto_pickle=False
"""Finds the end of a broken call. Strings are still respected, so that a call quoted in one never runs."""

from apollia_core.toolcalls.literals cimport Scanner
from apollia_core.toolcalls.states cimport FIELDS, KEYWORDS, NO_MATCH, PARTIAL, compare, match


cdef class Skipper:
    def __cinit__(self, State failed not None, Scanner scanner, bint quotes_strings):
        self.resume, self.depth, self.quotes_strings = failed.resume, failed.depth, quotes_strings
        self.is_python = failed.slot == KEYWORDS
        self.delimiter = failed.delimiter if failed.slot == FIELDS else None
        if scanner is not None:
            self.depth += scanner.depth
            self.quote = scanner.quote

    cdef Py_ssize_t skip(self, State state, const byte* data, Py_ssize_t pos, Py_ssize_t end) except -1:
        """Pass over bytes until a marker of `state`, the call's last bracket, or the need for more."""
        cdef byte char_
        cdef int found
        self.edge = NO_MATCH
        while pos < end and not self.is_balanced:
            char_ = data[pos]
            if self.delimiter is not None and not self.quote:
                found = compare(data + pos, end - pos, self.delimiter, len(self.delimiter))
                if found == PARTIAL:
                    break
                if found == 0:
                    self.in_delimited = not self.in_delimited
                    pos += len(self.delimiter)
                    continue
            if self.quote:
                if char_ == c'\\':
                    if pos + 1 == end:
                        break
                    pos += 1
                elif char_ == self.quote or (char_ == c'\n' and not self.is_python):
                    self.quote = 0
            elif not self.in_delimited:
                self.edge = match(state, data + pos, end - pos, False)
                if self.edge != NO_MATCH:
                    break
                if self.quotes_strings and (char_ == c'"' or (self.is_python and char_ == c"'")):
                    self.quote = char_
                elif char_ in b"{[(":
                    self.depth += 1
                elif char_ in b"}])" and self.depth:
                    self.depth -= 1
                    self.is_balanced = self.depth == 0 and self.resume is not None
            pos += 1
        return pos
