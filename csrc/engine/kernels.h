/* The engine's vector kernels. Each instruction set fills one table, picked at run time.
 *
 *   simd/     a few primitives for each instruction set
 *   formats/  one table entry for each way of storing weights, and the code that reads such an entry
 *   ops/      the operations, written once in terms of those two
 *   targets/  one file for each instruction set, which compiles the operations with its primitives */
#ifndef APOLLIA_ENGINE_KERNELS_H
#define APOLLIA_ENGINE_KERNELS_H

#include <stddef.h>
#include <stdint.h>

enum {
    APOLLIA_HEAD_STEP = 32, /* head sizes are multiples of this */
    APOLLIA_MAX_HEAD = 512,
    APOLLIA_ROW_STEP = 16, /* the number of weight rows is a multiple of this */
    APOLLIA_SUM_BLOCK = 256,
};

/* Strides are in bytes. A query row belongs to one slice; `cells`, when given, maps each slice's
 * mask columns to K and V rows. Mask entries are 0 or -inf. */
typedef struct {
    const char *q, *k, *v, *mask; /* f32, f16, f16, f16 */
    const int32_t *cells;
    const float *sinks; /* if given, a score for each head that joins its softmax and has no value */
    float *out;         /* [slice][row][head][value_size] */
    int64_t slices, rows, heads, kv_heads, key_size, value_size, columns, cell_count;
    size_t q_row, q_head, q_slice, k_cell, k_head, v_cell, v_head, mask_row, mask_slice;
    float scale;
    int may_round; /* to 16-bit integers, which adds about as much error as the f16 cache has */
    int in_bytes;  /* K and V are Q8_0, not f16 */
} apollia_attention;

/* out[token][slot][row] = weights[choices[token][slot]][row] . input[token][slot]
 *
 * A token has an input for each slot, or one for all. Rows, and the experts' matrices, lie back to back.
 * A choice of -1 gives zeros. A dense layer has one expert, one slot and no `choices`. */
typedef struct {
    const char *weights, *input, *choices; /* as `type`, f32, i32 */
    float *out;
    int64_t depth, rows, experts, tokens, slots, inputs_per_token;
    size_t input_stride, choices_stride; /* in bytes, from one input vector or one token to the next */
    int type;                            /* as GGUF files number it */
} apollia_matmul;

/* `count` threads make the same call at the same time, each with its own `index`. They share `scratch`,
 * which is sized for `most` threads, aligned to 128 bytes, zeroed at first, and kept for one operation. */
typedef struct {
    int index, count, most;
    char *scratch;
} apollia_thread;

typedef struct {
    const char *name;
    float (*maximum)(const float *values, int64_t count);
    /* weights = exp((logits - top) * sharpness), and 0 for NaN */
    void (*exponentials)(const float *logits, int64_t count, float top, float sharpness, float *weights);
    /* One sum per APOLLIA_SUM_BLOCK weights, of those that reach `least`. */
    void (*block_sums)(const float *weights, int64_t count, float least, float *sums);
    size_t (*attention_scratch)(const apollia_attention *, int most_threads);
    void (*attention)(const apollia_attention *, apollia_thread);
    /* What `depth` must be a multiple of, or 0 for a type with no kernel. */
    int (*depth_step)(int type);
    size_t (*matmul_scratch)(const apollia_matmul *, int most_threads);
    void (*matmul)(const apollia_matmul *, apollia_thread);
    /* out = row / sqrt(mean(row^2) + epsilon) * gains, for a size that is a multiple of APOLLIA_HEAD_STEP */
    void (*normalise)(const float *row, const float *gains, int64_t size, float epsilon, float *out);
} apollia_kernels;

/* The tables that this CPU can run, fastest first. The last is the portable one, and then comes NULL. */
const apollia_kernels *apollia_runnable_kernels(int rank);

#endif
