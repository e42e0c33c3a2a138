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

INLINE void store_as_bytes(int8_t out[32], const ints values[8]) {
    UNROLLED for (int i = 0; i < 4; i++)
        vst1_s8(out + 8 * i, vqmovn_s16(vcombine_s16(vqmovn_s32(values[2 * i]), vqmovn_s32(values[2 * i + 1]))));
}

INLINE words shuffle_bytes(words table, words indices) { return (words)vqtbl1q_u8((bytes)table, (bytes)indices); }

INLINE words dot_pairs(words sums, words a, words b) {
    int32x4_t low = vmull_s16(vget_low_s16((shorts)a), vget_low_s16((shorts)b));
    return sums + (words)vpaddq_s32(low, vmull_high_s16((shorts)a, (shorts)b));
}

INLINE words dot_bytes(words sums, words weights, words inputs) {
    return (words)vdotq_s32((ints)sums, (int8x16_t)weights, (int8x16_t)inputs);
}
