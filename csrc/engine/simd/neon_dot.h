/* 64-bit Arm with the dot product instructions. */
#pragma once
#include <arm_neon.h>

#define PANEL_VECTORS 4
#define COLUMN_TILE 4
#define NARROW_SUMS 0
#define BYTE_BIAS 0
#define IN_REGISTER(x) __asm__("" : "+w"(x))
#include "portable.h"

INLINE ints rounded(floats x) { return vcvtnq_s32_f32(x); }
INLINE halves low_halves(words x) { return vmovn_u32(x); }
INLINE words spread_group(four_words group) { return group; }
INLINE words zero_extended(halves x) { return vmovl_u16(x); }

INLINE void store_as_bytes(int8_t out[32], const ints values[8]) {
    UNROLLED for (int i = 0; i < 4; i++)
        vst1_s8(out + 8 * i, vqmovn_s16(vcombine_s16(vqmovn_s32(values[2 * i]), vqmovn_s32(values[2 * i + 1]))));
}

INLINE void rows_to_lanes(const char *first, size_t stride, words out[4]) {
    words r[4];
    UNROLLED for (int i = 0; i < 4; i++) r[i] = AT(words, first + i * stride);
    words a = vzip1q_u32(r[0], r[2]), b = vzip2q_u32(r[0], r[2]), c = vzip1q_u32(r[1], r[3]), d = vzip2q_u32(r[1], r[3]);
    out[0] = vzip1q_u32(a, c), out[1] = vzip2q_u32(a, c), out[2] = vzip1q_u32(b, d), out[3] = vzip2q_u32(b, d);
}

INLINE words shuffle_bytes(words table, words indices) { return (words)vqtbl1q_u8((bytes)table, (bytes)indices); }

INLINE words dot_pairs(words sums, words a, words b) {
    int32x4_t low = vmull_s16(vget_low_s16((shorts)a), vget_low_s16((shorts)b));
    return sums + (words)vpaddq_s32(low, vmull_high_s16((shorts)a, (shorts)b));
}

INLINE words dot_bytes(words sums, words weights, words inputs) {
    return (words)vdotq_s32((ints)sums, (int8x16_t)weights, (int8x16_t)inputs);
}
