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
};

/* Writes each block `stride` apart. `paired` puts each four values in the order 0 2 1 3 of `widen_rows`. */
static float quantise_column(const float *input, int64_t depth, int16_t *out, int64_t stride, int paired) {
    float top = largest_magnitude(input, depth), factor = top > 1e-30f ? 32767 / top : 0;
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
        __m256i quads[4];
        rows_to_lanes(block + 2 + 16 * half, stride, quads);
        UNROLLED for (int i = 0; i < 4; i++) {
            out[2 * (8 * half + 2 * i)] = _mm256_maddubs_epi16(_mm256_set1_epi16(0x0001), quads[i]);
            out[2 * (8 * half + 2 * i + 1)] = _mm256_maddubs_epi16(_mm256_set1_epi16(0x0100), quads[i]);
        }
    }
    return halves_to_lanes(block, stride);
}

INLINE void multiply_block(const int count, const __m256i *weights, const floats *scales, const int16_t *inputs,
                           floats (*totals)[2]) {
    __m256i sums[COLUMN_TILE][2];
    UNROLLED for (int k = 0; k < PAIRS; k++) {
        __m256i rows[2] = {weights[2 * k], weights[2 * k + 1]};
        UNROLLED for (int c = 0; c < count; c++) {
            __m256i input = spread_word(inputs + c * APOLLIA_Q8_BLOCK + 2 * k);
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

/* One block of one row, as it lies, times a few columns. Each total is still to be summed over its lanes. */
INLINE void dot_block(const int count, const char *block, const __m256i *inputs, floats *totals) {
    __m256i low = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(block + 2)));
    __m256i high = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(block + 18)));
    UNROLLED for (int c = 0; c < count; c++) {
        __m256i sums = _mm256_add_epi32(_mm256_madd_epi16(low, inputs[2 * c]), _mm256_madd_epi16(high, inputs[2 * c + 1]));
        totals[c] += _mm256_cvtepi32_ps(sums) * spread_half(block);
    }
}
