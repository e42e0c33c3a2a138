/* Q4_K, Q5_K and Q6_K weights, in super-blocks of 256: weight = scale * step * q - offset_scale * offset,
 * with an integer step and offset per sub-block. Activations get 8 bits and one scale per super-block, as
 * in llama.cpp. Products are summed in 16 bits for as long as they cannot overflow. */

enum { SUPER = 256, QUADS = SUPER / 4, K_TILE = 4 };

typedef struct {
    int8_t values[SUPER];
    int16_t sums[16]; /* per sub-block */
    float scale, padding[7];
} SuperInput;

/* One super-block of 8 rows. */
typedef struct {
    __m256i quads[QUADS];
    __m256i steps[16];  /* in both halves of a lane */
    __m256i offsets[8]; /* two sub-blocks to a lane */
    floats scale, offset_scale;
} SuperWeights;

INLINE int super_bytes(int format) { return format == APOLLIA_Q4_K ? 144 : format == APOLLIA_Q5_K ? 176 : 210; }
INLINE int sub_blocks(int format) { return format == APOLLIA_Q6_K ? 16 : 8; }
INLINE int quads_per_sum(int format) { return format == APOLLIA_Q4_K ? 8 : format == APOLLIA_Q5_K ? 4 : 2; }

/* Returns the column's own scale, which is 1: these scales are in the super-blocks. */
static float quantise_for_k(int format, const float *input, int64_t depth, SuperInput *out, int64_t stride) {
    for (const float *end = input + depth; input < end; input += SUPER, out += stride) {
        float top = largest_magnitude(input, SUPER), factor = top > 1e-30f ? 127 / top : 0;
        out->scale = top / 127;
        for (int j = 0; j < 8; j++) {
            __m256i v[4];
            UNROLLED for (int i = 0; i < 4; i++) v[i] = _mm256_cvtps_epi32(load(input + 32 * j + 8 * i) * factor);
            __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
            bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            _mm256_store_si256((__m256i *)(out->values + 32 * j), bytes);
            __m256i eights = _mm256_sad_epu8(bytes ^ _mm256_set1_epi8(-128), _mm256_setzero_si256());
            int low = eights[0] + eights[1] - 16 * 128, high = eights[2] + eights[3] - 16 * 128;
            if (sub_blocks(format) == 8) out->sums[j] = low + high;
            else out->sums[2 * j] = low, out->sums[2 * j + 1] = high;
        }
    }
    return 1;
}

/* In each byte, the bits under `mask` after a shift right (or left, if negative). */
INLINE __m256i bits_of(__m256i bytes, int shift, int mask) {
    return (shift >= 0 ? _mm256_srli_epi16(bytes, shift) : _mm256_slli_epi16(bytes, -shift)) & _mm256_set1_epi8(mask);
}

/* In each lane, bytes `low` and `high` as two unsigned 16-bit numbers. */
INLINE __m256i byte_pair(__m256i bytes, int low, int high) {
    ints lane = {0, 4, 8, 12, 0, 4, 8, 12};
    return _mm256_shuffle_epi8(bytes, (__m256i)((lane + low) | (lane + high) << 16 | (int32_t)0x80008000));
}

/* Reading the next panel a little at a time hides the memory behind the arithmetic. */
INLINE void read_ahead(int format, const char *next, int eighth) {
    for (int byte = ROUND_UP(eighth * super_bytes(format), 64); byte < (eighth + 1) * super_bytes(format); byte += 64)
        __builtin_prefetch(next + byte, 0, 2);
}

INLINE void unpack_q4_q5(const int format, const char *block, size_t stride, const char *next, SuperWeights *w) {
    __m256i head[4], fifth[8], nibbles[4];
    rows_to_lanes(block, stride, head);
    w->scale = halves_to_lanes(block, stride);
    w->offset_scale = halves_to_lanes(block + 2, stride);
    __m256i steps[2] = {bits_of(head[1], 0, 63), bits_of(head[3], 0, 15) | bits_of(head[1], 2, 48)};
    __m256i offsets[2] = {bits_of(head[2], 0, 63), bits_of(head[3], 4, 15) | bits_of(head[2], 2, 48)};
    UNROLLED for (int j = 0; j < 8; j++) w->steps[j] = byte_pair(steps[j / 4], j % 4, j % 4);
    UNROLLED for (int j = 0; j < 8; j += 2) w->offsets[j / 2] = byte_pair(offsets[j / 4], j % 4, j % 4 + 1);
    if (format == APOLLIA_Q5_K) {
        rows_to_lanes(block + 16, stride, fifth);
        rows_to_lanes(block + 32, stride, fifth + 4);
    }
    UNROLLED for (int piece = 0; piece < 8; piece++) {
        read_ahead(format, next, piece);
        rows_to_lanes(block + super_bytes(format) - 128 + 16 * piece, stride, nibbles);
        UNROLLED for (int i = 0; i < 4; i++)
            UNROLLED for (int upper = 0; upper < 2; upper++) {
                int sub_block = piece / 2 * 2 + upper, quad = piece % 2 * 4 + i;
                __m256i q = bits_of(nibbles[i], 4 * upper, 15);
                if (format == APOLLIA_Q5_K) q |= bits_of(fifth[quad], sub_block - 4, 16);
                w->quads[8 * sub_block + quad] = q;
            }
    }
}

