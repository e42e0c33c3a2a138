/* 128-bit vectors, which the compiler turns into NEON or SSE2. */
#pragma once
#define LANES 4
#define FAST_PAIRS 0
#define ATTENTION_VECTORS 4
#define ATTENTION_QUERIES 3
#ifndef IN_REGISTER
#define IN_REGISTER(x) (void)(x)
#endif
#include "vector.h"

INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE words zero_extended(halves x) { return __builtin_convertvector(x, words); }
INLINE floats widen_signed_bytes(const char *first) { return signed_byte(spread_word(first) >> 8 * lane_numbers(), 0); }
INLINE int any(ints where) { return where[0] | where[1] | where[2] | where[3]; }

INLINE float lane_max(floats x) {
    float top = x[0];
    UNROLLED for (int i = 1; i < LANES; i++) top = x[i] > top ? x[i] : top;
    return top;
}

#ifdef __aarch64__
#include <arm_neon.h>
INLINE floats widen(const void *f16) { return vcvt_f32_f16((float16x4_t)AT(halves, f16)); }

INLINE void rows_to_lanes(const char *first, size_t stride, words out[4]) {
    words r[4];
    UNROLLED for (int i = 0; i < 4; i++) r[i] = AT(words, first + i * stride);
    words a = vzip1q_u32(r[0], r[2]), b = vzip2q_u32(r[0], r[2]), c = vzip1q_u32(r[1], r[3]), d = vzip2q_u32(r[1], r[3]);
    out[0] = vzip1q_u32(a, c), out[1] = vzip2q_u32(a, c), out[2] = vzip1q_u32(b, d), out[3] = vzip2q_u32(b, d);
}
#else
INLINE void rows_to_lanes(const char *first, size_t stride, words out[4]) {
    UNROLLED for (int i = 0; i < 16; i++) out[i / 4][i % 4] = AT(uint32_t, first + i % 4 * stride + i / 4 * 4);
}

INLINE floats widen(const void *f16) {
    ints bits = __builtin_convertvector(AT(halves, f16), ints), magnitude = bits & 0x7FFF;
    floats normal = (floats)((magnitude << 13) + ((127 - 15) << 23));
    floats tiny = __builtin_convertvector(magnitude, floats) * 0x1p-24f;
    floats value = choose(magnitude < 0x400, tiny, normal);
    return choose(bits > 0x7FFF, -value, value);
}
#endif

INLINE void widen_transposed(const uint16_t *const *rows, int64_t size, float *out, int64_t stride) {
    for (int64_t d = 0; d < size; d += LANES) {
        floats a = widen(rows[0] + d), b = widen(rows[1] + d), c = widen(rows[2] + d), e = widen(rows[3] + d);
        UNROLLED for (int i = 0; i < LANES; i++) store(out + (d + i) * stride, (floats){a[i], b[i], c[i], e[i]});
    }
}
