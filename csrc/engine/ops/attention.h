/* Attention over a KV cache that many sequences share.
 *
 * Up to 64 query rows form a block. Their masks are reduced to the list of cells that any of them sees,
 * in order of first sight, which puts a shared prefix, and each sequence's own cells, in runs. Each tile
 * of that list is converted to float once, and then serves only the rows that see some of it, with all
 * their grouped heads.
 *
 * A task is a block and a span of KV heads. A cell's heads lie side by side in memory, so the span is as wide as
 * the cache allows. When there are too few tasks to keep the threads even, each is cut along the list, and the
 * thread that finishes last merges the parts. */
#pragma once
#include "team.h"

enum {
    BLOCK_ROWS = 64,
    VECTORS = ATTENTION_VECTORS,
    QUERIES = ATTENTION_QUERIES,
    TILE = VECTORS * LANES,
    TASK_QUERIES = 384, /* whose state stays in the L2 cache */
    MAX_PARTS = 8,
    FEW_TASKS_PER_THREAD = 4,
    MASKED = 0xFC00, /* -inf as f16 */
};

_Static_assert(TILE <= 32, "a word has a bit for each cell of a tile");
_Static_assert(APOLLIA_HEAD_STEP % TILE == 0, "values are summed a tile's width at a time");

/* A score may pass the running maximum by this many powers of two before the sums are rescaled. */
#define HEADROOM 8.0f
#define UNSEEN -1e30f
#define WHOLE_TILE (uint32_t)(((uint64_t)1 << TILE) - 1)

/* The online softmax of one query. */
typedef struct {
    float top, padding[LANES - 1];
    float total[LANES];
    float values[];
} Running;

typedef struct {
    int64_t group, block_rows, blocks, span, queries, tasks, parts;
    size_t running, states; /* bytes for one query, and for one task's */
    size_t counters, shared, per_thread; /* where the first two end, and the size of the last */
} Plan;

typedef struct {
    uint64_t *seen_by; /* per cell, a bit per row of the block */
    int32_t *list;
    int64_t length;
    float *queries, *keys, *values;
    char *states;
} Workspace;

static Plan make_plan(const apollia_attention *a, int threads) {
    Plan p;
    int64_t rows = a->slices * a->rows;
    p.group = a->heads / a->kv_heads;
    p.blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
    p.block_rows = (rows + p.blocks - 1) / p.blocks;
    for (p.span = a->kv_heads;; p.span--) {
        p.queries = p.span * p.block_rows * p.group;
        p.tasks = p.blocks * a->kv_heads / p.span;
        if (p.span == 1 || (a->kv_heads % p.span == 0 && p.queries <= TASK_QUERIES && p.tasks * MAX_PARTS >= threads)) break;
    }
    p.parts = 1;
    if (p.tasks < FEW_TASKS_PER_THREAD * threads)
        while (p.parts < MAX_PARTS && p.tasks * p.parts % threads) p.parts++;
    p.running = sizeof(Running) + a->value_size * sizeof(float);
    p.states = p.queries * p.running;
    p.counters = team_bytes(threads) + ROUND_UP(FEW_TASKS_PER_THREAD * threads * sizeof(atomic_int), 64);
    p.shared = p.counters + (p.parts > 1 ? p.tasks * p.parts * p.states : 0);
    p.per_thread = p.states + ROUND_UP(a->cell_count, 16) * (sizeof(uint64_t) + sizeof(int32_t)) +
                   ((p.queries + TILE) * a->key_size + TILE * a->value_size) * sizeof(float);
    return p;
}

static size_t attention_scratch(const apollia_attention *a, int threads) {
    Plan p = make_plan(a, threads);
    return p.shared + threads * p.per_thread;
}

static Workspace carve(const apollia_attention *a, const Plan *p, char *memory) {
    Workspace w = {.states = memory};
    w.queries = (float *)(memory + p->states);
    w.keys = w.queries + p->queries * a->key_size;
    w.values = w.keys + TILE * a->key_size;
    w.seen_by = (uint64_t *)(w.values + TILE * a->value_size);
    w.list = (int32_t *)(w.seen_by + a->cell_count);
    return w;
}

