# cython: language_level=3, boundscheck=False, wraparound=False
"""Bytes in on one thread, text out on an event loop.

Stop strings are matched on bytes as they arrive and UTF-8 is decoded as it leaves, so the text never
depends on where the input was cut. The lock is never held while a callback runs.
"""

import threading

import anyio
from anyio.lowlevel import checkpoint

from apollia_core.streaming.waking import waker

cimport cython
from cpython.unicode cimport PyUnicode_DecodeUTF8Stateful
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, memmove


cdef inline Py_ssize_t step(StopMatcher *matcher, Py_ssize_t matched, char byte) noexcept nogil:
    while matched and matcher.pattern[matched] != byte:
        matched = matcher.fallback[matched - 1]
    return matched + (matcher.pattern[matched] == byte)


@cython.final
cdef class TokenStream:
    """A bounded buffer from a producing thread to one `async for`.

    The text ends before the first of the `stop` strings to be completed. Bytes that are not UTF-8
    become U+FFFD. `write` waits while `capacity` bytes are unread.
    """

    def __cinit__(self, stop=(), *, Py_ssize_t capacity=1 << 20):
        cdef Py_ssize_t i
        cdef StopMatcher *matcher
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(text, str) and text for text in stops):
            raise ValueError(f"stop strings must be non-empty strings, got {stop!r}")
        if capacity < 4:
            raise ValueError(f"capacity must hold a character of 4 bytes, got {capacity}")
        self._capacity = capacity
        self._stopped_by = -1
        # Longest first: of two that end together, the one that starts sooner wins.
        self._stops = sorted([text.encode() for text in stops], key=len, reverse=True)
        self._matchers = <StopMatcher *>calloc(len(stops) + 1, sizeof(StopMatcher))
        if self._matchers == NULL:
            raise MemoryError
        for pattern in self._stops:
            matcher = &self._matchers[self._matcher_count]
            matcher.pattern, matcher.size = pattern, len(pattern)
            matcher.fallback = <Py_ssize_t *>calloc(matcher.size, sizeof(Py_ssize_t))
            if matcher.fallback == NULL:
                raise MemoryError
            self._matcher_count += 1
            for i in range(1, matcher.size):
                matcher.fallback[i] = step(matcher, matcher.fallback[i - 1], matcher.pattern[i])

    def __dealloc__(self):
        cdef Py_ssize_t i
        for i in range(self._matcher_count):
            free(self._matchers[i].fallback)
        free(self._matchers)
        free(self._buffer)

    @property
    def stopped_by(self):
        """The stop string that ended the text, or None."""
        with self._lock:
            found = self._stopped_by
        return self._stops[found].decode() if found >= 0 else None

    def write(self, data):
        """Add bytes, first waiting for room. Returns False once no more are wanted."""
        cdef bytes chunk = data if type(data) is bytes else bytes(memoryview(data))
        if self._is_full():
            drained = threading.Event()
            if self.notify_when_drained(drained.set):
                drained.wait()
        return self.push(chunk, len(chunk)) == 1

    def write_nowait(self, bytes data not None):
        """`write` for a producer that must not wait, and paces itself with `notify_when_drained`."""
        return self.push(data, len(data)) == 1

    def read_nowait(self):
        """The text that is ready, for a reader on the writer's own thread."""
        return self._take(None) or ""

    def notify_when_drained(self, callback):
        """If the buffer is full, return True and have `callback` run when it no longer is."""
        with self._lock:
            if self._is_full():
                self._wake_writer = callback
                return True
        return False

    def close(self, error=None):
        """End the stream, from either side. The reader gets what is buffered, and then `error`."""
        if self._error is None:
            self._error = error
        self.finish()

    cdef int push(self, const char *data, Py_ssize_t size) except -1 nogil:
        """`write_nowait` for compiled callers, with or without the GIL."""
        cdef int is_open
        cdef bint wake
        with self._lock:
            is_open = 0 if self._closed else self._append(data, size)
            wake = self._reader_waits and (self._closed or self._size > self._held)
        if is_open < 0:
            with gil:
                raise MemoryError
        if wake:
            self._wake()
        return is_open

    cdef int finish(self) except -1 nogil:
        """`close` for compiled callers."""
        with self._lock:
            self._closed = True
            self._held = 0
        return self._wake()

    cdef bint _is_full(self) noexcept nogil:
        return not self._closed and self._size - self._held >= self._capacity

    cdef bint _is_readable(self) noexcept:
        with self._lock:  # A compiled producer does not hold the GIL.
            return self._closed or self._size > self._held

    cdef int _append(self, const char *data, Py_ssize_t size) noexcept nogil:
        cdef Py_ssize_t i, m
        cdef char *grown
        cdef StopMatcher *matcher
        if size == 0:
            return 1
        if self._size + size > self._allocated:
            grown = <char *>realloc(self._buffer, 2 * (self._size + size))
            if grown == NULL:
                return -1
            self._buffer, self._allocated = grown, 2 * (self._size + size)
        memcpy(self._buffer + self._size, data, size)
        for i in range(size if self._matcher_count else 0):
            self._held = 0
            for m in range(self._matcher_count):
                matcher = &self._matchers[m]
                matcher.matched = step(matcher, matcher.matched, data[i])
                if matcher.matched == matcher.size:
                    self._size += i + 1 - matcher.size
                    self._held, self._stopped_by, self._closed = 0, m, True
                    return 0
                self._held = max(self._held, matcher.matched)
        self._size += size
        return 1

    cdef int _wake(self) except -1 nogil:
        with gil:
            wake_writer = None
            with self._lock:
                wake_reader, self._wake_reader, self._reader_waits = self._wake_reader, None, False
                if not self._is_full():
                    wake_writer, self._wake_writer = self._wake_writer, None
            if wake_reader is not None:
                wake_reader()
            if wake_writer is not None:
                wake_writer()
        return 0

    cdef str _take(self, wake):
        """The text that is ready, or None at the end. If there is none yet, `wake` is kept for later."""
        cdef Py_ssize_t used
        cdef str text = ""
        with self._lock:
            used = self._size - self._held
            if used:
                text = PyUnicode_DecodeUTF8Stateful(
                    self._buffer, used, "replace", NULL if self._closed else &used
                )
                self._size -= used
                memmove(self._buffer, self._buffer + used, self._size)
            if not text:
                if self._closed:
                    return None
                self._wake_reader, self._reader_waits = wake, True
        if text and self._wake_writer is not None:
            self._wake()
        return text

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self._is_readable():
            await checkpoint()  # A fast producer must not starve the loop's other tasks.
        while True:
            ready = anyio.Event()
            text = self._take(waker(ready))
            if text is None:
                raise self._error or StopAsyncIteration
            if text:
                return text
            await ready.wait()
