/* One tile of cells of one KV head, and the queries that read it. A lane is a cell for keys, a dimension for values.
 *
 * A tile is first widened to floats. If many queries read it, it is then rounded to pairs of integers. */
#pragma once
#include "../kernels.h"
#include "../simd/pairs.h"

enum { VECTORS = ATTENTION_VECTORS, QUERIES = ATTENTION_QUERIES, TILE = VECTORS * LANES, BATCH = 24, WEIGHT_BITS = 14, VALUES_LENGTH = 16300 };

_Static_assert(TILE <= 32, "a word has a bit for each cell of a tile");
_Static_assert((8LL << WEIGHT_BITS) * (VALUES_LENGTH + 8) <= INT32_MAX, "32 weights, each under 2^(WEIGHT_BITS + 1/2), sum in 32 bits");
_Static_assert(VECTORS % 2 == 0, "a cell is paired with the one a vector later");
_Static_assert(APOLLIA_HEAD_STEP % TILE == 0, "values are summed a tile's width at a time");

#define HEADROOM 8.0f /* powers of two by which a score may pass the running maximum before the sums are rescaled */
#define ROUNDER 0x1.8p23f /* Adding it leaves a whole number in the low bits. */
#define UNSEEN -1e30f
#define WHOLE_TILE (uint32_t)(((uint64_t)1 << TILE) - 1)
/* The most that a query's step times a key's may be. It holds a score's error to about 0.01 of a power of two. */
#define COARSEST 8e-7f

/* The online softmax of one query. `top` is a whole number. */
typedef struct {
    float top, query_step, padding[LANES - 2];
    float total[LANES];
    float values[];
} Running;

typedef struct {
    const void *query; /* floats, or pairs */
    Running *running;
    uint32_t visible; /* a bit per cell of the tile */
} Reader;

/* The cell and head that prefetching has reached, about a tile ahead: hardware cannot follow a list. */
typedef struct {
    const apollia_attention *a;
    const char *k, *v;
    const int32_t *at, *last;
    int64_t head, span, key_bytes, value_bytes;
    int owed, pace; /* cells still to fetch for this tile, and how many go at a time */
} Upcoming;

typedef struct {
    float *keys, *values; /* [key_size][TILE] and [TILE][value_size]; half as many rows once paired */
    float *key_steps, *value_steps;
    int64_t key_size, value_size;
} Tile;

INLINE void prefetch_cells(Upcoming *u, int count) {
    const apollia_attention *a = u->a;
    for (count = MIN(count, u->owed), u->owed -= count; count > 0; count--) {
        const int64_t cell = *MIN(u->at, u->last);
        const char *k = u->k + cell * a->k_cell + u->head * a->k_head, *v = u->v + cell * a->v_cell + u->head * a->v_head;
        for (int64_t byte = 0; byte < u->key_bytes; byte += 64) __builtin_prefetch(k + byte, 0, 2);
        for (int64_t byte = 0; byte < u->value_bytes; byte += 64) __builtin_prefetch(v + byte, 0, 2);
        if (++u->head == u->span) u->at++, u->head = 0;
    }
}

#if FAST_PAIRS
/* Rounds the tile in place, unless scores would be too coarse with a query of this step. */
OUTLINE int pair_tile(const Tile *tile, float query_step) {
    const Tile t = *tile;
    floats factors[VECTORS];
    UNROLLED for (int j = 0; j < VECTORS; j++) {
        factors[j] = factors_down(t.keys + j * LANES, t.key_size, TILE, LONGEST);
        if (any(~(factors[j] * COARSEST > query_step))) return 0;
    }
    UNROLLED for (int j = 0; j < VECTORS; j++) store(t.key_steps + j * LANES, pair_down(t.keys + j * LANES, t.key_size, TILE, factors[j]));
    for (int64_t d = 0; d < t.value_size; d += LANES) {
        const floats factor = factors_down(t.values + d, TILE, t.value_size, VALUES_LENGTH);
        store(t.value_steps + d, pair_down(t.values + d, TILE, t.value_size, factor));
    }
    return 1;
}
#define IN_PAIRS(x) x
#else
#define IN_PAIRS(x) 0
#endif

