/* Unpacks a stretch of LANES rows so that each row has a lane. Multiplying then needs no sum across lanes. */
#pragma once
#include "codes.h"
#include "steps.h"

/* The weights of a row that are unpacked at a time. Large ones go in short stretches, to prefetch at an even pace. */
INLINE int stretch_of(const Format *f) {
    return arithmetic(f) == BLOCKS ? SUPER : f->weights;
}

typedef struct __attribute__((aligned(64))) {
    union {
        words values[SUPER / 2]; /* a lane has one weight for FLOATS, two for SHORTS, and otherwise four */
        struct {
            words quads[SUPER / 4];
            words steps[16];  /* as a float, or with NARROW_SUMS as an integer in both halves of the lane */
            words offsets[8]; /* two sub-blocks to a lane */
        };
    };
    floats scales[SUPER / BLOCK]; /* for SUPERS, the scale and the offsets' scale */
} Unpacked;

INLINE halves halves_to_lanes(const char *first, size_t stride) {
    halves all;
    UNROLLED for (int i = 0; i < LANES; i++) all[i] = AT(uint16_t, first + i * stride);
    return all;
}

INLINE floats widened(halves f16) { return widen(&f16); }

INLINE floats scales_to_lanes(const Format *f, const char *block, size_t stride) {
    halves stored = halves_to_lanes(block + f->scale_at, stride);
    return f->scale_is_exponent ? (floats)((zero_extended(stored) & 0xFF) << 23) * 0.5f : widened(stored);
}

INLINE floats signed_byte(words x, int byte) { return to_floats((words)((ints)(x << (24 - 8 * byte)) >> 24)); }

/* In each lane, two of its bytes as 16-bit numbers. */
INLINE words byte_pair(const Format *f, words x, int low, int high) {
    const words order = lane_numbers() % 4 * 0x00040004 + (low | high << 16);
    if (f->offset_scale_at) return shuffle_bytes(x, order | 0x80008000); /* Such steps are never negative. */
    return (words)((shorts)shuffle_bytes(x, order << 8) >> 8);
}

/* Fetching the rows that come next at an even pace hides the memory behind the arithmetic. */
INLINE void read_ahead(const Format *f, const char *next, int piece, int pieces) {
    const int size = LANES * f->bytes;
    UNROLLED for (int byte = ROUND_UP(size * piece / pieces, 64); byte < size * (piece + 1) / pieces; byte += 64)
        __builtin_prefetch(next + byte, 0, 2);
}

INLINE void unpack_floats(const Format *f, const char *block, size_t stride, const char *next, words *out) {
    UNROLLED for (int piece = 0; piece < 4; piece++) {
        words pairs[4];
        read_ahead(f, next, piece, 4);
        rows_to_lanes(block + 16 * piece, stride, pairs);
        UNROLLED for (int i = 0; i < 4; i++) {
            *out++ = f->storage == F16 ? (words)widened(low_halves(pairs[i])) : pairs[i] << 16;
            *out++ = f->storage == F16 ? (words)widened(low_halves(pairs[i] >> 16)) : pairs[i] & 0xFFFF0000;
        }
    }
}

INLINE void unpack_codes(const Format *f, const char *block, size_t stride, const char *next, words *out) {
    const int pieces = f->weights * f->low.bits / 128;
    words low[4], high[16];
    UNROLLED for (int i = 0; i < f->weights * f->high.bits / 32; i += 4) rows_to_lanes(block + f->high.at + 4 * i, stride, high + i);
    UNROLLED for (int piece = 0; piece < pieces; piece++) {
        read_ahead(f, next, piece, pieces);
        rows_to_lanes(block + f->low.at + 16 * piece, stride, low);
        UNROLLED for (int i = 0; i < 4; i++)
            UNROLLED for (int field = 0; field < 8 / f->low.bits; field++) {
                const int weight = weight_at(f->low, 16 * piece + 4 * i, field);
                words quad = levels_of(f, low[i], f->high.bits ? high[byte_of(f->high, weight) / 4] : low[i], weight);
                if (arithmetic(f) == SHORTS) {
                    out[weight / 2] = every_other(quad, 0), out[weight / 2 + 1] = every_other(quad, 1);
                } else {
                    out[weight / 4] = f->is_signed ? quad ^ EACH_BYTE(BYTE_BIAS) : quad;
                }
            }
    }
}

INLINE void unpack_steps(const Format *f, const char *block, size_t stride, floats scale, Unpacked *out) {
    words head[4], steps[4], offsets[4];
    rows_to_lanes(block + f->steps_at, stride, head);
    read_lane_steps(f, head, steps, offsets);
    UNROLLED for (int j = 0; j < SUPER / f->sub_block; j++) {
        if (arithmetic(f) != SUPERS) {
            out->scales[j] = scale * signed_byte(steps[j / 4], j % 4);
            continue;
        }
        out->steps[j] = NARROW_SUMS ? byte_pair(f, steps[j / 4], j % 4, j % 4) : (words)signed_byte(steps[j / 4], j % 4);
        if (j % 2) out->offsets[j / 2] = byte_pair(f, offsets[j / 4], j % 4 - 1, j % 4);
    }
    if (arithmetic(f) == SUPERS) {
        out->scales[0] = scale;
        out->scales[1] = f->offset_scale_at ? widened(halves_to_lanes(block + f->offset_scale_at, stride)) : scale * (float)f->zero;
    }
}

/* Unpacks `length` weights of each row, and prefetches as many bytes from `next` on. */
INLINE void unpack(const Format *f, const char *block, size_t stride, int length, const char *next, Unpacked *restrict out) {
    const int per_lane = arithmetic(f) == FLOATS ? 1 : arithmetic(f) == SHORTS ? 2 : 4;
    const int blocks = f->weights == stretch_of(f) ? 1 : length / BLOCK;
    ROLLED for (int64_t b = 0; b < blocks; b++, block += f->bytes, next += LANES * f->bytes) {
        words *values = out->values + b * (BLOCK / per_lane);
        if (arithmetic(f) == FLOATS) {
            unpack_floats(f, block, stride, next, values);
            continue;
        }
        if (f->steps) unpack_steps(f, block, stride, scales_to_lanes(f, block, stride), out);
        else out->scales[b] = scales_to_lanes(f, block, stride);
        unpack_codes(f, block, stride, next, values);
    }
}
