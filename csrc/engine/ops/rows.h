/* Multiplies rows as they lie. A few columns are bound by memory, and for some formats repay no unpacking. */
#pragma once
#include "inputs.h"

enum {
    FEW_COLUMNS = 3,
    STREAMS = 4,       /* distant rows, read side by side to keep more loads in flight */
    READ_AHEAD = 1536, /* bytes */
};

/* Up to how many columns this beats unpacking. They are taken FEW_COLUMNS at a time. */
INLINE int most_row_columns(const Format *f) {
    if (arithmetic(f) == FLOATS) return 3 * FEW_COLUMNS;
    if (NARROW_SUMS) return arithmetic(f) == BLOCKS ? 0 : FEW_COLUMNS;
    return arithmetic(f) == SHORTS ? 2 : 0;
}

/* Each `dot_` function adds one block times a few columns to totals that are still to be summed over their lanes. */

INLINE void dot_floats(const Format *f, const int count, const char *block, const char *const *inputs, floats *totals) {
    UNROLLED for (int i = 0; i < BLOCK; i += LANES) {
        floats weights = f->storage == F16 ? widen(block + 2 * i) : (floats)(zero_extended(AT(halves, block + 2 * i)) << 16);
        UNROLLED for (int c = 0; c < count; c++) totals[c] += weights * load((const float *)inputs[c] + i);
    }
}

INLINE floats spread_half(const char *at) { return widened(AT(uint16_t, at) + (halves){0}); }

#if FAST_PAIRS
INLINE void dot_signed_bytes(const Format *f, const int count, const char *block, const char *const *inputs, floats *totals) {
    const floats scale = spread_half(block + f->scale_at);
    UNROLLED for (int c = 0; c < count; c++) {
        words sum = {0};
        UNROLLED for (int i = 0; i < BLOCK; i += 2 * LANES)
            sum = dot_pairs(sum, sign_extended(AT(halves, block + f->low.at + i)), AT(words, inputs[c] + 2 * i));
        totals[c] += to_floats(sum) * scale;
    }
}
#endif

#if NARROW_SUMS
_Static_assert(4 * LANES == BLOCK, "a vector holds a block of bytes");

INLINE void read_steps(const Format *f, const char *block, uint32_t steps[4], uint32_t offsets[4]) {
    uint32_t head[4];
    UNROLLED for (int i = 0; i < 4; i++) head[i] = AT(uint32_t, block + f->steps_at + 4 * i);
    read_row_steps(f, head, steps, offsets);
}

INLINE four_words first_group(words x) { return ((union { words whole; four_words group; }){x}).group; }

/* The levels of a block of weights, in the order that `round_shorts` gives the inputs. */
INLINE void shorts_of(const Format *f, const char *block, int weight, words out[2]) {
    const char *stored = block + f->low.at + byte_of(f->low, weight);
    const words nibbles = spread_group(AT(four_words, stored)) >> lane_numbers() / 4 * 4;
    UNROLLED for (int h = 0; h < 2; h++) out[h] = every_other(levels_of(f, nibbles, nibbles, weight), h);
}

INLINE void dot_levels(const Format *f, const int count, const char *block, const char *const *inputs, floats *totals) {
    uint32_t steps[4], offsets[4];
    floats scales = spread_half(block + f->scale_at);
    const float *stored = (const float *)&scales;
    if (f->steps) {
        read_steps(f, block, steps, offsets);
        const words spread = shuffle_bytes(spread_group((four_words){steps[0], steps[1]}), lane_numbers() << 24);
        scales *= signed_byte(spread, 3);
        __asm__("" : "+r"(stored) : "m"(scales)); /* Spreading from memory takes no shuffle. */
    }
    UNROLLED for (int b = 0; b < f->weights / BLOCK; b++) {
        words levels[2];
        shorts_of(f, block, b * BLOCK, levels);
        const floats scale = f->steps ? splat(stored[b]) : scales;
        UNROLLED for (int c = 0; c < count; c++) {
            const char *input = inputs[c] + 2 * b * BLOCK;
            totals[c] += to_floats(dot_pairs(dot_pairs((words){0}, levels[0], AT(words, input)), levels[1], AT(words, input + BLOCK))) * scale;
        }
    }
}

