# A growing byte array. Zeroed memory is an empty one; its owner frees `data`.
from cpython.mem cimport PyMem_Realloc
from libc.string cimport memcpy

ctypedef unsigned char byte

cdef struct Buffer:
    byte* data
    Py_ssize_t size
    Py_ssize_t capacity


cdef inline int reserve(Buffer* buffer, Py_ssize_t extra) except -1:
    cdef Py_ssize_t capacity
    cdef void* data
    if buffer.size + extra >= buffer.capacity:
        capacity = max(buffer.size + extra + 64, 2 * buffer.capacity)
        data = PyMem_Realloc(buffer.data, capacity)
        if data == NULL:
            raise MemoryError()
        buffer.data = <byte*>data
        buffer.capacity = capacity
    return 0


cdef inline int append(Buffer* buffer, const void* data, Py_ssize_t size) except -1:
    if size:
        reserve(buffer, size)
        memcpy(buffer.data + buffer.size, data, size)
        buffer.size += size
    return 0


cdef inline int put(Buffer* buffer, byte value) except -1:
    reserve(buffer, 1)
    buffer.data[buffer.size] = value
    buffer.size += 1
    return 0


cdef inline int append_escaped(Buffer* buffer, const byte* data, Py_ssize_t size) except -1:
    """Append as the inside of a JSON string."""
    cdef const char* digits = b"0123456789abcdef"
    cdef Py_ssize_t i
    for i in range(size):
        if data[i] == c'\n':
            append(buffer, <const char*>b"\\n", 2)
        elif data[i] < 0x20:
            append(buffer, <const char*>b"\\u00", 4)
            put(buffer, digits[data[i] >> 4])
            put(buffer, digits[data[i] & 15])
        else:
            if data[i] == c'"' or data[i] == c'\\':
                put(buffer, c'\\')
            put(buffer, data[i])
    return 0


cdef inline bint is_space(byte value) noexcept:
    return value == c' ' or value == c'\n' or value == c'\t' or value == c'\r'


cdef inline bint is_alphanumeric(byte value) noexcept:
    return c'a' <= (value | 0x20) <= c'z' or c'0' <= value <= c'9' or value == c'_' or value >= 0x80


cdef inline Py_ssize_t whole_characters(const byte* data, Py_ssize_t start, Py_ssize_t end) noexcept nogil:
    """`end`, or the start of a UTF-8 character that `end` cuts."""
    cdef Py_ssize_t back
    cdef byte lead
    for back in range(1, min(end - start, 3) + 1):
        lead = data[end - back]
        if lead < 0x80:
            break
        if lead >= 0xC0:
            return end - back if back < (2 if lead < 0xE0 else 3 if lead < 0xF0 else 4) else end
    return end
