# cython: language_level=3, boundscheck=False, wraparound=False
"""Comparisons of token arrays."""


def common_length(const int[::1] a, const int[::1] b, Py_ssize_t b_start=0):
    """How many tokens `a` and `b[b_start:]` begin with in common."""
    cdef Py_ssize_t length = 0, limit = min(a.shape[0], b.shape[0] - b_start)
    while length < limit and a[length] == b[b_start + length]:
        length += 1
    return length


def longest_echo(const int[::1] text, const int[::1] source, int longest):
    """Find the end of `text` in `source`, with a token after it.

    Returns the length of the best match, up to `longest`, and the token that followed. The latest wins a tie.
    """
    cdef Py_ssize_t last = text.shape[0] - 1, end
    cdef int length, best = 0, follower = -1
    if last < 0:
        return 0, -1
    for end in range(source.shape[0] - 2, -1, -1):
        if source[end] == text[last]:
            length = 1
            while length <= min(longest - 1, end, last) and source[end - length] == text[last - length]:
                length += 1
            if length > best:
                best, follower = length, source[end + 1]
                if best == longest:
                    break
    return best, follower
