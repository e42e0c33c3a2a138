from libc.stdint cimport int32_t, int64_t


cdef extern from "engine/kernels.h" nogil:
    enum:
        APOLLIA_HEAD_STEP
        APOLLIA_MAX_HEAD
        APOLLIA_ROW_STEP
        APOLLIA_SUM_BLOCK

    ctypedef struct apollia_attention:
        const char *q
        const char *k
        const char *v
        const char *mask
        const int32_t *cells
        const float *sinks
        float *out
        int64_t slices, rows, heads, kv_heads, key_size, value_size, columns, cell_count
        size_t q_row, q_head, q_slice, k_cell, k_head, v_cell, v_head, mask_row, mask_slice
        float scale
        bint may_round, in_bytes

    ctypedef struct apollia_matmul:
        const char *weights
        const char *input
        const char *choices
        float *out
        int64_t depth, rows, experts, tokens, slots, inputs_per_token
        size_t input_stride, choices_stride
        int type

    ctypedef struct apollia_thread:
        int index, count, most
        char *scratch

    ctypedef struct apollia_kernels:
        const char *name
        size_t (*attention_scratch)(const apollia_attention *, int) noexcept nogil
        void (*attention)(const apollia_attention *, apollia_thread) noexcept nogil
        int (*depth_step)(int) noexcept nogil
        size_t (*matmul_scratch)(const apollia_matmul *, int) noexcept nogil
        void (*matmul)(const apollia_matmul *, apollia_thread) noexcept nogil
        void (*normalise)(const float *, const float *, int64_t, float, float *) noexcept nogil
        float (*maximum)(const float *, int64_t) noexcept nogil
        void (*exponentials)(const float *, int64_t, float, float, float *) noexcept nogil
        void (*block_sums)(const float *, int64_t, float, float *) noexcept nogil


cdef const apollia_kernels *kernels_named(str name) except NULL
cdef const apollia_kernels *choose_kernels(bint portable) except NULL