#define EACH_VECTOR UNROLLED for (int j = 0; j < VECTORS; j++)
#define EACH_QUERY UNROLLED for (int i = 0; i < count; i++)

/* How many queries go together. A narrow product needs a register of its own. */
INLINE int most_queries(const int in_pairs) { return in_pairs && IN_PAIRS(NARROW_SUMS) ? 2 : QUERIES; }

/* sums[i] += factors[i] . matrix, over VECTORS vectors of each of the matrix's `depth` rows */
INLINE void accumulate(const int in_pairs, const int count, words sums[QUERIES][VECTORS], const float *const *factors,
                       const float *matrix, int64_t stride, int64_t depth, Upcoming *upcoming) {
    const int holds_rows = (count + 1) * VECTORS + 2 <= (LANES == 16 ? 32 : 16); /* or else it holds the factors */
    ROLLED for (int64_t left = depth >> in_pairs, first = 0; first < left; first += 4)
        UNROLLED for (int64_t d = 0; d < 4; d++, matrix += stride) {
            words rows[VECTORS], spread[QUERIES];
            if (!in_pairs && !d && first % 8 == 0) prefetch_cells(upcoming, 1); /* Few queries wait for memory. */
            UNROLLED for (int n = 0; n < count * VECTORS; n++) {
                const int i = holds_rows ? n / VECTORS : n % count, j = holds_rows ? n % VECTORS : n / count;
                if (!j) spread[i] = spread_word(factors[i] + first + d);
                if (!i) rows[j] = AT(words, matrix + j * LANES);
                if (!i) IN_REGISTER(rows[j]);
                words sum = sums[i][j];
                if (in_pairs) sum = IN_PAIRS(dot_pairs(sum, rows[j], spread[i])) + (words){0};
                else sum = (words)((floats)sum + (floats)spread[i] * (floats)rows[j]);
                IN_REGISTER(sum);
                sums[i][j] = sum;
            }
        }
}

OUTLINE void raise_top(Running *running, float top, int64_t value_size) {
    top = fabsf(top) < 0x1p22f ? top + ROUNDER - ROUNDER : top;
    floats shrink = power_of_two(splat(running->top - top));
    running->top = top;
    store(running->total, load(running->total) * shrink);
    for (int64_t d = 0; d < value_size; d += LANES) store(running->values + d, load(running->values + d) * shrink);
}

/* Turns one query's sums into masked scores, in place, and returns the score that a weight of 1 will stand for.
 * Integer weights are relative to the tile's own largest, or a long tail of small ones would round to nothing. */
INLINE float score(const int in_pairs, const Reader *reader, const Tile *t, float *sums) {
    Running *running = reader->running;
    floats scores[VECTORS];
    EACH_VECTOR {
        scores[j] = load(sums + j * LANES);
        if (in_pairs) scores[j] = to_floats((words)scores[j]) * (load(t->key_steps + j * LANES) * running->query_step);
    }
    if (__builtin_expect(reader->visible != WHOLE_TILE, 0)) {
        const ints bit = (ints)(1 << lane_numbers());
        EACH_VECTOR scores[j] = choose((bit & (int32_t)(reader->visible >> j * LANES)) != 0, scores[j], splat(-INFINITY));
    }
    EACH_VECTOR store(sums + j * LANES, scores[j]);
    floats tops = larger(scores[0], scores[1]);
    UNROLLED for (int j = 2; j < VECTORS; j += 2) tops = larger(tops, larger(scores[j], scores[j + 1]));
    if (__builtin_expect(in_pairs ? lane_max(tops) > running->top + HEADROOM : any(tops > running->top + HEADROOM), 0))
        raise_top(running, lane_max(tops), t->value_size);
    return in_pairs ? lane_max(tops) + ROUNDER - (ROUNDER + WEIGHT_BITS) : running->top;
}

