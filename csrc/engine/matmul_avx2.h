/* Quantised weights times float activations, for AVX2. Each thread takes panels of 16 weight rows,
 * and unpacks each block of a panel once, with its rows in the lanes, for a whole group of columns. */

enum {
    COLUMN_GROUP = 80, /* whose activations stay in the L2 cache */
    FEW_COLUMNS = 3,
    STREAMS = 4,       /* distant runs of rows, read side by side to keep more loads in flight */
    READ_AHEAD = 1536, /* bytes */
};

/* out[i] holds, in lane r, bytes 4i to 4i+3 of row r. */
INLINE void rows_to_lanes(const char *bytes, size_t stride, __m256i out[4]) {
    __m256i r[4];
    UNROLLED for (int i = 0; i < 4; i++)
        r[i] = _mm256_loadu2_m128i((const __m128i *)(bytes + (i + 4) * stride), (const __m128i *)(bytes + i * stride));
    __m256i a = _mm256_unpacklo_epi32(r[0], r[1]), b = _mm256_unpackhi_epi32(r[0], r[1]);
    __m256i c = _mm256_unpacklo_epi32(r[2], r[3]), d = _mm256_unpackhi_epi32(r[2], r[3]);
    out[0] = _mm256_unpacklo_epi64(a, c), out[1] = _mm256_unpackhi_epi64(a, c);
    out[2] = _mm256_unpacklo_epi64(b, d), out[3] = _mm256_unpackhi_epi64(b, d);
}

INLINE floats halves_to_lanes(const char *half, size_t stride) {
    int16_t __attribute__((vector_size(16))) halves;
    UNROLLED for (int i = 0; i < 8; i++) halves[i] = *(const int16_t *)(half + i * stride);
    return _mm256_cvtph_ps((__m128i)halves);
}

INLINE floats spread_half(const char *at) { return _mm256_cvtph_ps(_mm_set1_epi16(*(const int16_t *)at)); }

INLINE __m256i spread_word(const void *at) {
    typedef int32_t word __attribute__((may_alias));
    return _mm256_set1_epi32(*(const word *)at);
}

INLINE float largest_magnitude(const float *values, int64_t count) {
    floats tops[2] = {{0}, {0}};
    for (int64_t i = 0; i < count; i += 16)
        UNROLLED for (int j = 0; j < 2; j++) tops[j] = larger(keep((ints){0} + 0x7FFFFFFF, load(values + i + 8 * j)), tops[j]);
    return lane_max(larger(tops[0], tops[1]));
}

#include "k_quants_avx2.h"
#include "q8_avx2.h"

static size_t matmul_scratch(const apollia_matmul *m, int threads) {
    return (size_t)threads * MIN(m->columns, COLUMN_GROUP) * m->depth * sizeof(int16_t);
}

/* A few columns are bound by memory, and repay no unpacking: the rows are read as they lie. */
INLINE void stream_rows(const int format, const int count, const apollia_matmul *m, int64_t start, int64_t end,
                        const char *inputs, const float *scales) {
    const int bytes = format == APOLLIA_Q8_0 ? BLOCK_BYTES : super_bytes(format);
    const int input_bytes = format == APOLLIA_Q8_0 ? APOLLIA_Q8_BLOCK * sizeof(int16_t) : sizeof(SuperInput);
    const int64_t blocks = m->weight_row / bytes, share = (end - start) / STREAMS;
    for (int64_t row = start; row < start + share; row++) {
        floats totals[STREAMS][FEW_COLUMNS] = {0};
        for (int64_t b = 0; b < blocks; b++)
            UNROLLED for (int s = 0; s < STREAMS; s++) {
                const char *block = m->weights + (row + s * share) * m->weight_row + b * bytes;
                const void *input = inputs + b * count * input_bytes;
                __asm__ volatile("" : "+r"(input)); /* or the inputs take the totals' registers */
                UNROLLED for (int byte = 0; byte < bytes; byte += 64) __builtin_prefetch(block + READ_AHEAD + byte);
                if (format == APOLLIA_Q8_0) dot_block(count, block, input, totals[s]);
                else dot_super(format, count, block, input, totals[s]);
            }
        UNROLLED for (int s = 0; s < STREAMS; s++)
            UNROLLED for (int c = 0; c < count; c++) m->out[c * m->rows + row + s * share] = lane_sum(totals[s][c]) * scales[c];
    }
}