static void list_cells(const apollia_attention *a, Workspace *w, int64_t first, int64_t rows) {
    uint64_t *restrict seen_by = w->seen_by;
    int32_t *restrict list = w->list;
    int64_t length = 0, columns = a->columns;
    memset(seen_by, 0, a->cell_count * sizeof(uint64_t));
    for (int64_t r = 0; r < rows; r++) {
        int64_t slice = (first + r) / a->rows, row = (first + r) % a->rows;
        const uint16_t *mask = (const uint16_t *)(a->mask + slice * a->mask_slice + row * a->mask_row);
        const int32_t *cells = a->cells ? a->cells + slice * columns : NULL;
        for (int64_t column = 0; column < columns; column++) {
            if (mask[column] == MASKED) continue;
            int32_t cell = cells ? cells[column] : (int32_t)column;
            if (!seen_by[cell]) list[length++] = cell;
            seen_by[cell] |= (uint64_t)1 << r;
        }
    }
    w->length = length;
}

typedef struct {
    const float *query;
    Running *running;
    uint32_t visible; /* a bit per cell of the tile */
} Reader;

/* sums[i] += factors[i] . matrix, over VECTORS vectors of each of the matrix's `depth` rows */
INLINE void accumulate(const int count, floats sums[QUERIES][VECTORS], const float *const *factors,
                       const float *matrix, int64_t stride, int64_t depth) {
    _Pragma("GCC unroll 2") for (int64_t d = 0; d < depth; d++, matrix += stride) {
        floats spread[QUERIES];
        UNROLLED for (int i = 0; i < count; i++) spread[i] = splat(factors[i][d]);
        UNROLLED for (int j = 0; j < VECTORS; j++) {
            floats row = load(matrix + j * LANES);
            IN_REGISTER(row);
            UNROLLED for (int i = 0; i < count; i++) sums[i][j] += spread[i] * row;
        }
    }
}

static void raise_top(Running *running, float top, int64_t value_size) {
    floats shrink = power_of_two(splat(running->top - top));
    running->top = top;
    store(running->total, load(running->total) * shrink);
    for (int64_t d = 0; d < value_size; d += LANES) store(running->values + d, load(running->values + d) * shrink);
}

INLINE void read_tile(const int count, const Reader *readers, const Workspace *w, int64_t key_size,
                      int64_t value_size) {
    floats sums[QUERIES][VECTORS];
    float weights[QUERIES][TILE] __attribute__((aligned(64)));
    const float *factors[QUERIES];
    UNROLLED for (int i = 0; i < count; i++) {
        factors[i] = readers[i].query;
        UNROLLED for (int j = 0; j < VECTORS; j++) sums[i][j] = (floats){0};
    }
    accumulate(count, sums, factors, w->keys, TILE, key_size);
    UNROLLED for (int i = 0; i < count; i++)
        UNROLLED for (int j = 0; j < VECTORS; j++) store(weights[i] + j * LANES, sums[i][j]);

    UNROLLED for (int i = 0; i < count; i++) {
        Running *running = readers[i].running;
        floats scores[VECTORS];
        UNROLLED for (int j = 0; j < VECTORS; j++) scores[j] = load(weights[i] + j * LANES);
        if (readers[i].visible != WHOLE_TILE) {
            const ints bit = (ints)(1 << lane_numbers());
            UNROLLED for (int j = 0; j < VECTORS; j++)
                scores[j] = choose((bit & (int32_t)(readers[i].visible >> j * LANES)) != 0, scores[j], splat(-INFINITY));
        }
        floats tops = larger(scores[0], scores[1]);
        UNROLLED for (int j = 2; j < VECTORS; j += 2) tops = larger(tops, larger(scores[j], scores[j + 1]));
        if (any(tops > running->top + HEADROOM)) raise_top(running, lane_max(tops), value_size);
        floats total = load(running->total), top = splat(running->top);
        UNROLLED for (int j = 0; j < VECTORS; j++) {
            floats weight = power_of_two(scores[j] - top);
            store(weights[i] + j * LANES, weight);
            total += weight;
        }
        store(running->total, total);
        factors[i] = weights[i];
    }

    for (int64_t d = 0; d < value_size; d += TILE) {
        UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int j = 0; j < VECTORS; j++) sums[i][j] = load(readers[i].running->values + d + j * LANES);
        accumulate(count, sums, factors, w->values + d, value_size, TILE);
        UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int j = 0; j < VECTORS; j++) store(readers[i].running->values + d + j * LANES, sums[i][j]);
    }
}

