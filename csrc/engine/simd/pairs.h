/* Rounds floats to pairs of 16-bit integers, where those multiply twice as fast (FAST_PAIRS).
 *
 * A vector is scaled until its length, or its largest element, is at the limit. Up to MOST_PAIRED elements, that rounds
 * it less than f16 would. In each 2 * LANES elements, the first LANES are paired with the others. */
#pragma once
#include "primitives.h"

enum { MOST_PAIRED = 256 };

#if FAST_PAIRS
#define LONGEST 46000.0f /* The dot product of two vectors of this length fits 32 bits. */
#define LARGEST 32500.0f

/* From the sum of a vector's squares and the largest of them. */
INLINE floats factor_to_fit(floats squares, floats top, const float length) {
    const floats square = larger(squares * (LARGEST / length * LARGEST / length), top) + 1e-30f;
    return (floats)(0x5F3759DF - ((words)square >> 1)) * (LARGEST / 1.035f); /* an inverse root, within 3.5% */
}

INLINE words paired(floats low, floats high) { return ((words)rounded(low) & 0xFFFF) | (words)rounded(high) << 16; }

/* One vector whose elements lie side by side. Returns what 1 stands for in the result, its step. */
INLINE float pair_across(const float *values, int64_t count, void *out) {
    floats squares = {0}, top = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        const floats square = load(values + i) * load(values + i);
        squares += square, top = larger(square, top);
    }
    const floats factor = factor_to_fit(splat(lane_sum(squares)), splat(lane_max(top)), LONGEST);
    for (int64_t i = 0; i < count; i += 2 * LANES)
        AT(words, (char *)out + 2 * i) = paired(load(values + i) * factor, load(values + i + LANES) * factor);
    return lane_sum(squares) < INFINITY ? 1 / factor[0] : INFINITY;
}

/* The factors of LANES vectors, one in each lane, whose elements lie `stride` floats apart. */
INLINE floats factors_down(const float *first, int64_t count, int64_t stride, const float length) {
    floats squares[4] = {0}, tops[4] = {0};
    for (int64_t i = 0; i < count; i += 4)
        UNROLLED for (int j = 0; j < 4; j++) {
            const floats square = load(first + (i + j) * stride) * load(first + (i + j) * stride);
            squares[j] += square;
            if (length > LARGEST) tops[j] = larger(square, tops[j]);
        }
    const floats top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
    return factor_to_fit(squares[0] + squares[1] + squares[2] + squares[3], top, length);
}

/* Rounds those vectors in place, and returns their steps. */
INLINE floats pair_down(float *first, int64_t count, int64_t stride, floats factors) {
    const float *low = first;
    for (int64_t i = 0; i < count; i += 2 * LANES, low += LANES * stride)
        UNROLLED for (int j = 0; j < LANES; j++, low += stride, first += stride)
            AT(words, first) = paired(load(low) * factors, load(low + LANES * stride) * factors);
    return 1 / factors;
}
#endif
