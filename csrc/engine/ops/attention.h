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
#include "attention_tile.h"
#include "team.h"

enum {
    BLOCK_ROWS = 64,
    TASK_QUERIES = 384, /* whose state stays in the L2 cache */
    PAIRED_READERS = 12, /* who repay rounding a tile */
    MAX_PARTS = 8,
    FEW_TASKS_PER_THREAD = 4,
    MASKED = 0xFC00, /* -inf as f16 */
};

typedef struct {
    int64_t group, block_rows, blocks, span, queries, tasks, parts;
    size_t running, states; /* bytes for one query, and for one task's */
    size_t counters, shared, per_thread; /* where the first two end, and the size of the last */
} Plan;

typedef struct {
    uint64_t *seen_by; /* per cell, a bit per row of the block */
    int32_t *list;     /* with as much room again, for sorting */
    int64_t length;
    float *queries, *paired_queries;
    Reader *readers;
    Tile tile;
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
    p.per_thread = p.states + ROUND_UP(a->cell_count, 16) * (sizeof(uint64_t) + 2 * sizeof(int32_t)) +
                   ROUND_UP(p.queries * sizeof(Reader), 64) +
                   ((p.queries * 3 / 2 + 1 + TILE) * a->key_size + (TILE + 1) * a->value_size + TILE) * sizeof(float);
    return p;
}

static size_t attention_scratch(const apollia_attention *a, int threads) {
    Plan p = make_plan(a, threads);
    return p.shared + threads * p.per_thread;
}

static Workspace carve(const apollia_attention *a, const Plan *p, char *memory) {
    Workspace w = {.states = memory};
    w.queries = (float *)(memory + p->states);
    w.paired_queries = w.queries + p->queries * a->key_size;
    w.tile = (Tile){w.paired_queries + p->queries * a->key_size / 2, .key_size = a->key_size, .value_size = a->value_size};
    w.tile.values = w.tile.keys + TILE * a->key_size;
    w.tile.key_steps = w.tile.values + TILE * a->value_size;
    w.tile.value_steps = w.tile.key_steps + TILE;
    w.readers = (Reader *)(w.tile.value_steps + a->value_size);
    w.seen_by = (uint64_t *)(w.readers + p->queries);
    w.list = (int32_t *)(w.seen_by + a->cell_count);
    return w;
}

/* A bit for each of `count` mask rows that sees each of the next `width` columns, in two halves. */
INLINE int read_masks(const char *masks, size_t stride, int count, int width, words bits[2]) {
    UNROLLED for (int h = 0; h < 2; h++) {
        bits[h] = (words){0};
        for (int r = MIN(count, 32 * (h + 1)) - 1; r >= 32 * h; r--) {
            halves mask = (halves){0} + MASKED;
            if (width == LANES) mask = AT(halves, masks + r * stride);
            else memcpy(&mask, masks + r * stride, 2 * width);
            bits[h] = 2 * bits[h] - (words)(zero_extended(mask) != MASKED);
        }
    }
    return any((bits[0] | bits[1]) != 0);
}

/* Every thread does this in every layer, so it must cost little beside a thread's share of the work. */
OUTLINE void list_cells(const apollia_attention *a, Workspace *w, int64_t first, int64_t rows) {
    const int is_in_order = rows == 1 || a->rows == 1;
    uint64_t *restrict seen_by = w->seen_by;
    int32_t *restrict found = is_in_order ? w->list : w->list + a->cell_count;
    int64_t length = 0, columns = a->columns;
    memset(seen_by, 0, a->cell_count * sizeof(uint64_t));
    for (int64_t r = 0, count; r < rows; r += count) {
        const int64_t slice = (first + r) / a->rows, row = (first + r) % a->rows;
        const char *masks = a->mask + slice * a->mask_slice + row * a->mask_row;
        const int32_t *cells = a->cells ? a->cells + slice * columns : NULL;
        count = MIN(a->rows - row, rows - r);
        for (int64_t column = 0; column < columns; column += LANES) {
            words bits[2];
            if (!read_masks(masks + 2 * column, a->mask_row, count, MIN(LANES, columns - column), bits)) continue;
            for (int i = 0; i < LANES; i++) {
                const uint64_t seen = (bits[0][i] | (uint64_t)bits[1][i] << 32) << r;
                if (!seen) continue;
                const int32_t cell = cells ? cells[column + i] : (int32_t)column + i;
                if (!seen_by[cell]) found[length++] = cell;
                seen_by[cell] |= seen;
            }
        }
    }
    w->length = length;
    if (is_in_order) return;
    int32_t places[BLOCK_ROWS + 1] = {0};
    for (int64_t i = 0; i < length; i++) places[__builtin_ctzll(seen_by[found[i]]) + 1]++;
    for (int r = 1; r < rows; r++) places[r] += places[r - 1];
    for (int64_t i = 0; i < length; i++) w->list[places[__builtin_ctzll(seen_by[found[i]])]++] = found[i];
}

