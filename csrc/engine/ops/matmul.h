/* Stored weights times float inputs, for dense layers and for experts.
 *
 * llama.cpp takes a dot product for each row and column, and so unpacks a weight many times. Here a piece of work is
 * a panel of rows and a group of columns, and each stretch of the panel is unpacked once for the whole group. */
#pragma once
#include "routing.h"
#include "rows.h"
#include "team.h"

_Static_assert(APOLLIA_ROW_STEP % LANES == 0 && APOLLIA_ROW_STEP % STREAMS == 0, "a last panel is whole vectors");

enum {
    PRIVATE_COLUMNS = 8,   /* Up to this many, rounding them in every thread is cheaper than meeting. */
    UNPACKING_COLUMNS = 4, /* Unpacking takes about as long as multiplying by this many. */
    PIECES_PER_THREAD = 16,
    LEAD = 8192,           /* bytes that prefetching keeps ahead of the next panel, whose last rows are needed at once */
};

/* The group that a thread is working on. */
typedef struct {
    const apollia_matmul *m;
    size_t row_bytes;
    Group group;
    const char *matrix, *inputs;
    const float *scales;
} Work;

INLINE float *output_of(const Work *work, int column) { return work->m->out + work->group.columns[column] * work->m->rows; }

/* Does a panel's worth of rows, taken from STREAMS places. */
INLINE void multiply_rows(const Format *f, const Work *work, int64_t start) {
    const int64_t apart = work->m->rows / STREAMS, first = start / STREAMS;
    const int columns = work->group.count;
    ROLLED for (int64_t row = first; row < MIN(first + PANEL / STREAMS, apart); row++)
        for (int done = 0; done < MIN(columns, most_row_columns(f)); done += FEW_COLUMNS)
            UNROLLED for (int count = 1; count <= FEW_COLUMNS; count++) {
                if (count != MIN(columns - done, FEW_COLUMNS)) continue;
                float sums[STREAMS][FEW_COLUMNS];
                dot_rows(f, count, work->matrix + row * work->row_bytes, apart * work->row_bytes, work->m->depth,
                         work->inputs + done * stretch_input_bytes(f),
                         (most_row_columns(f) > FEW_COLUMNS ? columns : count) * stretch_input_bytes(f), sums);
                UNROLLED for (int s = 0; s < STREAMS; s++)
                    UNROLLED for (int c = 0; c < count; c++) output_of(work, done + c)[row + s * apart] = sums[s][c] * work->scales[done + c];
            }
}

INLINE int multiplies_in_registers(const Format *f) { return arithmetic(f) == BLOCKS && f->weights == BLOCK; }

/* A whole panel times one column. The same arithmetic as `multiply_panel`, but each block stays in registers. */
INLINE void multiply_column(const Format *f, const Work *work, int64_t row, const char *next) {
    const size_t stride = work->row_bytes;
    const char *block = work->matrix + row * stride, *inputs = work->inputs;
    Totals totals = {0};
    for (int64_t left = work->m->depth / BLOCK; left > 0; left -= SUPER / BLOCK, inputs += sizeof(ByteInputs))
        ROLLED for (int64_t b = 0; b < MIN(left, SUPER / BLOCK); b++, block += f->bytes)
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                Ahead ahead = {next, CEIL_DIV(LANES * f->bytes, 64)};
                next += LANES * f->bytes;
                const ByteInputs *input = (const ByteInputs *)inputs;
                words quads[QUADS], sum = spread_word(input->starts + b);
                unpack_codes(f, block + v * LANES * stride, stride, &ahead, quads);
                UNROLLED for (int k = 0; k < QUADS; k++) sum = dot_bytes(sum, quads[k], spread_word(input->values + b * BLOCK + 4 * k));
                totals[v] += block_sum(sum) * (scales_to_lanes(f, block + v * LANES * stride, stride) * input->scales[b]);
            }
    memcpy(output_of(work, 0) + row, totals, sizeof totals);
}

