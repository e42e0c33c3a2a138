from libc.stdint cimport int32_t, int64_t


cdef extern from "engine/kernels.h" nogil:
    enum:
        APOLLIA_HEAD_STEP
        APOLLIA_MAX_HEAD
        APOLLIA_PANEL
        APOLLIA_SUM_BLOCK

    ctypedef struct apollia_attention:
        const char *q
        const char *k
        const char *v
        const char *mask
        const int32_t *cells
        float *out
        int64_t slices, rows, heads, kv_heads, key_size, value_size, columns, cell_count
        size_t q_row, q_head, q_slice, k_cell, k_head, v_cell, v_head, mask_row, mask_slice
        float scale

    ctypedef enum apollia_format:
        APOLLIA_Q8_0
        APOLLIA_Q4_K
        APOLLIA_Q5_K
        APOLLIA_Q6_K

    ctypedef struct apollia_matmul:
        const char *weights
        const char *input
        float *out
        int64_t depth, rows, columns
        size_t input_column, weight_row
        apollia_format format

    ctypedef struct apollia_kernels:
        const char *name
        size_t (*attention_scratch)(const apollia_attention *, int) noexcept nogil
        void (*attention)(const apollia_attention *, int, int, char *) noexcept nogil
        size_t (*matmul_scratch)(const apollia_matmul *, int) noexcept nogil
        void (*matmul)(const apollia_matmul *, int, int, char *) noexcept nogil
        float (*maximum)(const float *, int64_t) noexcept nogil
        void (*exponentials)(const float *, int64_t, float, float, float *) noexcept nogil
        void (*block_sums)(const float *, int64_t, float, float *) noexcept nogil


cdef const apollia_kernels *choose_kernels(bint portable) except NULL