static void read_tile_with(int count, const Reader *readers, const Workspace *w, int64_t key_size, int64_t value_size) {
    for (int width; count > 0; count -= width, readers += width) {
        width = count == QUERIES ? count : MIN(count, 4);
        UNROLLED for (int n = 1; n <= QUERIES; n++)
            if (n == width && (n <= 4 || n == QUERIES)) read_tile(n, readers, w, key_size, value_size);
    }
}

INLINE void prefetch(const char *at, int64_t halves) {
    for (int64_t byte = 0; byte < 2 * halves; byte += 64) __builtin_prefetch(at + byte, 0, 2);
}

/* The rows of a block and the first of a span's KV heads. Its queries are ordered by KV head, row and head. */
typedef struct {
    int64_t first_row, rows, first_kv_head;
} Task;

/* The cell and head that prefetching has reached, about a tile ahead: hardware cannot follow a list. */
typedef struct {
    int64_t at, head;
} ReadAhead;

/* Converts one head of a tile, padded with its last cell. */
static void widen_tile(const apollia_attention *a, const Plan *p, const Workspace *w, const Task *task, int64_t head,
                       int64_t start, int64_t end, ReadAhead *ahead) {
    const char *k = a->k + task->first_kv_head * a->k_head, *v = a->v + task->first_kv_head * a->v_head;
    const int64_t key_size = a->key_size, value_size = a->value_size, span = p->span;
    const size_t k_cell = a->k_cell, v_cell = a->v_cell, k_head = a->k_head, v_head = a->v_head;
    const int32_t *list = w->list;
    float *wide = w->values, *wide_keys = w->keys;
    ReadAhead next = *ahead;
    for (int lead = 0; lead < TILE; lead += LANES) {
        const uint16_t *keys[LANES];
        for (int lane = 0; lane < LANES; lane++, wide += value_size) {
            int64_t cell = list[MIN(start + lead + lane, end - 1)], later = list[MIN(next.at, end - 1)];
            prefetch(k + later * k_cell + next.head * k_head, key_size);
            prefetch(v + later * v_cell + next.head * v_head, value_size);
            if (++next.head == span) next = (ReadAhead){next.at + 1, 0};
            keys[lane] = (const uint16_t *)(k + cell * k_cell + head * k_head);
            const uint16_t *value = (const uint16_t *)(v + cell * v_cell + head * v_head);
            for (int64_t d = 0; d < value_size; d += APOLLIA_HEAD_STEP)
                UNROLLED for (int i = 0; i < APOLLIA_HEAD_STEP; i += LANES) store(wide + d + i, widen(value + d + i));
        }
        widen_transposed(keys, key_size, wide_keys + lead, TILE);
    }
    *ahead = next;
}

INLINE void locate(const Plan *p, const Task *task, int64_t query, int64_t *row, int64_t *head) {
    *row = task->first_row + query / p->group % task->rows;
    *head = (task->first_kv_head + query / p->group / task->rows) * p->group + query % p->group;
}