INLINE void multiply_panel(const Format *f, const Work *work, int64_t row, const char *next) {
    const int64_t depth = work->m->depth, vectors = MIN(PANEL, work->m->rows - row) / LANES;
    const int columns = work->group.count, stretch = stretch_of(f), stretch_bytes = stretch / f->weights * f->bytes;
    const size_t stride = work->row_bytes;
    const char *rows = work->matrix + row * stride, *inputs = work->inputs;
    /* The cache lines for each BLOCK of the depth are shared between the two steps as their time is. */
    const int lines = CEIL_DIV(PANEL * f->bytes * BLOCK / f->weights, 64), tiles = CEIL_DIV(columns, COLUMN_TILE);
    const int unpacking = (lines * UNPACKING_COLUMNS / (UNPACKING_COLUMNS + columns) + 1) / PANEL_VECTORS;
    const int multiplying = CEIL_DIV(lines - unpacking * PANEL_VECTORS, tiles);
    Unpacked w[PANEL_VECTORS];
    Totals totals[GROUP_COLUMNS] __attribute__((aligned(64)));
    for (int c = 0; c < columns; c++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            totals[c][v] = (floats){0};
            __builtin_prefetch(output_of(work, c) + row + v * LANES, 1, 2);
        }
    memset(w + vectors, 0, (PANEL_VECTORS - vectors) * sizeof *w);
    for (int64_t d = 0; d < depth; d += stretch) {
        const int length = MIN(stretch, depth - d);
        Ahead ahead = {next, unpacking};
        ROLLED for (int64_t v = 0; v < vectors; v++) unpack(f, rows + v * LANES * stride, stride, length, &ahead, w + v);
        ahead.lines = multiplying;
        multiply(f, w, length, inputs, columns, totals, &ahead);
        rows += stretch_bytes, next += PANEL * stretch_bytes, inputs += columns * stretch_input_bytes(f);
    }
    for (int c = 0; c < columns; c++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
            if (v < vectors) store(output_of(work, c) + row + v * LANES, totals[c][v] * work->scales[c]);
}

typedef struct {
    int type;
    const Format *format, *panel_format;
    /* Rounds one of a group's `columns`, for which `out` has room. Returns the scale of the whole vector. */
    float (*round_input)(const float *input, int64_t depth, int column, int columns, char *out);
    /* Does the panel at `row`. `next` is the one that this thread will probably take after it. */
    void (*multiply)(const Work *, int64_t row, const char *next);
} Kernel;

INLINE int goes_by_rows(const Format *f, int columns) { return most_row_columns(f) && columns <= most_row_columns(f); }

INLINE float round_column(const Format *f, const float *input, int64_t depth, int column, int columns, char *out) {
    return round_input(f, input, depth, out + column * stretch_input_bytes(f), columns * stretch_input_bytes(f));
}

#define DEFINE_KERNEL(name, type, ...) \
    static const Format name##_format = {__VA_ARGS__}, name##_in_panels = {__VA_ARGS__, .in_panels = 1}; \
    static float name##_round(const float *input, int64_t depth, int column, int columns, char *out) { \
        if (goes_by_rows(&name##_format, columns)) return round_column(&name##_format, input, depth, column, columns, out); \
        return round_column(&name##_in_panels, input, depth, column, columns, out); \
    } \
    OUTLINE void name##_panel(const Work *work, int64_t row, const char *next) { multiply_panel(&name##_in_panels, work, row, next); } \
    static void name##_multiply(const Work *work, int64_t row, const char *next) { \
        const Format *f = &name##_format; \
        if (goes_by_rows(f, work->group.count)) multiply_rows(f, work, row); \
        else if (multiplies_in_registers(f) && work->group.count == 1 && row + PANEL <= work->m->rows) \
            multiply_column(f, work, row, next); \
        else name##_panel(work, row, next); \
    }
FORMATS(DEFINE_KERNEL)

static const Kernel *kernel_for(int type) {
#define LIST_KERNEL(name, type, ...) {type, &name##_format, &name##_in_panels, name##_round, name##_multiply},
    static const Kernel kernels[] = {FORMATS(LIST_KERNEL)};
    for (size_t i = 0; i < sizeof kernels / sizeof *kernels; i++)
        if (kernels[i].type == type) return kernels + i;
    return NULL;
}

static int depth_step(int type) { return kernel_for(type) ? kernel_for(type)->format->weights : 0; }

/* A group's rounded inputs: each column's scale, and then each stretch of all the columns. */
typedef struct {
    size_t scales_bytes, group_bytes;
    int is_shared; /* The threads round all groups together. Otherwise each rounds a group when it comes to it. */
} InputPlan;

INLINE size_t column_bytes(const Format *f, int64_t depth) { return CEIL_DIV(depth, stretch_of(f)) * stretch_input_bytes(f); }

static InputPlan plan_inputs(const apollia_matmul *m, const Kernel *kernel, int threads) {
    const size_t column = MAX(column_bytes(kernel->format, m->depth), column_bytes(kernel->panel_format, m->depth));
    const int64_t widest = MIN(m->tokens * m->slots, GROUP_COLUMNS);
    InputPlan p = {.scales_bytes = ROUND_UP(widest * sizeof(float), 128)};
    p.group_bytes = p.scales_bytes + ROUND_UP(widest * column, 128);
    p.is_shared = !m->choices && m->tokens > PRIVATE_COLUMNS && threads > CEIL_DIV(m->tokens, GROUP_COLUMNS);
    return p;
}

/* One token waits for memory, which delivers whole rows faster and more steadily than panels. So a target may hand
 * the larger super-blocks to another, ROW_READER, that reads them as they lie. */
#ifdef ROW_READER
extern const apollia_kernels ROW_READER;

static const apollia_kernels *row_reader(const apollia_matmul *m) {
    const Format *f = kernel_for(m->type)->format;
    return m->tokens == 1 && arithmetic(f) == SUPERS && f->low.bits >= 4 ? &ROW_READER : NULL;
}
#else
static const apollia_kernels *row_reader(const apollia_matmul *m) { return (void)m, NULL; }
#endif

static size_t matmul_scratch(const apollia_matmul *m, int threads) {
    if (row_reader(m)) return row_reader(m)->matmul_scratch(m, threads);
    return team_bytes(threads) + threads * (routing_bytes(m) + plan_inputs(m, kernel_for(m->type), threads).group_bytes);
}

/* Rounds one of `parts` shares of a group's columns. */
static void round_group(const apollia_matmul *m, const Kernel *kernel, const InputPlan *p, const Group *group, char *memory,
                        int part, int parts) {
    for (int c = group->count * part / parts; c < group->count * (part + 1) / parts; c++) {
        const char *input = m->input + group->columns[c] / (m->slots / m->inputs_per_token) * m->input_stride;
        ((float *)memory)[c] = kernel->round_input((const float *)input, m->depth, c, group->count, memory + p->scales_bytes);
    }
}

static void matmul(const apollia_matmul *m, apollia_thread t) {
    if (row_reader(m)) {
        row_reader(m)->matmul(m, t);
        return;
    }
    const Kernel *kernel = kernel_for(m->type);
    const Format *f = kernel->format;
    const InputPlan p = plan_inputs(m, kernel, t.most);
    char *routings = t.scratch + team_bytes(t.most), *rounded = routings + t.most * routing_bytes(m);
    const Routing r = route(m, routings + t.index * routing_bytes(m), t.index == 0);
    /* Taking a piece stalls the loads in flight, so a piece is several panels where there are plenty. */
    const int64_t panels = CEIL_DIV(m->rows, PANEL), all = r.count * panels;
    const int64_t run = m->tokens > PRIVATE_COLUMNS ? 1 : MIN(1 + all / (PIECES_PER_THREAD * t.count), 8);
    Share share = open_share(t, CEIL_DIV(all, run));
    if (p.is_shared) {
        for (int64_t g = 0; g < r.count; g++) round_group(m, kernel, &p, r.groups + g, rounded + g * p.group_bytes, t.index, t.count);
        meet(t);
    }

    Work work = {m, .row_bytes = m->depth / f->weights * f->bytes};
    const char *expected = NULL;
    for (int64_t panel = 0, end = 0, entered = -1;; panel++) {
        if (panel == end) {
            if ((panel = take_piece(&share) * run) < 0) return;
            end = MIN(panel + run, all);
        }
        const int64_t g = panel / panels, row = panel % panels * PANEL;
        if (g != entered) {
            char *memory = rounded + (p.is_shared ? g : t.index) * p.group_bytes;
            if (!p.is_shared) round_group(m, kernel, &p, r.groups + g, memory, 0, 1);
            work.group = r.groups[entered = g];
            work.matrix = m->weights + work.group.expert * m->rows * work.row_bytes;
            work.scales = (const float *)memory, work.inputs = memory + p.scales_bytes;
        }
        const char *rows = work.matrix + row * work.row_bytes;
        if (rows != expected && !goes_by_rows(f, work.group.count)) /* Unpacking would wait for one line at a time. */
            read_ahead(&(Ahead){rows, (PANEL * work.row_bytes + LEAD) / 64});
        const int64_t next_row = row + PANEL < m->rows ? work.group.expert * m->rows + row + PANEL
                                                       : r.groups[g + 1 < r.count ? g + 1 : g].expert * m->rows;
        expected = m->weights + next_row * work.row_bytes;
        kernel->multiply(&work, row, expected + LEAD);
    }
}
