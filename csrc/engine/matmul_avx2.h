/* Q8_0 weights times float activations, for AVX2.
 *
 * llama.cpp takes one dot product per pair of blocks, and pays a conversion and two scales for each.
 * Here a block of 16 weight rows is widened to 16 bits with its rows in the lanes, once for all columns,
 * so the inner loop is a multiply and an add. Activations get 16 bits and one scale per column, which
 * is closer to float than llama.cpp's 8 bits per block. */

enum {
    BLOCK_BYTES = 2 + APOLLIA_Q8_BLOCK, /* an f16 scale, then the weights */
    PAIRS = APOLLIA_Q8_BLOCK / 2,
    COLUMN_TILE = 4,
    FEW_COLUMNS = 3,
    COLUMN_GROUP = 80, /* whose activations stay in the L2 cache */
    STREAMS = 4,       /* distant runs of rows, read side by side to keep more loads in flight */
    READ_AHEAD = 1536, /* bytes */
};

static size_t matmul_scratch(const apollia_matmul *m, int threads) {
    return (size_t)threads * MIN(m->columns, COLUMN_GROUP) * m->depth * sizeof(int16_t);
}

/* Writes each block `stride` apart. `paired` puts each four values in the order 0 2 1 3 of `widen_rows`. */
static float quantise_column(const float *input, int64_t depth, int16_t *out, int64_t stride, int paired) {
    floats tops[2] = {{0}, {0}};
    for (int64_t d = 0; d < depth; d += 16)
        UNROLLED for (int j = 0; j < 2; j++)
            tops[j] = larger(keep((ints){0} + 0x7FFFFFFF, load(input + d + 8 * j)), tops[j]);
    float top = lane_max(larger(tops[0], tops[1])), factor = top > 1e-30f ? 32767 / top : 0;
    const __m256i order = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15));
    for (int64_t d = 0; d < depth; d += APOLLIA_Q8_BLOCK, out += stride)
        UNROLLED for (int j = 0; j < APOLLIA_Q8_BLOCK; j += 16) {
            __m256i packed = _mm256_packs_epi32(_mm256_cvtps_epi32(load(input + d + j) * factor),
                                                _mm256_cvtps_epi32(load(input + d + j + 8) * factor));
            packed = _mm256_permute4x64_epi64(packed, 0xD8);
            _mm256_store_si256((__m256i *)(out + j), paired ? _mm256_shuffle_epi8(packed, order) : packed);
        }
    return top / 32767;
}

/* One block of 8 rows becomes PAIRS vectors, two apart, each with two weights of every row. Returns the scales.
 * Inlined, the compiler would store each vector twice. */
static __attribute__((noinline)) floats widen_rows(const char *block, size_t stride, __m256i *out) {
    UNROLLED for (int half = 0; half < 2; half++) {
        __m256i r[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            const char *weights = block + 2 + 16 * half + i * stride;
            r[i] = _mm256_loadu2_m128i((const __m128i *)(weights + 4 * stride), (const __m128i *)weights);
        }
        __m256i a = _mm256_unpacklo_epi32(r[0], r[1]), b = _mm256_unpackhi_epi32(r[0], r[1]);
        __m256i c = _mm256_unpacklo_epi32(r[2], r[3]), d = _mm256_unpackhi_epi32(r[2], r[3]);
        __m256i quads[4] = {_mm256_unpacklo_epi64(a, c), _mm256_unpackhi_epi64(a, c), _mm256_unpacklo_epi64(b, d),
                            _mm256_unpackhi_epi64(b, d)};
        UNROLLED for (int i = 0; i < 4; i++) {
            out[2 * (8 * half + 2 * i)] = _mm256_maddubs_epi16(_mm256_set1_epi16(0x0001), quads[i]);
            out[2 * (8 * half + 2 * i + 1)] = _mm256_maddubs_epi16(_mm256_set1_epi16(0x0100), quads[i]);
        }
    }
    int16_t __attribute__((vector_size(16))) scales;
    UNROLLED for (int i = 0; i < 8; i++) scales[i] = *(const int16_t *)(block + i * stride);
    return _mm256_cvtph_ps((__m128i)scales);
}

INLINE void multiply_block(const int count, const __m256i *weights, const floats *scales, const int16_t *inputs,
                           floats (*totals)[2]) {
    typedef int32_t pair __attribute__((may_alias));
    __m256i sums[COLUMN_TILE][2];
    UNROLLED for (int k = 0; k < PAIRS; k++) {
        __m256i rows[2] = {weights[2 * k], weights[2 * k + 1]};
        UNROLLED for (int c = 0; c < count; c++) {
            __m256i input = _mm256_set1_epi32(((const pair *)inputs)[c * PAIRS + k]);
            UNROLLED for (int h = 0; h < 2; h++) {
                __m256i product = _mm256_madd_epi16(rows[h], input);
                sums[c][h] = k ? _mm256_add_epi32(sums[c][h], product) : product;
                IN_REGISTER(sums[c][h]); /* or the compiler reorders the sums and spills them */
            }
        }
    }
    UNROLLED for (int c = 0; c < count; c++)
        UNROLLED for (int h = 0; h < 2; h++) totals[c][h] += _mm256_cvtepi32_ps(sums[c][h]) * scales[h];
}