/* The rows of a block and the first of a span's KV heads. Its queries are ordered by KV head, row and head. */
typedef struct {
    int64_t first_row, rows, first_kv_head;
} Task;

/* Converts one head of a tile, padded with its last cell. It prefetches for one cell in each `every`. */
OUTLINE void widen_tile(const apollia_attention *a, const Tile *t, int64_t head, const int32_t *cells, int width,
                        Upcoming *upcoming, int every) {
    const char *k = a->k + head * a->k_head, *v = a->v + head * a->v_head;
    const int64_t value_size = a->value_size;
    const size_t k_cell = a->k_cell, v_cell = a->v_cell;
    float *wide = t->values;
    Upcoming u = *upcoming;
    for (int lead = 0; lead < TILE; lead += LANES) {
        const uint16_t *keys[LANES];
        for (int lane = 0; lane < LANES; lane++, wide += value_size) {
            const int64_t cell = cells[MIN(lead + lane, width - 1)];
            if (!(lane & (every - 1))) prefetch_cells(&u, 1);
            keys[lane] = (const uint16_t *)(k + cell * k_cell);
            const uint16_t *value = (const uint16_t *)(v + cell * v_cell);
            for (int64_t d = 0; d < value_size; d += APOLLIA_HEAD_STEP)
                UNROLLED for (int i = 0; i < APOLLIA_HEAD_STEP; i += LANES) store(wide + d + i, widen(value + d + i));
        }
        widen_transposed(keys, a->key_size, t->keys + lead, TILE);
    }
    *upcoming = u;
}

enum { BYTE_BLOCK = 32, BYTE_BLOCK_SIZE = 2 + BYTE_BLOCK }; /* an f16 scale, and signed bytes */
_Static_assert(APOLLIA_HEAD_STEP % BYTE_BLOCK == 0, "a head is whole blocks");

INLINE int64_t stored_bytes(const apollia_attention *a, int64_t size) { return a->in_bytes ? size / BYTE_BLOCK * BYTE_BLOCK_SIZE : 2 * size; }

/* As `widen_tile`, for a cache in bytes. */
OUTLINE void widen_bytes(const apollia_attention *a, const Tile *t, int64_t head, const int32_t *cells, int width,
                         Upcoming *upcoming, int every) {
    const int64_t key_size = a->key_size, value_size = a->value_size;
    char keys[APOLLIA_MAX_HEAD / BYTE_BLOCK][LANES][BYTE_BLOCK];
    uint16_t scales[APOLLIA_MAX_HEAD / BYTE_BLOCK][LANES];
    float *wide = t->values;
    for (int lead = 0; lead < TILE; lead += LANES) {
        for (int lane = 0; lane < LANES; lane++) {
            const int64_t cell = cells[MIN(lead + lane, width - 1)];
            const char *k = a->k + head * a->k_head + cell * a->k_cell, *v = a->v + head * a->v_head + cell * a->v_cell;
            if (!(lane & (every - 1))) prefetch_cells(upcoming, 1);
            for (int64_t b = 0; b < key_size / BYTE_BLOCK; b++, k += BYTE_BLOCK_SIZE)
                scales[b][lane] = AT(uint16_t, k), memcpy(keys[b][lane], k + 2, BYTE_BLOCK);
            for (int64_t b = 0; b < value_size / BYTE_BLOCK; b++, v += BYTE_BLOCK_SIZE) {
                const halves scale = AT(uint16_t, v) + (halves){0};
                UNROLLED for (int i = 0; i < BYTE_BLOCK; i += LANES, wide += LANES) store(wide, widen_signed_bytes(v + 2 + i) * widen(&scale));
            }
        }
        for (int64_t d = 0; d < key_size; d += 16) {
            const floats scale = widen(scales[d / BYTE_BLOCK]);
            words quads[4];
            rows_to_lanes(keys[d / BYTE_BLOCK][0] + d % BYTE_BLOCK, BYTE_BLOCK, quads);
            UNROLLED for (int i = 0; i < 16; i++) store(t->keys + (d + i) * TILE + lead, signed_byte(quads[i / 4], i % 4) * scale);
        }
    }
}

