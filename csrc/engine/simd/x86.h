/* What the x86 instruction sets share. X86(name) is the intrinsic for their `integers`. */
#pragma once
#include <immintrin.h>

#define PANEL_VECTORS 2
#define FAST_PAIRS 1
#define BYTE_BIAS 128
#ifndef IN_REGISTER
#define IN_REGISTER(x) __asm__("" : "+v"(x))
#endif
#include "vector.h"

INLINE floats larger(floats a, floats b) { return X86(max_ps)(a, b); }
INLINE ints rounded(floats x) { return (ints)X86(cvtps_epi32)(x); }
INLINE floats widen(const void *f16) { return X86(cvtph_ps)((half_integers)AT(halves, f16)); }
INLINE words zero_extended(halves x) { return (words)X86(cvtepu16_epi32)((half_integers)x); }
INLINE words sign_extended(halves signed_bytes) { return (words)X86(cvtepi8_epi16)((half_integers)signed_bytes); }
INLINE words shuffle_bytes(words table, words indices) { return (words)X86(shuffle_epi8)((integers)table, (integers)indices); }

INLINE float lane_max(floats x) {
    union { floats whole; __m128 quads[LANES / 4]; } parts = {x};
    __m128 top = parts.quads[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) top = _mm_max_ps(parts.quads[i], top);
    top = _mm_max_ps(_mm_movehl_ps(top, top), top);
    return _mm_max_ps(_mm_movehdup_ps(top), top)[0];
}

/* 16 bytes from each of LANES / 4 places. */
INLINE integers gather_groups(const char *first, size_t stride);

/* Transposes 4 by 4 words, in each 16 bytes of the vectors. */
INLINE void transpose_words(const integers r[4], words out[4]) {
    integers a = X86(unpacklo_epi32)(r[0], r[1]), b = X86(unpackhi_epi32)(r[0], r[1]);
    integers c = X86(unpacklo_epi32)(r[2], r[3]), d = X86(unpackhi_epi32)(r[2], r[3]);
    out[0] = (words)X86(unpacklo_epi64)(a, c), out[1] = (words)X86(unpackhi_epi64)(a, c);
    out[2] = (words)X86(unpacklo_epi64)(b, d), out[3] = (words)X86(unpackhi_epi64)(b, d);
}

INLINE void rows_to_lanes(const char *first, size_t stride, words out[4]) {
    integers r[4];
    UNROLLED for (int i = 0; i < 4; i++) r[i] = gather_groups(first + i * stride, 4 * stride);
    transpose_words(r, out);
}

/* Transposes 8 by 8 halves, in each 16 bytes of the vectors. */
INLINE void transpose_halves(integers rows[8]) {
    integers a[8], b[8];
    UNROLLED for (int i = 0; i < 8; i += 2) {
        a[i] = X86(unpacklo_epi16)(rows[i], rows[i + 1]);
        a[i + 1] = X86(unpackhi_epi16)(rows[i], rows[i + 1]);
    }
    UNROLLED for (int i = 0; i < 8; i += 4)
        UNROLLED for (int j = 0; j < 2; j++) {
            b[i + 2 * j] = X86(unpacklo_epi32)(a[i + j], a[i + j + 2]);
            b[i + 2 * j + 1] = X86(unpackhi_epi32)(a[i + j], a[i + j + 2]);
        }
    UNROLLED for (int i = 0; i < 8; i++)
        rows[i] = i % 2 ? X86(unpackhi_epi64)(b[i / 2], b[i / 2 + 4]) : X86(unpacklo_epi64)(b[i / 2], b[i / 2 + 4]);
}
