/* The ways of storing weights. A row is a run of blocks, and an entry says where a block keeps what.
 *
 * A weight is `scale * step * (level(code) - zero) - offset_scale * offset`. Its code has its low bits in one
 * plane, and any others in a second. Steps and offsets are small integers, one for each sub-block. */
#pragma once
#include <stdint.h>

enum { BLOCK = 32, SUPER = 256 };

/* Fields of `bits` bits, from byte `at` on. Each `run` bytes hold `run` weights in their lowest fields,
 * then the next `run` weights in the fields above, and so on. */
typedef struct {
    int at, bits, run;
} Plane;

typedef enum { CODES, F16, BF16 } Storage;
typedef enum { NO_STEPS, STEPS_Q2, STEPS_Q3, STEPS_Q4, STEPS_Q6, STEPS_IQ4 } Steps; /* see steps.h */

typedef struct {
    int weights, bytes; /* of a block */
    Storage storage;
    Plane low, high;
    int zero;
    const int8_t *levels;          /* of the 16 codes, where a code is not its own level */
    int is_signed;                 /* levels take a whole signed byte */
    int scale_at, offset_scale_at; /* f16 numbers; 0 for no offsets */
    int scale_is_exponent;         /* one byte e, for 2^(e - 128) */
    Steps steps;
    int steps_at, sub_block; /* 16 bytes that hold the steps, and the weights that share one */
    int in_panels;           /* Not of the format: set on the copy that is used when rows are unpacked. */
} Format;

static const int8_t NONLINEAR[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
static const int8_t FP4_PLUS_12[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

/* X(name, number in GGUF files, fields of Format) */
#define FORMATS(X) \
    X(f16, 1, BLOCK, 64, .storage = F16) \
    X(bf16, 30, BLOCK, 64, .storage = BF16) \
    X(q8_0, 8, BLOCK, 34, .low = {2, 8, 32}, .is_signed = 1) \
    X(q5_0, 6, BLOCK, 22, .low = {6, 4, 16}, .high = {2, 1, 1}, .zero = 16) \
    X(q4_0, 2, BLOCK, 18, .low = {2, 4, 16}, .zero = 8) \
    X(iq4_nl, 20, BLOCK, 18, .low = {2, 4, 16}, .levels = NONLINEAR, .is_signed = 1) \
    X(mxfp4, 39, BLOCK, 17, .low = {1, 4, 16}, .levels = FP4_PLUS_12, .zero = 12, .scale_is_exponent = 1) \
    X(iq4_xs, 23, SUPER, 136, .low = {8, 4, 16}, .levels = NONLINEAR, .is_signed = 1, \
      .steps = STEPS_IQ4, .sub_block = 32) \
    X(q6_k, 14, SUPER, 210, .low = {0, 4, 64}, .high = {128, 2, 32}, .zero = 32, .scale_at = 208, \
      .steps = STEPS_Q6, .steps_at = 192, .sub_block = 16) \
    X(q5_k, 13, SUPER, 176, .low = {48, 4, 32}, .high = {16, 1, 32}, .offset_scale_at = 2, \
      .steps = STEPS_Q4, .sub_block = 32) \
    X(q4_k, 12, SUPER, 144, .low = {16, 4, 32}, .offset_scale_at = 2, .steps = STEPS_Q4, .sub_block = 32) \
    X(q3_k, 11, SUPER, 110, .low = {32, 2, 32}, .high = {0, 1, 32}, .zero = 4, .scale_at = 108, \
      .steps = STEPS_Q3, .steps_at = 92, .sub_block = 16) \
    X(q2_k, 10, SUPER, 84, .low = {16, 2, 32}, .scale_at = 80, .offset_scale_at = 82, \
      .steps = STEPS_Q2, .sub_block = 16)