INLINE void locate(const Plan *p, const Task *task, int64_t query, int64_t *row, int64_t *head) {
    *row = task->first_row + query / p->group % task->rows;
    *head = (task->first_kv_head + query / p->group / task->rows) * p->group + query % p->group;
}

INLINE int may_pair(const apollia_attention *a, const Plan *p) {
    return a->may_round && a->key_size <= MOST_PAIRED && p->block_rows * p->group >= PAIRED_READERS;
}

/* Scales the queries, pairs them if a tile may want that, and returns the largest step. */
OUTLINE float prepare_queries(const apollia_attention *a, const Plan *p, const Workspace *w, const Task *task, char *states) {
    const float scale = a->scale * LOG2_E;
    float coarsest = 0;
    memset(states, 0, p->states);
    for (int64_t i = 0, row, head; i < p->span * task->rows * p->group; i++) {
        locate(p, task, i, &row, &head);
        const float *given = (const float *)(a->q + row / a->rows * a->q_slice + row % a->rows * a->q_row + head * a->q_head);
        float *query = w->queries + i * a->key_size;
        Running *running = (Running *)(states + i * p->running);
        for (int64_t d = 0; d < a->key_size; d += LANES) store(query + d, load(given + d) * scale);
        running->top = UNSEEN;
#if FAST_PAIRS
        if (!may_pair(a, p)) continue;
        running->query_step = pair_across(query, a->key_size, w->paired_queries + i * a->key_size / 2);
        coarsest = MAX(running->query_step, coarsest);
#endif
    }
    return coarsest;
}

static void attend(const apollia_attention *a, const Plan *p, const Workspace *w, const Task *task, int64_t start,
                   int64_t end, char *states) {
    const float query_step = prepare_queries(a, p, w, task, states);
    if (start >= end) return;
    Upcoming upcoming = {a, a->k + task->first_kv_head * a->k_head, a->v + task->first_kv_head * a->v_head,
                         w->list + start + TILE, w->list + end - 1, .span = p->span,
                         stored_bytes(a, a->key_size), stored_bytes(a, a->value_size)};
    for (; start < end; start += TILE) {
        const int width = (int)MIN(TILE, end - start);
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
        /* Prefetching is shared between widening and reading, roughly as their time is. */
        const int readers = __builtin_popcountll(some) * p->group, every = readers > 8 ? 4 : 2;
        upcoming.pace = CEIL_DIV(TILE - TILE / every, CEIL_DIV(readers, QUERIES) * (1 + (int)a->value_size / TILE));
        for (int64_t head = 0; head < p->span; head++) {
            upcoming.owed = TILE;
            (a->in_bytes ? widen_bytes : widen_tile)(a, &w->tile, task->first_kv_head + head, w->list + start, width, &upcoming, every);
#if FAST_PAIRS
            const int in_pairs = readers >= PAIRED_READERS && may_pair(a, p) && pair_tile(&w->tile, query_step);
#else
            const int in_pairs = 0 * query_step;
#endif
            const float *queries = in_pairs ? w->paired_queries : w->queries;
            Reader *reader = w->readers;
            for (uint64_t rows = some; rows; rows &= rows - 1) {
                const int64_t row = __builtin_ctzll(rows), first = (head * task->rows + row) * p->group;
                for (int64_t i = first; i < first + p->group; i++)
                    *reader++ = (Reader){queries + i * (a->key_size >> in_pairs), (Running *)(states + i * p->running), visible[row]};
            }
            (in_pairs ? read_pairs : read_floats)(readers, w->readers, &w->tile, &upcoming);
        }
    }
}

OUTLINE void merge_parts(const apollia_attention *a, const Plan *p, const Task *task, const char *states) {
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