/* Turns scores into weights, in place. Returns what a weight of 1 is worth beside the running maximum. */
INLINE floats weigh(const int in_pairs, Running *running, float base, float *scores) {
    const floats below = larger(splat(base) - running->top, splat(-100)) + (ROUNDER + 127);
    const floats worth = in_pairs ? (floats)((words)below << 23) : splat(1);
    floats weights[VECTORS];
    EACH_VECTOR weights[j] = power_of_two(load(scores + j * LANES) - base);
    floats total = weights[0];
    UNROLLED for (int j = 1; j < VECTORS; j++) total += weights[j];
    store(running->total, load(running->total) + total * worth);
    EACH_VECTOR {
        if (!in_pairs) store(scores + j * LANES, weights[j]);
        else if (j % 2) AT(words, scores + j / 2 * LANES) = IN_PAIRS(paired(weights[j - 1], weights[j])) + (words){0};
    }
    return worth;
}

INLINE void multiply_keys(const int in_pairs, const int count, const Reader *readers, const Tile *t, float scores[][TILE],
                          Upcoming *upcoming) {
    words sums[QUERIES][VECTORS] = {0};
    const float *factors[QUERIES];
    EACH_QUERY factors[i] = readers[i].query;
    accumulate(in_pairs, count, sums, factors, t->keys, TILE, t->key_size, upcoming);
    EACH_QUERY EACH_VECTOR AT(words, scores[i] + j * LANES) = sums[i][j];
}

/* Adds the weighted values for TILE dimensions, from `d` on. */
INLINE void multiply_values(const int in_pairs, const int count, const Reader *readers, const Tile *t, int64_t d,
                            float weights[][TILE], const floats *worth, Upcoming *upcoming) {
    words sums[QUERIES][VECTORS] = {0};
    const float *factors[QUERIES];
    EACH_QUERY factors[i] = weights[i];
    if (!in_pairs) EACH_QUERY EACH_VECTOR sums[i][j] = AT(words, readers[i].running->values + d + j * LANES);
    accumulate(in_pairs, count, sums, factors, t->values + d, t->value_size, TILE, upcoming);
    EACH_QUERY {
        float *values = readers[i].running->values + d;
        EACH_VECTOR {
            floats sum = (floats)sums[i][j];
            if (in_pairs) sum = load(values + j * LANES) + to_floats(sums[i][j]) * load(t->value_steps + d + j * LANES) * worth[i];
            store(values + j * LANES, sum);
        }
    }
}

/* Covers `count` queries with register tiles: the widest, and what is left in tiles of up to four. */
#define IN_TILES(...) \
    for (int done = 0, width; done < count; done += width) { \
        width = count - done >= widest ? widest : MIN(count - done, 4); \
        if (in_pairs) prefetch_cells(upcoming, upcoming->pace); \
        UNROLLED for (int n = 1; n <= widest; n++) \
            if (n == width && (n <= 4 || n == widest)) __VA_ARGS__; \
    }

/* Each step is done for a whole batch before the next, so that the CPU can overlap their long chains. */
INLINE void read_tile(const int in_pairs, int left, const Reader *readers, const Tile tile, Upcoming *upcoming) {
    const int widest = most_queries(in_pairs);
    const Tile *t = &tile;
    for (; left > 0; left -= BATCH, readers += BATCH) {
        const int count = MIN(left, BATCH);
        float scores[BATCH][TILE] __attribute__((aligned(64))), bases[BATCH];
        floats worth[BATCH];
        IN_TILES(multiply_keys(in_pairs, n, readers + done, t, scores + done, upcoming))
        ROLLED for (int i = 0; i < count; i++) bases[i] = score(in_pairs, readers + i, t, scores[i]);
        ROLLED for (int i = 0; i < count; i++) worth[i] = weigh(in_pairs, readers[i].running, bases[i], scores[i]);
        for (int64_t d = 0; d < t->value_size; d += TILE)
            IN_TILES(multiply_values(in_pairs, n, readers + done, t, d, scores + done, worth + done, upcoming))
    }
}

OUTLINE void read_floats(int count, const Reader *readers, const Tile *t, Upcoming *u) { read_tile(0, count, readers, *t, u); }
OUTLINE void read_pairs(int count, const Reader *readers, const Tile *t, Upcoming *u) { read_tile(1, count, readers, *t, u); }
