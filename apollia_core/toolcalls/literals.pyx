# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Reads one JSON, Python or Gemma value as its bytes arrive, building the objects in the same pass.

`scan` stops wherever the input does and is called again with more. The caller keeps earlier bytes
at their offsets, so a string with no escapes is decoded once, straight from the input.
"""

cimport cython
from cpython.conversion cimport PyOS_string_to_double
from cpython.mem cimport PyMem_Free
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memchr, memcmp, strlen

from apollia_core.toolcalls.buffer cimport append, append_escaped, is_alphanumeric, is_space, reserve
from apollia_core.toolcalls.escapes cimport INCOMPLETE, INVALID, plain_until, unescape
from apollia_core.toolcalls.states cimport PARTIAL, compare

import re
from json import dumps

cdef enum:
    MAX_NUMBER_BYTES = 100_000

cdef object NOT_A_VALUE = object()
cdef dict PYTHON_WORDS = {b"True": True, b"False": False, b"None": None}
cdef list recent_keys = [""] * 256
cdef object PYTHON_FLOAT = re.compile(rb"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")


cdef inline object short_key(const byte* data, Py_ssize_t size):
    """Keys repeat, and one that is found again costs neither memory nor a new hash."""
    cdef size_t slot = 0
    cdef Py_ssize_t i, known_size
    for i in range(size):
        slot = slot * 31 + data[i]
    key = recent_keys[slot & 255]
    cdef const char* known = PyUnicode_AsUTF8AndSize(key, &known_size)
    if known_size != size or memcmp(known, data, size):
        key = recent_keys[slot & 255] = PyUnicode_DecodeUTF8(<const char*>data, size, "replace")
    return key


cdef object long_integer(bytes digits):
    # int() refuses more than a few thousand digits, because it is quadratic in them.
    cdef Py_ssize_t half = len(digits) // 2
    if half < 300:
        return int(digits)
    return long_integer(digits[:len(digits) - half]) * 10 ** <object>half + long_integer(
        digits[len(digits) - half:]
    )


cdef inline Py_ssize_t skip_digits(const byte* data, Py_ssize_t pos, uint64_t* digits) noexcept:
    while c'0' <= data[pos] <= c'9':
        digits[0] = digits[0] * 10 + (data[pos] - c'0')
        pos += 1
    return pos


cdef inline bint spells(const byte* data, Py_ssize_t size, const char* word) noexcept:
    return size == <Py_ssize_t>strlen(word) and memcmp(data, word, size) == 0


cdef object json_atom(const byte* data, Py_ssize_t size):
    """The byte after the last is readable, and is no part of a number."""
    if spells(data, size, b"true") or spells(data, size, b"false"):
        return data[0] == c't'
    if spells(data, size, b"null"):
        return None
    cdef uint64_t digits = 0
    cdef double scale = 1
    cdef char* stop
    cdef Py_ssize_t start = data[0] == c'-'
    cdef Py_ssize_t point = skip_digits(data, start, &digits)
    cdef Py_ssize_t pos = point
    cdef Py_ssize_t exponent
    if point == start or (data[start] == c'0' and point > start + 1):
        return NOT_A_VALUE
    if point == size:
        if size > 18:
            return -long_integer(data[1:size]) if start else long_integer(data[:size])
        return -<int64_t>digits if start else <int64_t>digits
    if data[point] == c'.':
        pos = skip_digits(data, point + 1, &digits)
        if pos == point + 1:
            return NOT_A_VALUE
        if pos == size and size <= 16:  # Both operands are exact, so the quotient is correctly rounded.
            for _ in range(size - point - 1):
                scale *= 10
            return <double>digits / (-scale if start else scale)
    if data[pos] | 0x20 == c'e':
        exponent = pos + 1 + (data[pos + 1] == c'-' or data[pos + 1] == c'+')
        pos = skip_digits(data, exponent, &digits)
        if pos == exponent:
            return NOT_A_VALUE
    return PyOS_string_to_double(<const char*>data, &stop, NULL) if pos == size else NOT_A_VALUE


cdef object python_atom(bytes text):
    if text in PYTHON_WORDS:
        return PYTHON_WORDS[text]
    try:
        return float(text) if PYTHON_FLOAT.fullmatch(text) else int(text, 0)
    except ValueError:
        return NOT_A_VALUE


cdef inline bint is_atom(byte value) noexcept:
    return is_alphanumeric(value) or value == c'.' or value == c'-' or value == c'+'


@cython.no_gc
cdef class Scanner:
    def __dealloc__(self):
        PyMem_Free(self.text.data)

    cdef void begin(self, Notation notation, bytes delimiter, Buffer* json) noexcept:
        self.notation, self.delimiter, self.json = notation, delimiter, json
        self.step = VALUE
        self.depth = self.quote = 0
        self.is_key = self.has_keyword = False
        self.parents = self.container = self.value = None

    cdef Py_ssize_t scan(self, const byte* data, Py_ssize_t pos, Py_ssize_t end) except -1:
        """Read on from `pos`, and return where to go on. `step` says whether it is DONE or FAILED."""
        cdef Py_ssize_t before
        cdef Step step
        cdef byte char_
        while pos < end and self.step < DONE:
            step, before, char_ = self.step, pos, data[pos]
            if step == STRING:
                pos = self._string(data, pos, end)
            elif step == ATOM:
                pos = self._atom(data, pos, end)
            elif step == DELIMITED:
                pos = self._delimited(data, pos, end)
            elif step == BARE_KEY:
                pos = self._bare_key(data, pos, end)
            elif is_space(char_):
                pos += 1
            elif step == COLON:
                if char_ != (c'=' if self.notation == PYTHON_CALL and self.depth == 1 else c':'):
                    self._fail("a key has no value")
                    break
                self._write(b": ")
                self.has_keyword, self.is_key, self.step = True, False, VALUE
                pos += 1
            elif step != VALUE and char_ == self.closers[self.depth - 1]:
                self._close()
                pos += self.step != FAILED
            elif step == AFTER:
                if char_ != c',':
                    self._fail("a value is followed by neither a comma nor its closing bracket")
                    break
                self.step, self.is_key = NEXT, type(self.container) is dict
                pos += 1
            else:
                pos = self._begin_item(data, pos, end)
            if pos == before and self.step == step:
                break
        return pos

    cdef int _fail(self, str error) except -1:
        self.step, self.error = FAILED, error
        return 0

    cdef inline int _write(self, const char* text) except -1:
        if self.json != NULL:
            append(self.json, text, strlen(text))
        return 0

    cdef inline int _store(self, object value) except -1:
        self.step = AFTER
        if self.depth == 0:
            self.value, self.step = value, DONE
        elif type(self.container) is dict:
            (<dict>self.container)[self.key] = value
        else:
            (<list>self.container).append(value)
        return 0

    cdef int _open(self, object container, byte closer) except -1:
        if self.depth == MAX_DEPTH:
            return self._fail(f"values are nested more than {MAX_DEPTH} deep")
        self._store(container)
        if self.depth:
            if self.parents is None:
                self.parents = []
            self.parents.append(self.container)
        self.container, self.closers[self.depth] = container, closer
        self.depth += 1
        self.step, self.is_key = FIRST, type(container) is dict
        return self._write(b"{" if self.is_key else b"[")

    cdef int _close(self) except -1:
        cdef bint is_list = type(self.container) is list
        if self.step == NEXT and self.notation == STRICT_JSON:
            return self._fail("a comma is followed by a closing bracket")
        if self.step == AFTER and is_list and self.closers[self.depth - 1] == c')':
            if len(self.container) == 1:
                return self._fail("a value in parentheses is not a literal")
        self.depth -= 1
        self.step, self.is_key = AFTER if self.depth else DONE, False
        self.container = self.parents.pop() if self.depth else None
        return self._write(b"]" if is_list else b"}")

    cdef Py_ssize_t _begin_item(self, const byte* data, Py_ssize_t pos, Py_ssize_t end) except -1:
        cdef byte char_ = data[pos]
        cdef bint is_python = self.notation == PYTHON or self.notation == PYTHON_CALL
        cdef bint is_keyword = self.is_key and self.notation == PYTHON_CALL and self.depth == 1
        cdef bint is_quote = not is_keyword and (char_ == c'"' or (is_python and char_ == c"'"))
        cdef int delimited = -1
        cdef int triple = -1
        cdef byte[3] quotes
        if self.notation == BARE_KEYS:
            delimited = compare(data + pos, end - pos, self.delimiter, len(self.delimiter))
        elif is_python and is_quote:
            quotes[0] = quotes[1] = quotes[2] = char_
            triple = compare(data + pos, end - pos, quotes, 3)
        if delimited == PARTIAL or triple == PARTIAL:
            return pos
        if self.step == NEXT:
            self._write(b", ")
        self.text.size = 0
        if delimited == 0:
            self.step, self.mark = DELIMITED, pos + len(self.delimiter)
        elif is_quote:
            self.is_triple, self.quote = triple == 0, char_
            self.step, self.mark = STRING, pos + (3 if self.is_triple else 1)
        elif is_keyword or (self.is_key and self.notation == BARE_KEYS):
            self.step, self.mark = BARE_KEY, pos
            return pos
        elif self.is_key:
            self._fail("a key is not a string")
            return pos
        elif char_ == c'{' or char_ == c'[' or (is_python and char_ == c'('):
            if char_ == c'(':
                self._open({} if self.notation == PYTHON_CALL and self.depth == 0 else [], c')')
            else:
                self._open({} if char_ == c'{' else [], char_ + 2)
            return pos + (self.step != FAILED)
        else:
            self.step, self.mark = ATOM, pos
            return pos
        self._write(b'"')
        return self.mark

    cdef int _end_string(self, const byte* data, Py_ssize_t end) except -1:
        cdef const byte* start = data + self.mark
        cdef Py_ssize_t size = end - self.mark
        if self.text.size:
            append(&self.text, start, size)
            start, size = self.text.data, self.text.size
        if self.is_key and size <= 32:
            string = short_key(start, size)
        else:
            string = PyUnicode_DecodeUTF8(<const char*>start, size, "replace")
        self.quote = 0
        self._write(b'"')
        if not self.is_key:
            return self._store(string)
        self.key, self.step = string, COLON
        return 0

    cdef Py_ssize_t _string(self, const byte* data, Py_ssize_t pos, Py_ssize_t end) except -1:
        cdef bint is_python = self.notation == PYTHON or self.notation == PYTHON_CALL
        cdef Py_ssize_t stop, decoded
        cdef int length
        while True:
            stop = plain_until(data, pos, end, self.quote)
            if self.json != NULL:
                append_escaped(self.json, data + pos, stop - pos)
            pos = stop
            if pos == end:
                return pos
            if data[pos] == c'\\':
                reserve(&self.text, end - self.mark)  # Once, rather than by doubling.
                append(&self.text, data + self.mark, pos - self.mark)
                self.mark, decoded = pos, self.text.size
                length = unescape(data + pos, end - pos, is_python, &self.text)
                if length == INVALID:
                    self._fail("a string holds an invalid escape")
                if length == INVALID or length == INCOMPLETE:
                    return pos
                if self.json != NULL and self.text.size > decoded:
                    append_escaped(self.json, self.text.data + decoded, self.text.size - decoded)
                pos = self.mark = pos + length
                continue
            if data[pos] == self.quote:
                if self.is_triple and end - pos < 3:
                    return pos
                if not self.is_triple or data[pos + 1] == data[pos + 2] == self.quote:
                    self._end_string(data, pos)
                    return pos + (3 if self.is_triple else 1)
            elif not is_python:
                self._fail("a JSON string holds a control character")
                return pos
            if self.json != NULL:
                append_escaped(self.json, data + pos, 1)
            pos += 1

    cdef Py_ssize_t _delimited(self, const byte* data, Py_ssize_t pos, Py_ssize_t end) except -1:
        cdef const byte* delimiter = self.delimiter
        cdef const byte* candidate
        cdef Py_ssize_t start = pos
        cdef int found = -1
        while found == -1 and pos < end:
            candidate = <const byte*>memchr(data + pos, delimiter[0], end - pos)
            if candidate == NULL:
                pos = end
            else:
                found = compare(candidate, data + end - candidate, delimiter, len(self.delimiter))
                pos = candidate - data + (found == -1)
        append_escaped(self.json, data + start, pos - start)
        if found != 0:
            return pos
        self._end_string(data, pos)
        return pos + len(self.delimiter)

    cdef Py_ssize_t _bare_key(self, const byte* data, Py_ssize_t pos, Py_ssize_t end) except -1:
        cdef Py_ssize_t stop
        while pos < end and (
            is_atom(data[pos]) or data[pos] in b"$@#/" or (data[pos] == c' ' and self.notation == BARE_KEYS)
        ):
            pos += 1
        if pos == self.mark:
            self._fail("an argument has no name")
        elif pos < end:
            stop = pos
            while data[stop - 1] == c' ':
                stop -= 1
            self._write(b'"')
            append_escaped(self.json, data + self.mark, stop - self.mark)
            self._end_string(data, stop)
        return pos

    cdef Py_ssize_t _atom(self, const byte* data, Py_ssize_t pos, Py_ssize_t end) except -1:
        cdef bytes text
        while pos < end and is_atom(data[pos]):
            pos += 1
        if pos == end:
            return pos
        if pos - self.mark > MAX_NUMBER_BYTES:
            self._fail(f"a number is longer than {MAX_NUMBER_BYTES} characters")
            return pos
        value = json_atom(data + self.mark, pos - self.mark)
        if value is not NOT_A_VALUE:
            if self.json != NULL:
                append(self.json, data + self.mark, pos - self.mark)
        else:
            if self.notation != STRICT_JSON and pos - self.mark < 100:
                value = python_atom(data[self.mark:pos])
            if value is NOT_A_VALUE:
                self._fail("expected a value")
                return pos
            if self.json != NULL:
                text = dumps(value).encode()
                self._write(text)
        self._store(value)
        return pos