static void multiply_panel(const char *panel, int64_t blocks, const int16_t *inputs, int64_t columns, floats (*totals)[2]) {
    const size_t stride = blocks * BLOCK_BYTES;
    const char *next = panel + APOLLIA_PANEL * stride;
    for (int64_t b = 0; b < blocks; b++, panel += BLOCK_BYTES, next += APOLLIA_PANEL * BLOCK_BYTES) {
        /* Reading the next panel at an even pace hides the memory behind the arithmetic. */
        UNROLLED for (int byte = 0; byte < APOLLIA_PANEL * BLOCK_BYTES; byte += 64) __builtin_prefetch(next + byte, 0, 2);
        __m256i weights[2 * PAIRS];
        floats scales[2] = {widen_rows(panel, stride, weights), widen_rows(panel + 8 * stride, stride, weights + 1)};
        int64_t c = 0;
        for (; c + COLUMN_TILE <= columns; c += COLUMN_TILE) {
            __asm__ volatile("" : : "r"(weights) : "memory"); /* keeps the 32 loads inside the loop */
            multiply_block(COLUMN_TILE, weights, scales, inputs + c * APOLLIA_Q8_BLOCK, totals + c);
        }
        UNROLLED for (int rest = 1; rest < COLUMN_TILE; rest++)
            if (columns - c == rest) multiply_block(rest, weights, scales, inputs + c * APOLLIA_Q8_BLOCK, totals + c);
        inputs += columns * APOLLIA_Q8_BLOCK;
    }
}

/* A few columns are bound by memory, and repay no shuffling: the rows are read as they lie. */
INLINE void multiply_few(const int count, const apollia_matmul *m, int64_t first, int64_t end, int16_t *inputs) {
    const int64_t blocks = m->depth / APOLLIA_Q8_BLOCK, stride = blocks * BLOCK_BYTES, share = (end - first) / STREAMS;
    float scales[FEW_COLUMNS];
    for (int c = 0; c < count; c++)
        scales[c] = quantise_column((const float *)(m->input + c * m->input_column), m->depth,
                                    inputs + c * APOLLIA_Q8_BLOCK, count * APOLLIA_Q8_BLOCK, 0);
    for (int64_t row = first; row < first + share; row++) {
        floats totals[STREAMS][FEW_COLUMNS] = {0};
        for (int64_t b = 0; b < blocks; b++)
            UNROLLED for (int s = 0; s < STREAMS; s++) {
                const char *block = m->weights + (row + s * share) * stride + b * BLOCK_BYTES;
                const __m256i *input = (const __m256i *)(inputs + b * count * APOLLIA_Q8_BLOCK);
                __asm__ volatile("" : "+r"(input)); /* or the inputs take the totals' registers */
                __builtin_prefetch(block + READ_AHEAD);
                __m256i low = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(block + 2)));
                __m256i high = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(block + 18)));
                floats scale = _mm256_cvtph_ps(_mm_set1_epi16(*(const int16_t *)block));
                UNROLLED for (int c = 0; c < count; c++) {
                    __m256i sums = _mm256_add_epi32(_mm256_madd_epi16(low, input[2 * c]), _mm256_madd_epi16(high, input[2 * c + 1]));
                    totals[s][c] += _mm256_cvtepi32_ps(sums) * scale;
                }
            }
        UNROLLED for (int s = 0; s < STREAMS; s++)
            UNROLLED for (int c = 0; c < count; c++) m->out[c * m->rows + row + s * share] = lane_sum(totals[s][c]) * scales[c];
    }
}

static void matmul(const apollia_matmul *m, int thread, int threads, char *scratch) {
    const int64_t blocks = m->depth / APOLLIA_Q8_BLOCK, panels = m->rows / APOLLIA_PANEL;
    const int64_t groups = (m->columns + COLUMN_GROUP - 1) / COLUMN_GROUP;
    const int64_t width = ROUND_UP((m->columns + groups - 1) / groups, COLUMN_TILE);
    /* Each thread quantises its own copy: cheaper than a barrier. */
    int16_t *inputs = (int16_t *)(scratch + matmul_scratch(m, thread));
    const int64_t first_panel = panels * thread / threads, end_panel = panels * (thread + 1) / threads;
    if (m->columns <= FEW_COLUMNS) {
        const int64_t first = first_panel * APOLLIA_PANEL, end = end_panel * APOLLIA_PANEL;
        if (m->columns == 1) multiply_few(1, m, first, end, inputs);
        else if (m->columns == 2) multiply_few(2, m, first, end, inputs);
        else multiply_few(3, m, first, end, inputs);
        return;
    }
    for (int64_t first = 0; first < m->columns; first += width) {
        int64_t columns = MIN(width, m->columns - first);
        float scales[COLUMN_GROUP];
        for (int64_t c = 0; c < columns; c++)
            scales[c] = quantise_column((const float *)(m->input + (first + c) * m->input_column), m->depth,
                                        inputs + c * APOLLIA_Q8_BLOCK, columns * APOLLIA_Q8_BLOCK, 1);
        for (int64_t panel = first_panel; panel < end_panel; panel++) {
            floats totals[COLUMN_GROUP][2] __attribute__((aligned(64)));
            memset(totals, 0, columns * sizeof totals[0]);
            multiply_panel(m->weights + panel * APOLLIA_PANEL * blocks * BLOCK_BYTES, blocks, inputs, columns, totals);
            for (int64_t c = 0; c < columns; c++)
                UNROLLED for (int h = 0; h < 2; h++)
                    store(m->out + (first + c) * m->rows + panel * APOLLIA_PANEL + 8 * h, totals[c][h] * scales[c]);
        }
    }
}
