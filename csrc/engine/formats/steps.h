/* The steps and offsets of a super-block's sub-blocks, from the 16 bytes that hold them. */
#pragma once
#include "../simd/primitives.h"
#include "table.h"

#define EACH_BYTE(value) (0x01010101u * (value))
#define LESS_32(x) (((x) + EACH_BYTE(0x60)) ^ EACH_BYTE(0x80)) /* in each byte, for x < 64 */

/* Writes a signed byte for each sub-block. A format with a `zero` has its steps for offsets.
 * Word is one row's word, or a vector with a row in each lane. */
#define DEFINE_READ_STEPS(name, Word) \
    INLINE void name(const Format *f, const Word head[4], Word steps[4], Word offsets[4]) { \
        UNROLLED for (int i = 0; i < SUPER / f->sub_block / 4; i++) { \
            if (f->steps == STEPS_Q2) { \
                steps[i] = head[i] & EACH_BYTE(15); \
                offsets[i] = head[i] >> 4 & EACH_BYTE(15); \
            } else if (f->steps == STEPS_Q3) { \
                Word low = head[1 + i % 2] >> i / 2 * 4 & EACH_BYTE(15); \
                steps[i] = LESS_32(low | (head[3] >> 2 * i & EACH_BYTE(3)) << 4); \
            } else if (f->steps == STEPS_Q4) { \
                steps[i] = i ? (head[3] & EACH_BYTE(15)) | (head[1] >> 2 & EACH_BYTE(48)) : head[1] & EACH_BYTE(63); \
                offsets[i] = i ? (head[3] >> 4 & EACH_BYTE(15)) | (head[2] >> 2 & EACH_BYTE(48)) : head[2] & EACH_BYTE(63); \
            } else if (f->steps == STEPS_IQ4) { \
                Word low = head[1] >> 16 * i & 0xFFFF, high = head[0] >> (16 + 8 * i) & 0xFF; \
                low = (low | low << 8) & 0x00FF00FF, high |= high << 12; \
                steps[i] = LESS_32(((low | low << 4) & EACH_BYTE(15)) | ((high | high << 6) & EACH_BYTE(3)) << 4); \
            } else { \
                steps[i] = head[i]; \
            } \
            if (!f->offset_scale_at) offsets[i] = steps[i]; \
        } \
    }

DEFINE_READ_STEPS(read_row_steps, uint32_t)
DEFINE_READ_STEPS(read_lane_steps, words)