INLINE void unpack_q6(const char *block, size_t stride, const char *next, SuperWeights *w) {
    __m256i steps[4], tops[4], nibbles[4];
    rows_to_lanes(block + 192, stride, steps);
    w->scale = halves_to_lanes(block + 208, stride);
    w->offset_scale = w->scale * 32;
    UNROLLED for (int j = 0; j < 16; j++) {
        w->steps[j] = _mm256_srai_epi16(_mm256_slli_epi16(byte_pair(steps[j / 4], j % 4, j % 4), 8), 8);
        if (j % 2) w->offsets[j / 2] = _mm256_blend_epi16(w->steps[j - 1], w->steps[j], 0xAA);
    }
    UNROLLED for (int piece = 0; piece < 4; piece++) {
        int half = piece / 2, side = piece % 2;
        rows_to_lanes(block + 128 + 16 * piece, stride, tops);
        UNROLLED for (int odd = 0; odd < 2; odd++) {
            read_ahead(APOLLIA_Q6_K, next, 2 * piece + odd);
            rows_to_lanes(block + 64 * half + 32 * odd + 16 * side, stride, nibbles);
            UNROLLED for (int i = 0; i < 4; i++)
                UNROLLED for (int upper = 0; upper < 2; upper++) {
                    int run = 2 * upper + odd;
                    w->quads[32 * half + 8 * run + 4 * side + i] = bits_of(nibbles[i], 4 * upper, 15) | bits_of(tops[i], 2 * run - 4, 48);
                }
        }
    }
}

INLINE void multiply_super(const int format, const int count, const SuperWeights *w, const SuperInput *inputs, floats (*totals)[2]) {
    __m256i sums[K_TILE][2] = {0};
    _Pragma("GCC unroll 1") for (int eighth = 0; eighth < 8; eighth++)
        UNROLLED for (int run = 0; run < 8; run += quads_per_sum(format)) {
            __m256i small[K_TILE][2];
            UNROLLED for (int k = 0; k < quads_per_sum(format); k++) {
                int quad = 8 * eighth + run + k;
                __m256i rows[2] = {w[0].quads[quad], w[1].quads[quad]};
                UNROLLED for (int c = 0; c < count; c++) {
                    __m256i input = spread_word(inputs[c].values + 4 * quad);
                    UNROLLED for (int h = 0; h < 2; h++) {
                        __m256i product = _mm256_maddubs_epi16(rows[h], input);
                        small[c][h] = k ? _mm256_add_epi16(small[c][h], product) : product;
                        IN_REGISTER(small[c][h]);
                    }
                }
            }
            int sub_block = sub_blocks(format) == 8 ? eighth : 2 * eighth + run / 4;
            UNROLLED for (int c = 0; c < count; c++)
                UNROLLED for (int h = 0; h < 2; h++)
                    sums[c][h] = _mm256_add_epi32(sums[c][h], _mm256_madd_epi16(small[c][h], w[h].steps[sub_block]));
        }
    UNROLLED for (int c = 0; c < count; c++)
        UNROLLED for (int h = 0; h < 2; h++) {
            __m256i offset = _mm256_setzero_si256();
            UNROLLED for (int j = 0; j < sub_blocks(format); j += 2)
                offset = _mm256_add_epi32(offset, _mm256_madd_epi16(w[h].offsets[j / 2], spread_word(inputs[c].sums + j)));
            floats sum = _mm256_cvtepi32_ps(sums[c][h]) * w[h].scale - _mm256_cvtepi32_ps(offset) * w[h].offset_scale;
            totals[c][h] += sum * inputs[c].scale;
        }
}

