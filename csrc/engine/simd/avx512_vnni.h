/* AVX-512 with BW, DQ, VL and VNNI: 32 registers of 512 bits. */
#pragma once
#include <immintrin.h>

#define LANES 16
#define ATTENTION_VECTORS 2
#define ATTENTION_QUERIES 8
#define COLUMN_TILE 6
#define NARROW_SUMS 0
#define X86(name) _mm512_##name
typedef __m512i integers;
typedef __m256i half_integers;
#include "x86.h"

INLINE words spread_group(four_words group) { return (words)_mm512_broadcast_i32x4((__m128i)group); }
INLINE floats widen_signed_bytes(const char *first) { return to_floats((words)_mm512_cvtepi8_epi32((__m128i)AT(four_words, first))); }
INLINE int any(ints where) { return _mm512_movepi32_mask((integers)where); }
INLINE halves low_halves(words x) { return (halves)_mm512_cvtepi32_epi16((integers)x); }

INLINE integers gather_groups(const char *first, size_t stride) {
    integers all = _mm512_broadcast_i32x4((__m128i)AT(four_words, first));
    UNROLLED for (int i = 1; i < 4; i++)
        all = _mm512_mask_broadcast_i32x4(all, 15 << 4 * i, (__m128i)AT(four_words, first + i * stride));
    return all;
}

/* Half the loads of two calls of `rows_to_lanes`. */
#define HAS_WIDE_ROWS_TO_LANES
INLINE void wide_rows_to_lanes(const char *first, size_t stride, words out[8]) {
    integers r[8];
    words t[8];
    UNROLLED for (int i = 0; i < 8; i++)
        r[i] = _mm512_inserti64x4(_mm512_castsi256_si512((__m256i)AT(halves, first + i * stride)),
                                  (__m256i)AT(halves, first + (i + 8) * stride), 1);
    transpose_words(r, t), transpose_words(r + 4, t + 4);
    UNROLLED for (int i = 0; i < 8; i++) {
        const integers order = (integers){0, 1, 8, 9, 4, 5, 12, 13} + i / 4 * 2;
        out[i] = (words)_mm512_permutex2var_epi64((integers)t[i % 4], order, (integers)t[i % 4 + 4]);
    }
}

INLINE void store_as_bytes(int8_t out[32], const ints values[2]) {
    UNROLLED for (int i = 0; i < 2; i++) AT(four_words, out + 16 * i) = (four_words)_mm512_cvtsepi32_epi8((integers)values[i]);
}

INLINE words dot_pairs(words sums, words a, words b) {
    return (words)_mm512_dpwssd_epi32((integers)sums, (integers)a, (integers)b);
}

INLINE words dot_bytes(words sums, words weights, words inputs) {
    return (words)_mm512_dpbusd_epi32((integers)sums, (integers)weights, (integers)inputs);
}

INLINE void widen_transposed(const uint16_t *const *rows, int64_t size, float *out, int64_t stride) {
    const integers by_row = {0, 1, 8, 9, 2, 3, 10, 11}; /* 8 halves of row i, 8 of row i + 8, and the next 8 of each */
    for (int64_t d = 0; d < size; d += 16) {
        integers r[8];
        UNROLLED for (int i = 0; i < 8; i++)
            r[i] = _mm512_permutex2var_epi64(_mm512_castsi256_si512((__m256i)AT(halves, rows[i] + d)), by_row,
                                             _mm512_castsi256_si512((__m256i)AT(halves, rows[i + 8] + d)));
        transpose_halves(r);
        UNROLLED for (int i = 0; i < 8; i++) {
            store(out + (d + i) * stride, _mm512_cvtph_ps(_mm512_castsi512_si256(r[i])));
            store(out + (d + i + 8) * stride, _mm512_cvtph_ps(_mm512_extracti64x4_epi64(r[i], 1)));
        }
    }
}
