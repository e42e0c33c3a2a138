/* The inner loops: an unpacked stretch of a panel of rows, times a few columns, in registers. */
#pragma once
#include "inputs.h"

enum { PANEL = PANEL_VECTORS * LANES, QUADS = BLOCK / 4, FLOAT_TILE = 6 };

typedef floats Totals[PANEL_VECTORS]; /* of one column */

#define EACH_SUM UNROLLED for (int c = 0; c < count; c++) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)

/* Adds the products of `length` vectors of weights, from `first` on, with the words at the same place in each input. */
INLINE void add_products(const Arithmetic kind, const int count, words sums[][PANEL_VECTORS], const Unpacked *w,
                         const char *const *inputs, int64_t first, const int length) {
    UNROLLED for (int k = 0; k < length; k++) {
        words rows[PANEL_VECTORS];
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) rows[v] = w[v].values[first + k];
        UNROLLED for (int c = 0; c < count; c++) {
            const words input = spread_word(inputs[c] + 4 * (first + k));
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                words sum = sums[c][v];
                if (kind == FLOATS) sum = (words)((floats)sum + (floats)rows[v] * (floats)input);
                else sum = kind == SHORTS ? dot_pairs(sum, rows[v], input) : dot_bytes(sum, rows[v], input);
                IN_REGISTER(sum); /* or the compiler reorders the sums and spills them */
                sums[c][v] = sum;
            }
        }
    }
}

INLINE void multiply_floats(const int count, const Unpacked *w, const char *const *inputs, Totals *totals, Ahead *ahead) {
    words sums[FLOAT_TILE][PANEL_VECTORS];
    read_ahead(ahead);
    EACH_SUM sums[c][v] = (words){0};
    ROLLED for (int64_t k = 0; k < BLOCK; k += 4) add_products(FLOATS, count, sums, w, inputs, k, 4);
    EACH_SUM totals[c][v] += (floats)sums[c][v];
}

INLINE void multiply_pairs(const int count, const Unpacked *w, int length, const char *const *inputs, Totals *totals, Ahead *ahead) {
    words sums[COLUMN_TILE][PANEL_VECTORS];
    EACH_SUM sums[c][v] = (words){0};
    ROLLED for (int64_t b = 0; b < length / BLOCK; b++) {
        read_ahead(ahead);
        add_products(SHORTS, count, sums, w, inputs, b * BLOCK / 2, BLOCK / 2);
    }
    EACH_SUM totals[c][v] += to_floats(sums[c][v]) * (w[v].scales[0] * ((const PairInputs *)inputs[c])->scale);
}

INLINE void multiply_shorts(const int count, const Unpacked *w, const int length, const char *const *inputs, Totals *totals, Ahead *ahead) {
    ROLLED for (int64_t b = 0; b < length / BLOCK; b++) {
        words sums[COLUMN_TILE][PANEL_VECTORS];
        read_ahead(ahead);
        EACH_SUM sums[c][v] = (words){0};
        add_products(SHORTS, count, sums, w, inputs, b * BLOCK / 2, BLOCK / 2);
        EACH_SUM totals[c][v] += to_floats(sums[c][v]) * w[v].scales[b];
    }
}

/* A narrow sum may wrap on the way. It ends as 16 products of an input and a weight of at most 16. */
INLINE floats block_sum(words sum) {
    _Static_assert(16 * 127 * 16 <= INT16_MAX, "a block fits a narrow sum");
    return to_floats(NARROW_SUMS ? dot_pairs((words){0}, sum, (words){0} + 0x00010001) : sum);
}

INLINE void multiply_blocks(const int count, const Unpacked *w, int length, const char *const *inputs, Totals *totals, Ahead *ahead) {
    Totals kept[COLUMN_TILE], *running = NARROW_SUMS ? totals : kept;
    EACH_SUM running[c][v] = totals[c][v];
    ROLLED for (int64_t b = 0; b < length / BLOCK; b++) {
        words sums[COLUMN_TILE][PANEL_VECTORS];
        read_ahead(ahead);
        EACH_SUM sums[c][v] = spread_word(((const ByteInputs *)inputs[c])->starts + b);
        add_products(BLOCKS, count, sums, w, inputs, b * QUADS, QUADS);
        EACH_SUM running[c][v] += block_sum(sums[c][v]) * (w[v].scales[b] * ((const ByteInputs *)inputs[c])->scales[b]);
    }
    EACH_SUM totals[c][v] = running[c][v];
}

/* How many vectors of a sub-block can be summed before the step is applied. */
INLINE int run_of(const Format *f) {
    const int safe = NARROW_SUMS ? 128 >> (f->low.bits + f->high.bits) : QUADS;
    _Static_assert(128 * 2 * 127 <= INT16_MAX, "a narrow sum holds that many pairs of products");
    return MIN(safe, f->sub_block / 4);
}