INLINE void multiply_k_panel(const int format, const char *panel, int64_t supers, const SuperInput *inputs, int64_t columns, floats (*totals)[2]) {
    const size_t stride = supers * super_bytes(format);
    const char *next = panel + APOLLIA_PANEL * stride;
    for (int64_t b = 0; b < supers; b++, panel += super_bytes(format), inputs += columns) {
        SuperWeights w[2];
        _Pragma("GCC unroll 1") for (int h = 0; h < 2; h++, next += 8 * super_bytes(format)) {
            if (format == APOLLIA_Q6_K) unpack_q6(panel + 8 * h * stride, stride, next, w + h);
            else unpack_q4_q5(format, panel + 8 * h * stride, stride, next, w + h);
        }
        int64_t c = 0;
        for (; c + K_TILE <= columns; c += K_TILE) multiply_super(format, K_TILE, w, inputs + c, totals + c);
        if (columns - c == 3) multiply_super(format, 3, w, inputs + c, totals + c);
        else if (columns - c == 2) multiply_super(format, 2, w, inputs + c, totals + c);
        else if (columns - c == 1) multiply_super(format, 1, w, inputs + c, totals + c);
    }
}

INLINE __m256i load_bytes(const void *at) { return _mm256_loadu_si256((const __m256i *)at); }

/* One super-block of one row, as it lies, times a few columns. Each total is still to be summed over its lanes. */
INLINE void dot_super(const int format, const int count, const char *block, const SuperInput *inputs, floats *totals) {
    __m256i steps, offsets, sums[FEW_COLUMNS] = {0};
    floats scale, offset_scale;
    if (format == APOLLIA_Q6_K) {
        __m128i packed = _mm_loadu_si128((const __m128i *)(block + 192));
        steps = _mm256_cvtepi8_epi16(_mm_shuffle_epi8(packed, _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15)));
        offsets = _mm256_cvtepi8_epi16(packed);
        scale = spread_half(block + 208), offset_scale = scale * 32;
    } else {
        uint32_t head[3];
        memcpy(head, block + 4, sizeof head);
        uint64_t packed[2];
        UNROLLED for (int i = 0; i < 2; i++)
            packed[i] = (head[i] & 0x3F3F3F3F) | (uint64_t)((head[2] >> 4 * i & 0x0F0F0F0F) | (head[i] >> 2 & 0x30303030)) << 32;
        steps = _mm256_cvtepu8_epi16(_mm_set1_epi64x(packed[0]));
        offsets = _mm256_cvtepu8_epi16(_mm_cvtsi64_si128(packed[1])); /* The zeros cancel the unused sums. */
        scale = spread_half(block), offset_scale = spread_half(block + 2);
    }
    UNROLLED for (int j = 0; j < 8; j++) {
        __m256i q;
        if (format == APOLLIA_Q6_K) {
            q = bits_of(load_bytes(block + j / 4 * 64 + j % 2 * 32), j % 4 / 2 * 4, 15);
            q |= bits_of(load_bytes(block + 128 + j / 4 * 32), j % 4 * 2 - 4, 48);
        } else {
            q = bits_of(load_bytes(block + super_bytes(format) - 128 + j / 2 * 32), j % 2 * 4, 15);
            if (format == APOLLIA_Q5_K) q |= bits_of(load_bytes(block + 16), j - 4, 16);
        }
        __m256i step = _mm256_shuffle_epi8(steps, _mm256_set1_epi16(0x0100 + 0x0202 * j));
        UNROLLED for (int c = 0; c < count; c++) {
            __m256i products = _mm256_maddubs_epi16(q, load_bytes(inputs[c].values + 32 * j));
            sums[c] = _mm256_add_epi32(sums[c], _mm256_madd_epi16(products, step));
            IN_REGISTER(sums[c]);
        }
    }
    UNROLLED for (int c = 0; c < count; c++) {
        floats offset = _mm256_cvtepi32_ps(_mm256_madd_epi16(offsets, load_bytes(inputs[c].sums)));
        totals[c] += (_mm256_cvtepi32_ps(sums[c]) * scale - offset * offset_scale) * inputs[c].scale;
    }
}

#define K_PANEL(name, format) \
    static __attribute__((noinline)) void name(const char *panel, int64_t supers, const SuperInput *inputs, \
                                               int64_t columns, floats (*totals)[2]) { \
        multiply_k_panel(format, panel, supers, inputs, columns, totals); \
    }
K_PANEL(multiply_q4_k, APOLLIA_Q4_K)
K_PANEL(multiply_q5_k, APOLLIA_Q5_K)
K_PANEL(multiply_q6_k, APOLLIA_Q6_K)