INLINE void stream_few(const int format, const apollia_matmul *m, int64_t start, int64_t end, const char *inputs,
                       const float *scales) {
    if (m->columns == 1) stream_rows(format, 1, m, start, end, inputs, scales);
    else if (m->columns == 2) stream_rows(format, 2, m, start, end, inputs, scales);
    else stream_rows(format, 3, m, start, end, inputs, scales);
}

static void matmul(const apollia_matmul *m, int thread, int threads, char *scratch) {
    const int64_t panels = m->rows / APOLLIA_PANEL, groups = (m->columns + COLUMN_GROUP - 1) / COLUMN_GROUP;
    const int64_t start = panels * thread / threads * APOLLIA_PANEL, end = panels * (thread + 1) / threads * APOLLIA_PANEL;
    const int64_t width = ROUND_UP((m->columns + groups - 1) / groups, COLUMN_TILE);
    /* Each thread quantises its own copy: cheaper than a barrier. */
    void *inputs = scratch + matmul_scratch(m, thread);
    for (int64_t first = 0; first < m->columns; first += width) {
        int64_t columns = MIN(width, m->columns - first);
        float scales[COLUMN_GROUP];
        for (int64_t c = 0; c < columns; c++) {
            const float *input = (const float *)(m->input + (first + c) * m->input_column);
            int16_t *wide = (int16_t *)inputs + c * APOLLIA_Q8_BLOCK;
            scales[c] = m->format == APOLLIA_Q8_0
                ? quantise_column(input, m->depth, wide, columns * APOLLIA_Q8_BLOCK, m->columns > FEW_COLUMNS)
                : quantise_for_k(m->format, input, m->depth, (SuperInput *)inputs + c, columns);
        }
        if (m->columns <= FEW_COLUMNS) {
            switch (m->format) {
            case APOLLIA_Q8_0: stream_few(APOLLIA_Q8_0, m, start, end, inputs, scales); break;
            case APOLLIA_Q4_K: stream_few(APOLLIA_Q4_K, m, start, end, inputs, scales); break;
            case APOLLIA_Q5_K: stream_few(APOLLIA_Q5_K, m, start, end, inputs, scales); break;
            case APOLLIA_Q6_K: stream_few(APOLLIA_Q6_K, m, start, end, inputs, scales); break;
            }
            return;
        }
        for (int64_t row = start; row < end; row += APOLLIA_PANEL) {
            const char *panel = m->weights + row * m->weight_row;
            floats totals[COLUMN_GROUP][2] __attribute__((aligned(64)));
            memset(totals, 0, columns * sizeof totals[0]);
            switch (m->format) {
            case APOLLIA_Q8_0: multiply_panel(panel, m->depth / APOLLIA_Q8_BLOCK, inputs, columns, totals); break;
            case APOLLIA_Q4_K: multiply_q4_k(panel, m->depth / SUPER, inputs, columns, totals); break;
            case APOLLIA_Q5_K: multiply_q5_k(panel, m->depth / SUPER, inputs, columns, totals); break;
            case APOLLIA_Q6_K: multiply_q6_k(panel, m->depth / SUPER, inputs, columns, totals); break;
            }
            for (int64_t c = 0; c < columns; c++)
                UNROLLED for (int h = 0; h < 2; h++) store(m->out + (first + c) * m->rows + row + 8 * h, totals[c][h] * scales[c]);
        }
    }
}
