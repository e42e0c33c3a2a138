# The inside of quoted strings, in JSON and in Python.
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from apollia_core.toolcalls.buffer cimport Buffer, byte, put

cdef enum:
    INCOMPLETE = 0
    INVALID = -1
    REPLACEMENT = 0xFFFD


cdef inline Py_ssize_t plain_until(
    const byte* data, Py_ssize_t pos, Py_ssize_t end, byte quote
) noexcept nogil:
    """The first quote, backslash or control character, testing eight bytes at a time."""
    cdef uint64_t ones = 0x0101010101010101ULL
    cdef uint64_t word, below
    while pos + 8 <= end:
        memcpy(&word, data + pos, 8)
        below = (word - ones * 0x20) | ((word ^ ones * quote) - ones) | ((word ^ ones * 0x5C) - ones)
        if below & ~word & (ones << 7):
            break
        pos += 8
    while pos < end and data[pos] >= 0x20 and data[pos] != quote and data[pos] != c'\\':
        pos += 1
    return pos


cdef inline int read_hex(const byte* data, Py_ssize_t size, int count, unsigned* code) noexcept:
    """Read the digits of an escape such as \\u00e9, and return its length."""
    cdef int i
    code[0] = 0
    for i in range(2, 2 + count):
        if i >= size:
            return INCOMPLETE
        if c'0' <= data[i] <= c'9':
            code[0] = code[0] << 4 | (data[i] - c'0')
        elif c'a' <= (data[i] | 0x20) <= c'f':
            code[0] = code[0] << 4 | ((data[i] | 0x20) - c'a' + 10)
        else:
            return INVALID
    return 2 + count


cdef inline int read_utf16(const byte* data, Py_ssize_t size, unsigned* code) noexcept:
    cdef unsigned low = 0
    cdef int length = read_hex(data, size, 4, code)
    if length <= 0 or not 0xD800 <= code[0] < 0xDC00:
        return length
    if size == 6 or (size == 7 and data[6] == c'\\'):
        return INCOMPLETE
    if data[6] == c'\\' and data[7] == c'u':
        length = read_hex(data + 6, size - 6, 4, &low)
        if length == INCOMPLETE:
            return INCOMPLETE
        if length > 0 and 0xDC00 <= low < 0xE000:
            code[0] = 0x10000 + ((code[0] - 0xD800) << 10) + low - 0xDC00
            return 12
    return 6


cdef inline int read_python_escape(const byte* data, Py_ssize_t size, unsigned* code) noexcept:
    cdef int length = 1
    cdef byte letter = data[1]
    if letter == c'x' or letter == c'U':
        return read_hex(data, size, 2 if letter == c'x' else 8, code)
    if letter == c"'" or letter == c'a' or letter == c'v':
        code[0] = 7 if letter == c'a' else 11 if letter == c'v' else letter
        return 2
    code[0] = 0
    while length < 4:
        if length == size:
            return INCOMPLETE
        if not c'0' <= data[length] <= c'7':
            break
        code[0] = code[0] * 8 + data[length] - c'0'
        length += 1
    if length == 1:  # Python keeps the backslash of an unknown escape.
        code[0] = c'\\'
    return length


cdef inline int unescape(const byte* data, Py_ssize_t size, bint is_python, Buffer* text) except -2:
    """Decode the escape at `data` into `text`, and return its length."""
    cdef unsigned code = 0
    cdef int length = 2
    cdef int trailing
    if size < 2:
        return INCOMPLETE
    cdef byte letter = data[1]
    if letter == c'n':
        code = c'\n'
    elif letter == c'"' or letter == c'\\' or (letter == c'/' and not is_python):
        code = letter
    elif letter == c't' or letter == c'r' or letter == c'b' or letter == c'f':
        code = 9 if letter == c't' else 13 if letter == c'r' else 8 if letter == c'b' else 12
    elif letter == c'u':
        length = read_utf16(data, size, &code)
    elif not is_python:
        return INVALID
    elif letter == c'\n':
        return 2
    else:
        length = read_python_escape(data, size, &code)
    if length <= 0:
        return length
    if code < 0x80:
        put(text, code)
        return length
    if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
        code = REPLACEMENT
    trailing = 1 if code < 0x800 else 2 if code < 0x10000 else 3
    put(text, <byte>(0xFF80 >> trailing) | code >> 6 * trailing)
    while trailing:
        trailing -= 1
        put(text, 0x80 | (code >> 6 * trailing) & 0x3F)
    return length
