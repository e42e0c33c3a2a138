# cython: language_level=3
"""Reads a whole vocabulary. Through ctypes, a quarter of a million tokens would take seconds."""

from libc.stdint cimport int32_t, uintptr_t

from apollia_core.libllama.library import address_of

cdef extern from "<stdbool.h>":
    ctypedef bint c_bool "bool"

ctypedef int32_t (*ToPiece)(void *, int32_t, char *, int32_t, int32_t, c_bool) noexcept
ctypedef int (*AttributesOf)(void *, int32_t) noexcept
ctypedef c_bool (*IsEnd)(void *, int32_t) noexcept


def read_pieces(uintptr_t vocabulary, int32_t start, int32_t stop):
    """What each token of the range writes, control tokens included."""
    cdef ToPiece to_piece = <ToPiece><uintptr_t>address_of("llama_token_to_piece")
    cdef bytearray buffer = bytearray(64)
    cdef list pieces = []
    cdef int32_t token, size
    for token in range(start, stop):
        while (size := to_piece(<void *>vocabulary, token, buffer, len(buffer), 0, True)) < 0:
            buffer = bytearray(-size)
        pieces.append((<char *>buffer)[:size])
    return pieces


def find_with_attributes(uintptr_t vocabulary, int32_t size, int wanted):
    """The tokens that have any of the `wanted` attributes, each with all of its own."""
    cdef AttributesOf attributes_of = <AttributesOf><uintptr_t>address_of("llama_vocab_get_attr")
    cdef dict found = {}
    cdef int32_t token
    cdef int attributes
    for token in range(size):
        attributes = attributes_of(<void *>vocabulary, token)
        if attributes & wanted:
            found[token] = attributes
    return found


def find_end_tokens(uintptr_t vocabulary, int32_t size):
    cdef IsEnd is_end = <IsEnd><uintptr_t>address_of("llama_vocab_is_eog")
    cdef int32_t token
    return [token for token in range(size) if is_end(<void *>vocabulary, token)]