static void attend(const apollia_attention *a, const Plan *p, const Workspace *w, const Task *task, int64_t start,
                   int64_t end, char *states) {
    const float scale = a->scale * LOG2_E;
    memset(states, 0, p->states);
    for (int64_t i = 0, row, head; i < p->span * task->rows * p->group; i++) {
        locate(p, task, i, &row, &head);
        const float *query = (const float *)(a->q + row / a->rows * a->q_slice + row % a->rows * a->q_row + head * a->q_head);
        for (int64_t d = 0; d < a->key_size; d += LANES) store(w->queries + i * a->key_size + d, load(query + d) * scale);
        ((Running *)(states + i * p->running))->top = UNSEEN;
    }
    for (ReadAhead ahead = {start + TILE, 0}; start < end; start += TILE) {
        int width = (int)MIN(TILE, end - start);
        uint64_t seen_by[TILE], some = 0, all = width == TILE ? ~(uint64_t)0 : 0;
        uint32_t visible[BLOCK_ROWS];
        for (int c = 0; c < width; c++) {
            seen_by[c] = w->seen_by[w->list[start + c]];
            some |= seen_by[c];
            all &= seen_by[c];
        }
        for (uint64_t rows = some; rows; rows &= rows - 1) {
            int row = __builtin_ctzll(rows);
            visible[row] = all >> row & 1 ? WHOLE_TILE : 0;
            if (!visible[row])
                for (int c = 0; c < width; c++) visible[row] |= (uint32_t)(seen_by[c] >> row & 1) << c;
        }
        for (int64_t head = 0; head < p->span; head++) {
            widen_tile(a, p, w, task, head, start, end, &ahead);
            Reader readers[QUERIES];
            int count = 0;
            for (uint64_t rows = some; rows; rows &= rows - 1) {
                int64_t row = __builtin_ctzll(rows), first = (head * task->rows + row) * p->group;
                for (int64_t i = first; i < first + p->group; i++) {
                    readers[count++] = (Reader){w->queries + i * a->key_size, (Running *)(states + i * p->running), visible[row]};
                    if (count == QUERIES) {
                        read_tile_with(count, readers, w, a->key_size, a->value_size);
                        count = 0;
                    }
                }
            }
            read_tile_with(count, readers, w, a->key_size, a->value_size);
        }
    }
}

static void merge_parts(const apollia_attention *a, const Plan *p, const Task *task, const char *states) {
    for (int64_t i = 0, row, head; i < p->span * task->rows * p->group; i++) {
        const Running *parts[MAX_PARTS];
        locate(p, task, i, &row, &head);
        const float sink = a->sinks ? a->sinks[head] * LOG2_E : -INFINITY;
        float shares[MAX_PARTS], top = sink > UNSEEN ? sink : UNSEEN, total = 0;
        for (int64_t s = 0; s < p->parts; s++) {
            parts[s] = (const Running *)(states + s * p->states + i * p->running);
            top = parts[s]->top > top ? parts[s]->top : top;
        }
        for (int64_t s = 0; s < p->parts; s++) {
            shares[s] = power_of_two(splat(parts[s]->top - top))[0];
            total += shares[s] * lane_sum(load(parts[s]->total));
        }
        if (a->sinks) total += power_of_two(splat(sink - top))[0];
        float inverse = total > 0 ? 1 / total : 0;
        float *out = a->out + (row * a->heads + head) * a->value_size;
        for (int64_t d = 0; d < a->value_size; d += LANES) {
            floats sum = {0};
            for (int64_t s = 0; s < p->parts; s++) sum += shares[s] * load(parts[s]->values + d);
            store(out + d, sum * inverse);
        }
    }
}

static void attention(const apollia_attention *a, apollia_thread t) {
    const Plan p = make_plan(a, t.most);
    Workspace w = carve(a, &p, t.scratch + p.shared + t.index * p.per_thread);
    atomic_int *parts_done = (atomic_int *)(t.scratch + team_bytes(t.most));
    Share share = open_share(t, p.tasks * p.parts);
    for (int64_t unit, listed = -1; (unit = take_piece(&share)) >= 0;) {
        int64_t index = unit / p.parts, part = unit % p.parts, first = index * p.span / a->kv_heads * p.block_rows;
        const Task task = {first, MIN(p.block_rows, a->slices * a->rows - first), index * p.span % a->kv_heads};
        if (first != listed) list_cells(a, &w, first, task.rows);
        listed = first;
        int64_t tiles = (w.length + TILE - 1) / TILE;
        int64_t start = tiles * part / p.parts * TILE, end = MIN(tiles * (part + 1) / p.parts * TILE, w.length);
        char *states = p.parts > 1 ? t.scratch + p.counters + index * p.parts * p.states : w.states;
        attend(a, &p, &w, &task, start, end, states + part * p.states);
        if (p.parts > 1) {
            if (atomic_fetch_add(&parts_done[index], 1) + 1 < p.parts) continue;
            atomic_store(&parts_done[index], 0);
        }
        merge_parts(a, &p, &task, states);
    }
}