/* Words 0 and 1, and then the two from `second` on. */
INLINE four_words joined(const uint32_t x[4], int second) {
    return (four_words)(VECTOR_OF(uint64_t, 16)){x[0] | (uint64_t)x[1] << 32, x[second] | (uint64_t)x[second + 1] << 32};
}

INLINE void dot_super(const Format *f, const int count, const char *block, const char *const *inputs, floats *totals) {
    uint32_t s[4], o[4] = {0}; /* The zeros cancel the sums that a format does not use. */
    read_steps(f, block, s, o);
    /* Each half of a vector of weights finds its step in its own half of `steps`. */
    const words evens_first = spread_group((four_words){0x06040200, 0x0E0C0A08, 0x07050301, 0x0F0D0B09});
    const words steps = sign_extended((halves)(f->sub_block == 16 ? first_group(shuffle_bytes(spread_group(joined(s, 2)), evens_first)) : joined(s, 0)));
    const words offsets = sign_extended((halves)joined(o, 2));
    const floats scale = spread_half(block + f->scale_at);
    const floats offset_scale = f->offset_scale_at ? spread_half(block + f->offset_scale_at) : scale * (float)f->zero;
    words sums[FEW_COLUMNS] = {0};
    UNROLLED for (int b = 0; b < SUPER / BLOCK; b++) {
        const words low = AT(words, block + f->low.at + byte_of(f->low, b * BLOCK));
        const words high = f->high.bits ? AT(words, block + f->high.at + byte_of(f->high, b * BLOCK)) : low;
        const words levels = levels_of(f, low, high, b * BLOCK), step = shuffle_bytes(steps, (words){0} + (0x01000100 + 0x02020202 * b));
        UNROLLED for (int c = 0; c < count; c++) {
            sums[c] = dot_pairs(sums[c], dot_bytes((words){0}, levels, AT(words, inputs[c] + b * BLOCK)), step);
            IN_REGISTER(sums[c]);
        }
    }
    UNROLLED for (int c = 0; c < count; c++) {
        const ByteInputs *input = (const ByteInputs *)inputs[c];
        floats offset = to_floats(dot_pairs((words){0}, offsets, AT(words, input->sums)));
        totals[c] += (to_floats(sums[c]) * scale - offset * offset_scale) * input->scales[0];
    }
}
#endif

/* STREAMS rows, `apart` bytes from each other, times `count` columns. */
INLINE void dot_rows(const Format *f, const int count, const char *row, size_t apart, int64_t depth, const char *first,
                     size_t input_stride, float out[STREAMS][FEW_COLUMNS]) {
    floats totals[STREAMS][FEW_COLUMNS];
    UNROLLED for (int s = 0; s < STREAMS; s++)
        UNROLLED for (int c = 0; c < count; c++) totals[s][c] = (floats){0};
    ROLLED for (int64_t d = 0; d < depth; d += f->weights, row += f->bytes, first += input_stride)
        UNROLLED for (int s = 0; s < STREAMS; s++) {
            const char *block = row + s * apart, *input = first, *inputs[FEW_COLUMNS];
            __asm__ volatile("" : "+r"(input)); /* or the inputs take the totals' registers */
            UNROLLED for (int c = 0; c < count; c++) inputs[c] = input + c * stretch_input_bytes(f);
            UNROLLED for (int byte = 0; byte < f->bytes; byte += 64) __builtin_prefetch(block + READ_AHEAD + byte);
            if (arithmetic(f) == FLOATS) dot_floats(f, count, block, inputs, totals[s]);
#if FAST_PAIRS
            else if (f->low.bits == 8) dot_signed_bytes(f, count, block, inputs, totals[s]);
#endif
#if NARROW_SUMS
            else if (arithmetic(f) == SHORTS) dot_levels(f, count, block, inputs, totals[s]);
            else dot_super(f, count, block, inputs, totals[s]);
#endif
        }
    UNROLLED for (int s = 0; s < STREAMS; s++)
        UNROLLED for (int c = 0; c < count; c++) out[s][c] = lane_sum(totals[s][c]);
}
