/* Stored weights times float inputs, for dense layers and for experts.
 *
 * llama.cpp takes a dot product for each row and column, and so unpacks a weight many times. Here a piece of work is
 * a panel of rows and a group of columns, and each stretch of the panel is unpacked once for the whole group. */
#pragma once
#include "routing.h"
#include "rows.h"
#include "team.h"

_Static_assert(APOLLIA_ROW_STEP % LANES == 0 && APOLLIA_ROW_STEP % STREAMS == 0, "a last panel is whole vectors");

enum { PRIVATE_COLUMNS = 8 }; /* Up to this many, rounding them in every thread is cheaper than meeting. */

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
        ROLLED for (int64_t b = 0; b < MIN(left, SUPER / BLOCK); b++, block += f->bytes, next += LANES * f->bytes)
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                const ByteInputs *input = (const ByteInputs *)inputs;
                words quads[QUADS], sum = spread_word(input->starts + b);
                unpack_codes(f, block + v * LANES * stride, stride, next + v * LANES * stride, quads);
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
    Unpacked w[PANEL_VECTORS];
    Totals totals[GROUP_COLUMNS] __attribute__((aligned(64)));
    memset(totals, 0, columns * sizeof *totals);
    memset(w + vectors, 0, (PANEL_VECTORS - vectors) * sizeof *w);
    for (int64_t d = 0; d < depth; d += stretch) {
        const int length = MIN(stretch, depth - d);
        ROLLED for (int64_t v = 0; v < vectors; v++) unpack(f, rows + v * LANES * stride, stride, length, next + v * LANES * stride, w + v);
        multiply(f, w, length, inputs, columns, totals);
        rows += stretch_bytes, next += LANES * stretch_bytes, inputs += columns * stretch_input_bytes(f);
    }
    for (int c = 0; c < columns; c++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
            if (v < vectors) store(output_of(work, c) + row + v * LANES, totals[c][v] * work->scales[c]);
}

typedef struct {
    int type;
    const Format *format;
    float (*round_input)(const float *input, int64_t depth, int for_panels, char *out, size_t stride);
    /* Does the panel at `row`. `next` is the one that this thread will probably take after it. */
    void (*multiply)(const Work *, int64_t row, const char *next);
} Kernel;

#define DEFINE_KERNEL(name, type, ...) \
    static const Format name##_format = {__VA_ARGS__}; \
    static float name##_round(const float *input, int64_t depth, int for_panels, char *out, size_t stride) { \
        return round_input(&name##_format, input, depth, for_panels, out, stride); \
    } \
    OUTLINE void name##_panel(const Work *work, int64_t row, const char *next) { multiply_panel(&name##_format, work, row, next); } \
    static void name##_multiply(const Work *work, int64_t row, const char *next) { \
        const Format *f = &name##_format; \
        if (most_row_columns(f) && work->group.count <= most_row_columns(f)) multiply_rows(f, work, row); \
        else if (multiplies_in_registers(f) && work->group.count == 1 && row + PANEL <= work->m->rows) \
            multiply_column(f, work, row, next); \
        else name##_panel(work, row, next); \
    }
FORMATS(DEFINE_KERNEL)

static const Kernel *kernel_for(int type) {
#define LIST_KERNEL(name, type, ...) {type, &name##_format, name##_round, name##_multiply},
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

static InputPlan plan_inputs(const apollia_matmul *m, const Format *f, int threads) {
    const int64_t widest = MIN(m->tokens * m->slots, GROUP_COLUMNS);
    InputPlan p = {.scales_bytes = ROUND_UP(widest * sizeof(float), 128)};
    p.group_bytes = p.scales_bytes + ROUND_UP(CEIL_DIV(m->depth, stretch_of(f)) * widest * stretch_input_bytes(f), 128);
    p.is_shared = !m->choices && m->tokens > PRIVATE_COLUMNS && threads > CEIL_DIV(m->tokens, GROUP_COLUMNS);
    return p;
}

static size_t matmul_scratch(const apollia_matmul *m, int threads) {
    return team_bytes(threads) + threads * (routing_bytes(m) + plan_inputs(m, kernel_for(m->type)->format, threads).group_bytes);
}

/* Rounds one of `parts` shares of a group's columns. */
static void round_group(const apollia_matmul *m, const Kernel *kernel, const InputPlan *p, const Group *group, char *memory,
                        int part, int parts) {
    const size_t bytes = stretch_input_bytes(kernel->format);
    const int for_panels = group->count > most_row_columns(kernel->format);
    for (int c = group->count * part / parts; c < group->count * (part + 1) / parts; c++) {
        const char *input = m->input + group->columns[c] / (m->slots / m->inputs_per_token) * m->input_stride;
        ((float *)memory)[c] = kernel->round_input((const float *)input, m->depth, for_panels,
                                                   memory + p->scales_bytes + c * bytes, group->count * bytes);
    }
}

static void matmul(const apollia_matmul *m, apollia_thread t) {
    const Kernel *kernel = kernel_for(m->type);
    const Format *f = kernel->format;
    const InputPlan p = plan_inputs(m, f, t.most);
    char *routings = t.scratch + team_bytes(t.most), *rounded = routings + t.most * routing_bytes(m);
    const Routing r = route(m, routings + t.index * routing_bytes(m), t.index == 0);
    const int64_t panels = CEIL_DIV(m->rows, PANEL), pieces = r.count * panels;
    Share share = open_share(t, pieces);
    if (p.is_shared) {
        for (int64_t g = 0; g < r.count; g++) round_group(m, kernel, &p, r.groups + g, rounded + g * p.group_bytes, t.index, t.count);
        meet(t);
    }

    Work work = {m, .row_bytes = m->depth / f->weights * f->bytes};
    for (int64_t piece, entered = -1; (piece = take_piece(&share)) >= 0;) {
        const int64_t g = piece / panels, row = piece % panels * PANEL;
        if (g != entered) {
            char *memory = rounded + (p.is_shared ? g : t.index) * p.group_bytes;
            if (!p.is_shared) round_group(m, kernel, &p, r.groups + g, memory, 0, 1);
            work.group = r.groups[entered = g];
            work.matrix = m->weights + work.group.expert * m->rows * work.row_bytes;
            work.scales = (const float *)memory, work.inputs = memory + p.scales_bytes;
        }
        const int64_t next_row = row + PANEL < m->rows ? work.group.expert * m->rows + row + PANEL
                                                       : r.groups[g + 1 < r.count ? g + 1 : g].expert * m->rows;
        kernel->multiply(&work, row, m->weights + next_row * work.row_bytes);
    }
}
