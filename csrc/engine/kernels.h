/* The engine's vector kernels. Each instruction set fills one table, picked at run time. */
#ifndef APOLLIA_ENGINE_KERNELS_H
#define APOLLIA_ENGINE_KERNELS_H

#include <stddef.h>
#include <stdint.h>

enum {
    APOLLIA_HEAD_STEP = 32, /* head sizes are multiples of this */
    APOLLIA_MAX_HEAD = 256,
    APOLLIA_Q8_BLOCK = 32,  /* weights that share a scale */
    APOLLIA_PANEL = 16,     /* weight rows are multiples of this */
    APOLLIA_SUM_BLOCK = 256,
};

/* Strides are in bytes. A query row belongs to one slice; `cells`, when given, maps each slice's
 * mask columns to K and V rows. Mask entries are 0 or -inf. */
typedef struct {
    const char *q, *k, *v, *mask; /* f32, f16, f16, f16 */
    const int32_t *cells;
    float *out; /* [slice][row][head][value_size] */
    int64_t slices, rows, heads, kv_heads, key_size, value_size, columns, cell_count;
    size_t q_row, q_head, q_slice, k_cell, k_head, v_cell, v_head, mask_row, mask_slice;
    float scale;
} apollia_attention;

/* Numbered as in GGUF files. */
typedef enum { APOLLIA_Q8_0 = 8, APOLLIA_Q4_K = 12, APOLLIA_Q5_K = 13, APOLLIA_Q6_K = 14 } apollia_format;

/* out[column][row] = weights[row] . input[column], with the weights' rows back to back. */
typedef struct {
    const char *weights, *input;
    float *out;
    int64_t depth, rows, columns;
    size_t input_column, weight_row;
    apollia_format format;
} apollia_matmul;

/* Each of `threads` threads makes the same call with its own `thread`. The scratch memory is shared,
 * 64-byte aligned, and zeroed before attention first uses it. */
typedef struct {
    const char *name;
    size_t (*attention_scratch)(const apollia_attention *, int threads);
    void (*attention)(const apollia_attention *, int thread, int threads, char *scratch);
    size_t (*matmul_scratch)(const apollia_matmul *, int threads); /* both NULL where llama.cpp's serves */
    void (*matmul)(const apollia_matmul *, int thread, int threads, char *scratch);
    float (*maximum)(const float *values, int64_t count);
    /* weights = exp((logits - top) * sharpness), and 0 for NaN */
    void (*exponentials)(const float *logits, int64_t count, float top, float sharpness, float *weights);
    /* One sum per APOLLIA_SUM_BLOCK weights, of those that reach `least`. */
    void (*block_sums)(const float *weights, int64_t count, float least, float *sums);
} apollia_kernels;

const apollia_kernels *apollia_portable_kernels(void);
/* The portable table, unless the CPU runs a faster one. */
const apollia_kernels *apollia_best_kernels(void);

#endif
