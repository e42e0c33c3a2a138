/* What AVX2 and AVX-VNNI share: sixteen registers of 256 bits. */
#pragma once
#include <immintrin.h>

#define LANES 8
#define ATTENTION_VECTORS 4
#define ATTENTION_QUERIES 3
#define COLUMN_TILE 4
#define X86(name) _mm256_##name
typedef __m256i integers;
typedef __m128i half_integers;
#include "x86.h"

INLINE words spread_group(four_words group) { return (words)_mm256_broadcastsi128_si256((__m128i)group); }
INLINE floats widen_signed_bytes(const char *first) { return to_floats((words)_mm256_cvtepi8_epi32(_mm_loadu_si64(first))); }
INLINE int any(ints where) { return _mm256_movemask_ps((__m256)where); }

INLINE integers gather_groups(const char *first, size_t stride) {
    return _mm256_loadu2_m128i((const __m128i_u *)(first + stride), (const __m128i_u *)first);
}

INLINE halves low_halves(words x) {
    integers packed = (integers)shuffle_bytes(x, (words){0x05040100, 0x0D0C0908, 0, 0, 0x05040100, 0x0D0C0908});
    return (halves)_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0x08));
}

INLINE void store_as_bytes(int8_t out[32], const ints v[4]) {
    integers packed = _mm256_packs_epi16(_mm256_packs_epi32((integers)v[0], (integers)v[1]),
                                         _mm256_packs_epi32((integers)v[2], (integers)v[3]));
    AT(words, out) = (words)_mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/* Shuffling before widening moves half the bytes. */
INLINE void widen_transposed(const uint16_t *const *rows, int64_t size, float *out, int64_t stride) {
    for (int64_t d = 0; d < size; d += 16) {
        integers r[8];
        UNROLLED for (int i = 0; i < 8; i++) r[i] = (integers)AT(words, rows[i] + d);
        transpose_halves(r);
        UNROLLED for (int i = 0; i < 8; i++) {
            store(out + (d + i) * stride, _mm256_cvtph_ps(_mm256_castsi256_si128(r[i])));
            store(out + (d + i + 8) * stride, _mm256_cvtph_ps(_mm256_extracti128_si256(r[i], 1)));
        }
    }
}
