/* Rounds an input vector for a format's arithmetic, one stretch at a time.
 *
 * Bytes get a scale wherever llama.cpp's have one, so they are no further from the floats. Shorts have one scale
 * for the whole vector. */
#pragma once
#include "../formats/unpack.h"

typedef struct {
    int8_t values[SUPER];
    union {
        int16_t sums[16];   /* SUPERS: of each sub-block */
        uint32_t starts[8]; /* BLOCKS: what a block's sum starts from, to cancel the weights' zero */
    };
    float scales[8]; /* SUPERS have one */
} ByteInputs;

typedef struct {
    int16_t values[SUPER / 2];
    float scale;
} PairInputs;

INLINE size_t stretch_input_bytes(const Format *f) {
    _Static_assert(sizeof(ByteInputs) % 64 == 0, "inputs are whole cache lines");
    if (arithmetic(f) == FLOATS) return stretch_of(f) * sizeof(float);
    if (arithmetic(f) == PAIRS) return sizeof(PairInputs);
    return arithmetic(f) == SHORTS ? stretch_of(f) * sizeof(int16_t) : sizeof(ByteInputs);
}

INLINE float largest_magnitude(const float *values, int64_t count) {
    floats tops[2] = {{0}, {0}};
    for (int64_t i = 0; i < count; i += 2 * LANES)
        UNROLLED for (int j = 0; j < 2; j++) tops[j] = larger(keep((ints){0} + 0x7FFFFFFF, load(values + i + LANES * j)), tops[j]);
    return lane_max(larger(tops[0], tops[1]));
}

INLINE float factor_for(float top, float limit) { return top > 1e-30f ? limit / top : 0; }

/* Also gives the sums of every fourth value, in each half of the block. */
INLINE void round_block(const float *input, float factor, int8_t *out, four_words sums[2]) {
    ints values[BLOCK / LANES];
    words half_sums[2] = {{0}, {0}};
    UNROLLED for (int i = 0; i < BLOCK / LANES; i++) {
        values[i] = rounded(load(input + i * LANES) * factor);
        half_sums[i * LANES / 16] += (words)values[i];
    }
    store_as_bytes(out, values);
    UNROLLED for (int h = 0; h < 2; h++) sums[h] = fold(half_sums[h]);
}

INLINE uint32_t sum_of(four_words x) {
    x += (four_words){x[2], x[3], x[2], x[3]};
    return x[0] + x[1];
}

INLINE void round_super(const int sub_block, const float *input, ByteInputs *out) {
    const float top = largest_magnitude(input, SUPER), factor = factor_for(top, 127);
    out->scales[0] = top / 127;
    ROLLED for (int b = 0; b < SUPER / BLOCK; b++) {
        four_words sums[2];
        round_block(input + b * BLOCK, factor, out->values + b * BLOCK, sums);
        if (sub_block == BLOCK) out->sums[b] = sum_of(sums[0] + sums[1]);
        else out->sums[2 * b] = sum_of(sums[0]), out->sums[2 * b + 1] = sum_of(sums[1]);
    }
}

OUTLINE void round_blocks(uint32_t zero, const float *input, int length, ByteInputs *out) {
    ROLLED for (int b = 0; b < length / BLOCK; b++) out->scales[b] = largest_magnitude(input + b * BLOCK, BLOCK);
    ROLLED for (int b = 0; b < length / BLOCK; b++) {
        four_words sums[2];
        round_block(input + b * BLOCK, factor_for(out->scales[b], 127), out->values + b * BLOCK, sums);
        out->scales[b] *= 1.0f / 127;
        const four_words s = sums[0] + sums[1];
        out->starts[b] = NARROW_SUMS ? (-zero * (s[0] + s[1]) & 0xFFFF) | -zero * (s[2] + s[3]) << 16 : -zero * sum_of(s);
    }
}

#if NARROW_SUMS
/* Bytes are cheapest to widen as the even ones and then the odd ones, so the inputs are put in that order: in each
 * four for unpacked weights, and in each block for a row whose levels are looked up. */
INLINE void round_shorts(const Format *f, const float *input, int length, float factor, int16_t *out) {
    const words in_fours = spread_group((four_words){0x05040100, 0x07060302, 0x0D0C0908, 0x0F0E0B0A});
    for (int i = 0; i < length; i += BLOCK) {
        words pair[2];
        UNROLLED for (int h = 0; h < 2; h++) {
            const float *half = input + i + 2 * LANES * h;
            pair[h] = to_shorts(rounded(load(half) * factor), rounded(load(half + LANES) * factor));
            if (f->in_panels) pair[h] = shuffle_bytes(pair[h], in_fours);
        }
        if (!f->in_panels && f->levels) {
            const words evens = to_shorts((ints)(pair[0] << 16) >> 16, (ints)(pair[1] << 16) >> 16);
            pair[1] = to_shorts((ints)pair[0] >> 16, (ints)pair[1] >> 16), pair[0] = evens;
        }
        memcpy(out + i, pair, sizeof pair);
    }
}
#else
INLINE void round_shorts(const Format *f, const float *input, int length, float factor, int16_t *out) {
    const words in_fours = spread_group((four_words){0x03020100, 0x0B0A0908, 0x07060504, 0x0F0E0D0C});
    for (int i = 0; i < length; i += LANES) {
        const words values = (words)rounded(load(input + i) * factor);
        AT(halves, out + i) = low_halves(f->in_panels ? shuffle_bytes(values, in_fours) : values);
    }
}
#endif

/* Writes each stretch `stride` bytes after the last. Returns the scale of the whole vector. */
INLINE float round_input(const Format *f, const float *input, int64_t depth, char *out, size_t stride) {
    const Arithmetic kind = arithmetic(f);
    const float top = kind == SHORTS ? largest_magnitude(input, depth) : 0;
    for (int64_t d = 0; d < depth; d += stretch_of(f), out += stride) {
        const int length = stretch_of(f) == f->weights ? f->weights : MIN(stretch_of(f), depth - d);
        if (kind == FLOATS) memcpy(out, input + d, length * sizeof(float));
        else if (kind == BLOCKS) round_blocks(unpacked_zero(f), input + d, length, (ByteInputs *)out);
        else if (kind == SUPERS) round_super(f->sub_block, input + d, (ByteInputs *)out);
#if FAST_PAIRS
        else if (kind == PAIRS) ((PairInputs *)out)->scale = pair_across(input + d, length, out);
#endif
        else round_shorts(f, input + d, length, factor_for(top, 32767), (int16_t *)out);
    }
    return kind == SHORTS ? top / 32767 : 1;
}
