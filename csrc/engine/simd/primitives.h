/* What an instruction set must provide. A target names its header in SIMD.
 *
 * That header also defines LANES; IN_REGISTER(x), which pins a vector to a register; and the register tiles:
 * ATTENTION_QUERIES by ATTENTION_VECTORS, and COLUMN_TILE by PANEL_VECTORS. FAST_PAIRS says that
 * `dot_pairs` multiplies faster than floats do. */
#pragma once
#ifndef SIMD
#define SIMD "portable.h"
#endif
#include SIMD

INLINE floats larger(floats a, floats b); /* b where a is NaN */
INLINE float lane_max(floats x);
INLINE int any(ints where);
INLINE words zero_extended(halves x);
INLINE floats widen(const void *f16);
/* out[d * stride + lane] = rows[lane][d], from f16 */
INLINE void widen_transposed(const uint16_t *const *rows, int64_t size, float *out, int64_t stride);
INLINE floats widen_signed_bytes(const char *first);
/* out[i] holds, in lane r, bytes 4i to 4i+3 of the row at `first + r * stride`. */
INLINE void rows_to_lanes(const char *first, size_t stride, words out[4]);

#ifdef COLUMN_TILE /* Without the rest, a target leaves matrix products to llama.cpp. */
INLINE ints rounded(floats x);
INLINE halves low_halves(words x);
INLINE words spread_group(four_words group);
INLINE void store_as_bytes(int8_t out[32], const ints values[32 / LANES]);
#ifndef HAS_WIDE_ROWS_TO_LANES
INLINE void wide_rows_to_lanes(const char *first, size_t stride, words out[8]) {
    UNROLLED for (int i = 0; i < 2; i++) rows_to_lanes(first + 16 * i, stride, out + 4 * i);
}
#endif
/* table[16 * (i / 16) + indices[i]] for each byte i, or 0 for an index of 128 */
INLINE words shuffle_bytes(words table, words indices);
#if FAST_PAIRS
INLINE words sign_extended(halves signed_bytes); /* to 16 bits */
#endif
/* Adds to each lane the products of its two pairs of signed 16-bit numbers. */
INLINE words dot_pairs(words sums, words a, words b);
/* Adds to each lane the products of its four weights and four signed inputs.
 *
 * With NARROW_SUMS a lane is two 16-bit sums of two products each, and weights are below 128. Otherwise
 * it is one sum, and a weight that may be negative comes with BYTE_BIAS added. */
INLINE words dot_bytes(words sums, words weights, words inputs);
#endif
