/* Unpacks a stretch of LANES rows so that each row has a lane. Multiplying then needs no sum across lanes. */
#pragma once
#include "../ops/ahead.h"
#include "../simd/pairs.h"
#include "codes.h"
#include "steps.h"

/* The weights of a row that are unpacked at a time. */
INLINE int stretch_of(const Format *f) {
    if (arithmetic(f) == SHORTS && f->in_panels && !NARROW_SUMS) return SUPER;
    return arithmetic(f) == BLOCKS ? SUPER : arithmetic(f) == PAIRS ? SUPER / 2 : f->weights;
}

typedef struct __attribute__((aligned(64))) {
    union {
        words values[SUPER / 2]; /* a lane has one weight for FLOATS, two for PAIRS and SHORTS, and otherwise four */
        struct {
            words quads[SUPER / 4];
            words steps[16];  /* as a float, or with NARROW_SUMS as an integer in both halves of the lane */
            words offsets[8]; /* two sub-blocks to a lane */
        };
    };
    floats scales[SUPER / BLOCK]; /* for SUPERS, the scale and the offsets' scale */
} Unpacked;

/* The cache lines of BLOCK weights in each of LANES rows. */
INLINE int lines_of(const Format *f) { return CEIL_DIV(LANES * f->bytes * BLOCK / f->weights, 64); }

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

/* In each lane, two of its bytes as 16-bit numbers. */
INLINE words byte_pair(const Format *f, words x, int low, int high) {
    const words order = lane_numbers() % 4 * 0x00040004 + (low | high << 16);
    if (f->offset_scale_at) return shuffle_bytes(x, order | 0x80008000); /* Such steps are never negative. */
    return (words)((shorts)shuffle_bytes(x, order << 8) >> 8);
}

enum { PIECE = LANES == 16 ? 8 : 4 }; /* words of each row that the registers hold at a time */

/* Reads `count` words of each row. Under four, it reads four. */
INLINE void words_to_lanes(const char *first, size_t stride, const int count, words *out) {
    if (count % 8) rows_to_lanes(first, stride, out);
    else UNROLLED for (int i = 0; i < count; i += 8) wide_rows_to_lanes(first + 4 * i, stride, out + i);
}

INLINE void unpack_floats(const Format *f, const char *block, size_t stride, Ahead *ahead, words *out) {
    read_ahead_unrolled(ahead, lines_of(f));
    UNROLLED for (int first = 0; first < BLOCK / 2; first += PIECE) {
        words pairs[PIECE];
        words_to_lanes(block + 4 * first, stride, PIECE, pairs);
        UNROLLED for (int i = 0; i < PIECE; i++) {
            *out++ = f->storage == F16 ? (words)widened(low_halves(pairs[i])) : pairs[i] << 16;
            *out++ = f->storage == F16 ? (words)widened(low_halves(pairs[i] >> 16)) : pairs[i] & 0xFFFF0000;
        }
    }
}

INLINE void unpack_codes(const Format *f, const char *block, size_t stride, Ahead *ahead, words *out) {
    const int all = f->weights * f->low.bits / 32, piece = MIN(all, PIECE);
    words low[PIECE], high[16];
    words_to_lanes(block + f->high.at, stride, f->weights * f->high.bits / 32, high);
    UNROLLED for (int first = 0; first < all; first += piece) {
        UNROLLED for (int i = first; i < first + piece; i++)
            if (i % f->low.bits == 0) read_ahead_unrolled(ahead, lines_of(f)); /* once for each BLOCK weights */
        words_to_lanes(block + f->low.at + 4 * first, stride, piece, low);
        UNROLLED for (int i = 0; i < piece; i++)
            UNROLLED for (int field = 0; field < 8 / f->low.bits; field++) {
                const int weight = weight_at(f->low, 4 * (first + i), field);
                words quad = levels_of(f, low[i], f->high.bits ? high[byte_of(f->high, weight) / 4] : low[i], weight);
                if (arithmetic(f) == SHORTS) {
                    out[weight / 2] = every_other(quad, 0), out[weight / 2 + 1] = every_other(quad, 1);
                } else {
                    out[weight / 4] = f->is_signed ? quad ^ EACH_BYTE(BYTE_BIAS) : quad;
                }
            }
    }
}

/* The f16 number at byte `at`, which may be among the 16 bytes of `head`. */
INLINE floats half_to_lanes(const Format *f, const char *block, size_t stride, const words head[4], int at) {
    const int inside = at - f->steps_at;
    if (inside < 0 || inside >= 16) return widened(halves_to_lanes(block + at, stride));
    return widened(low_halves(head[inside / 4] >> 8 * (inside % 4)));
}

INLINE void unpack_steps(const Format *f, const char *block, size_t stride, Unpacked *out) {
    words head[4], steps[4], offsets[4];
    rows_to_lanes(block + f->steps_at, stride, head);
    const floats scale = half_to_lanes(f, block, stride, head, f->scale_at);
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
        out->scales[1] = f->offset_scale_at ? half_to_lanes(f, block, stride, head, f->offset_scale_at) : scale * (float)f->zero;
    }
}

/* Unpacks `length` weights of each row. It reads ahead once for each BLOCK of them. */
INLINE void unpack(const Format *f, const char *block, size_t stride, int length, Ahead *ahead, Unpacked *restrict out) {
    const int per_lane = f->storage != CODES ? 1 : arithmetic(f) == SHORTS ? 2 : 4;
    const int blocks = f->weights == stretch_of(f) ? 1 : length / BLOCK;
    ROLLED for (int64_t b = 0; b < blocks; b++, block += f->bytes) {
        words *values = out->values + b * (BLOCK / per_lane);
        if (f->storage != CODES) {
            unpack_floats(f, block, stride, ahead, values);
            continue;
        }
        if (f->steps) unpack_steps(f, block, stride, out);
        else out->scales[b] = scales_to_lanes(f, block, stride);
        unpack_codes(f, block, stride, ahead, values);
    }
#if FAST_PAIRS
    float *wide = (float *)out->values;
    if (arithmetic(f) == PAIRS) out->scales[0] = pair_down(wide, length, LANES, factors_down(wide, length, LANES, LONGEST));
#endif
}
