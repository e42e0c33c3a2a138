# cython: language_level=3, boundscheck=False, wraparound=False
"""The rows of one forward pass."""

cimport cython
from libc.stdint cimport int8_t, int32_t, uintptr_t
from libc.stdlib cimport calloc, free


cdef struct Rows:  # llama_batch
    int32_t count
    int32_t *tokens
    float *embeddings
    int32_t *positions
    int32_t *sequence_counts
    int32_t **sequences
    int8_t *outputs

ctypedef int32_t (*Decode)(void *, Rows) noexcept nogil
ctypedef void (*Synchronize)(void *) noexcept nogil
ctypedef float *(*LogitsOf)(void *, int32_t) noexcept nogil


@cython.final
cdef class Batch:
    """llama.cpp aborts on too many rows or outputs, so both are checked here."""

    cdef Rows rows
    cdef int32_t *sequence_ids
    cdef int capacity, max_outputs, outputs
    cdef void *context
    cdef Decode llama_decode
    cdef Synchronize llama_synchronize
    cdef LogitsOf llama_get_logits_ith

    def __cinit__(self, uintptr_t context, int capacity, int max_outputs, address_of):
        cdef int i
        self.context, self.capacity, self.max_outputs = <void *>context, capacity, max_outputs
        self.llama_decode = <Decode><uintptr_t>address_of("llama_decode")
        self.llama_synchronize = <Synchronize><uintptr_t>address_of("llama_synchronize")
        self.llama_get_logits_ith = <LogitsOf><uintptr_t>address_of("llama_get_logits_ith")
        self.rows.sequences = <int32_t **>calloc(capacity, sizeof(int32_t *) + 4 * sizeof(int32_t) + 1)
        if self.rows.sequences == NULL:
            raise MemoryError
        self.rows.tokens = <int32_t *>(self.rows.sequences + capacity)
        self.rows.positions = self.rows.tokens + capacity
        self.rows.sequence_counts = self.rows.positions + capacity
        self.sequence_ids = self.rows.sequence_counts + capacity
        self.rows.outputs = <int8_t *>(self.sequence_ids + capacity)
        for i in range(capacity):
            self.rows.sequence_counts[i] = 1
            self.rows.sequences[i] = &self.sequence_ids[i]

    def __dealloc__(self):
        free(self.rows.sequences)

    def __len__(self):
        return self.rows.count

    def clear(self):
        self.rows.count = self.outputs = 0

    def add(self, const int[::1] tokens not None, int position, int sequence, int outputs):
        """Add a run of one sequence's tokens, asking for the logits of the last `outputs`."""
        cdef int i, row, count = tokens.shape[0]
        if self.rows.count + count > self.capacity or self.outputs + outputs > self.max_outputs:
            raise ValueError(f"a batch holds {self.capacity} rows and {self.max_outputs} outputs")
        for i in range(count):
            row = self.rows.count + i
            self.rows.tokens[row], self.rows.positions[row] = tokens[i], position + i
            self.sequence_ids[row], self.rows.outputs[row] = sequence, i >= count - outputs
        self.rows.count += count
        self.outputs += outputs

    def decode(self, const float[:, ::1] embeddings=None):
        """Run the pass to its end, and return llama.cpp's status. `embeddings` replace all the tokens."""
        cdef int status
        cdef Rows rows = self.rows
        if embeddings is not None:
            if embeddings.shape[0] != rows.count:
                raise ValueError(f"{embeddings.shape[0]} embeddings cannot stand for {rows.count} rows")
            rows.tokens, rows.embeddings = NULL, <float *>&embeddings[0, 0]
        with nogil:
            status = self.llama_decode(self.context, rows)
            self.llama_synchronize(self.context)
        return status

    def logits(self, int row):
        """The address of a row's logits, valid until the next pass."""
        if not (0 <= row < self.rows.count and self.rows.outputs[row]):
            raise ValueError(f"row {row} has no logits")
        return <uintptr_t>self.llama_get_logits_ith(self.context, row)