INLINE void multiply_super(const int sub_block, const int run, const int count, const Unpacked *w, const char *const *inputs,
                           Totals *totals, Ahead *ahead) {
    words stepped[COLUMN_TILE][PANEL_VECTORS]; /* integers with NARROW_SUMS, and otherwise floats */
    EACH_SUM stepped[c][v] = (words){0};
    ROLLED for (int64_t b = 0; b < SUPER / BLOCK; b++)
        UNROLLED for (int first = 0; first < QUADS; first += run) {
            words sums[COLUMN_TILE][PANEL_VECTORS];
            if (!first) read_ahead(ahead);
            EACH_SUM sums[c][v] = (words){0};
            add_products(SUPERS, count, sums, w, inputs, b * QUADS + first, run);
            EACH_SUM {
                const words step = w[v].steps[b * (BLOCK / sub_block) + 4 * first / sub_block];
                stepped[c][v] = NARROW_SUMS ? dot_pairs(stepped[c][v], sums[c][v], step)
                                            : (words)((floats)stepped[c][v] + to_floats(sums[c][v]) * (floats)step);
            }
        }
    EACH_SUM {
        const ByteInputs *input = (const ByteInputs *)inputs[c];
        words offset = {0};
        UNROLLED for (int j = 0; j < SUPER / sub_block; j += 2) offset = dot_pairs(offset, w[v].offsets[j / 2], spread_word(input->sums + j));
        floats products = NARROW_SUMS ? to_floats(stepped[c][v]) : (floats)stepped[c][v];
        floats sum = products * w[v].scales[0] - to_floats(offset) * w[v].scales[1];
        totals[c][v] += sum * input->scales[0];
    }
}

/* Covers the columns with tiles: the widest, and what is left in tiles of up to four. Eight go as two fours. */
#define DEFINE_MULTIPLY(linkage, name, widest, input_bytes, tile) \
    linkage void name(const Unpacked *w, int length, const char *first, int columns, Totals *restrict totals, Ahead *restrict cursor) { \
        Ahead moving = *cursor, *ahead = &moving; \
        (void)length; \
        UNROLLED for (int count = widest; count > 0; count--) \
            while (columns >= count && (count <= 4 || (count == widest && columns != 8))) { \
                const char *inputs[widest]; \
                UNROLLED for (int c = 0; c < count; c++) inputs[c] = first + c * (input_bytes); \
                __asm__ volatile("" : : : "memory"); /* keeps the weights' loads inside the loop */ \
                tile; \
                if (count < 4) { columns = 0; break; } \
                columns -= count, first += count * (input_bytes), totals += count; \
            } \
        *cursor = moving; \
    }

/* Formats share one copy of each, unless a stretch is too short to be worth a call. */
DEFINE_MULTIPLY(INLINE, by_floats, FLOAT_TILE, 4 * BLOCK, multiply_floats(count, w, inputs, totals, ahead))
DEFINE_MULTIPLY(OUTLINE, by_pairs, COLUMN_TILE, sizeof(PairInputs), multiply_pairs(count, w, length, inputs, totals, ahead))
DEFINE_MULTIPLY(INLINE, by_32_shorts, COLUMN_TILE, 2 * BLOCK, multiply_shorts(count, w, BLOCK, inputs, totals, ahead))
DEFINE_MULTIPLY(OUTLINE, by_256_shorts, COLUMN_TILE, 2 * SUPER, multiply_shorts(count, w, length, inputs, totals, ahead))
DEFINE_MULTIPLY(OUTLINE, by_blocks, COLUMN_TILE, sizeof(ByteInputs), multiply_blocks(count, w, length, inputs, totals, ahead))
DEFINE_MULTIPLY(OUTLINE, by_32_in_8, COLUMN_TILE, sizeof(ByteInputs), multiply_super(32, 8, count, w, inputs, totals, ahead))
DEFINE_MULTIPLY(OUTLINE, by_32_in_4, COLUMN_TILE, sizeof(ByteInputs), multiply_super(32, 4, count, w, inputs, totals, ahead))
DEFINE_MULTIPLY(OUTLINE, by_16_in_4, COLUMN_TILE, sizeof(ByteInputs), multiply_super(16, 4, count, w, inputs, totals, ahead))
DEFINE_MULTIPLY(OUTLINE, by_16_in_2, COLUMN_TILE, sizeof(ByteInputs), multiply_super(16, 2, count, w, inputs, totals, ahead))

/* `inputs` has the same stretch of each column, one after another. */
INLINE void multiply(const Format *f, const Unpacked *w, int length, const char *inputs, int columns, Totals *totals, Ahead *ahead) {
#define BY(name) by_##name(w, length, inputs, columns, totals, ahead)
    switch (arithmetic(f)) {
    case FLOATS: BY(floats); break;
    case PAIRS: BY(pairs); break;
    case SHORTS: stretch_of(f) == BLOCK ? BY(32_shorts) : BY(256_shorts); break;
    case BLOCKS: BY(blocks); break;
    case SUPERS:
        if (f->sub_block == 32) run_of(f) == 8 ? BY(32_in_8) : BY(32_in_4);
        else run_of(f) == 4 ? BY(16_in_4) : BY(16_in_2);
    }
}
