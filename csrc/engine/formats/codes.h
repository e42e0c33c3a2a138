/* Reads a format's planes, and decides the arithmetic that suits it on this instruction set. */
#pragma once
#include "../simd/primitives.h"
#include "table.h"

typedef enum {
    FLOATS, /* float weights and inputs */
    PAIRS,  /* float weights and inputs, both rounded to 16 bits with a scale for each stretch */
    SHORTS, /* 16-bit weights and inputs, for 8-bit weights, and levels that would overflow a narrow sum */
    BLOCKS, /* bytes, with a scale for each 32 weights and each 32 inputs */
    SUPERS, /* bytes, with a scale for each 256 weights and each 256 inputs, and integer steps */
} Arithmetic;

INLINE Arithmetic arithmetic(const Format *f) {
    /* llama.cpp rounds the inputs to the weights' type. Pairs are far finer than BF16, but on real weights not than F16. */
    if (f->storage != CODES) return FAST_PAIRS && f->in_panels && f->storage == BF16 ? PAIRS : FLOATS;
    /* Bytes would be faster for 8-bit weights too. But rounding inputs that coarsely magnifies any difference in the order
     * of a sum, so that drafts and grammars would turn one greedy reply in seven. */
    if (f->is_signed) return NARROW_SUMS || (FAST_PAIRS && f->low.bits == 8) ? SHORTS : BLOCKS;
    return f->weights == SUPER ? SUPERS : BLOCKS;
}

/* What the unpacked bytes of BLOCKS hold for a weight of 0. */
INLINE int unpacked_zero(const Format *f) { return f->is_signed ? BYTE_BIAS : f->zero; }

INLINE int byte_of(Plane p, int weight) { return weight / (p.run * 8 / p.bits) * p.run + weight % p.run; }
INLINE int shift_of(Plane p, int weight) { return weight / p.run % (8 / p.bits) * p.bits; }
INLINE int weight_at(Plane p, int byte, int field) { return (byte / p.run * 8 / p.bits + field) * p.run + byte % p.run; }

/* In each byte, the plane's field for `weight`, moved up by `lift` bits. */
INLINE words field_of(Plane p, words stored, int weight, int lift) {
    const int shift = shift_of(p, weight) - lift;
    if (p.bits == 8) return stored;
    return (shift >= 0 ? stored >> shift : stored << -shift) & 0x01010101u * (((1 << p.bits) - 1) << lift);
}

/* The levels of the weights from `weight` on, given the bytes that hold them in each plane. */
INLINE words levels_of(const Format *f, words low, words high, int weight) {
    words codes = field_of(f->low, low, weight, 0);
    if (f->high.run == 1) { /* Each lane has all 32 bits of its row. */
        words byte = shuffle_bytes(high, (lane_numbers() % 4 * 4 + weight / 8) * 0x01010101u);
        words bits = (words){0} + (0x08040201u << weight % 8);
        codes |= (words)((bytes)(byte & bits) == (bytes)bits) & 0x01010101u << f->low.bits;
    } else if (f->high.bits) {
        codes |= field_of(f->high, high, weight, f->low.bits);
    }
    return f->levels ? shuffle_bytes(spread_group(AT(four_words, f->levels)), codes) : codes;
}

/* The even or the odd bytes as shorts. */
INLINE words every_other(words signed_bytes, int odd) {
    if (!NARROW_SUMS) return (words)((shorts)(signed_bytes << 8 * !odd) >> 8);
    return dot_bytes((words){0}, (words){0} + (0x00010001u << 8 * odd), signed_bytes);
}
