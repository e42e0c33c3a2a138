#include "vector_kernels.h"

#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

INLINE void prefetch_record(const VectorLayout *layout, uint32_t slot) {
    prefetch_bytes(record_at(layout, slot), layout->record_bytes);
}

/* The compiler vectorises the next three well, so all versions share their source. */

INLINE double squared_length(const float *values, int count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(16)
    for (int i = 0; i < count; i++) sum += (double)values[i] * values[i];
    return sum;
}

/* Unlike Hadamard's, a butterfly that interleaves its two halves is orthogonal at any even size. */
INLINE void butterfly(const float *restrict in, float *restrict out, const float *restrict signs, size_t half) {
    for (size_t i = 0; i < half; i++) {
        float a = in[i] * signs[i], b = in[half + i] * signs[half + i];
        out[2 * i] = a + b;
        out[2 * i + 1] = a - b;
    }
}

INLINE void rotate(float *values, float *spare, const float *signs, int count, int stages) {
    for (int stage = 0; stage < stages; stage += 2) {
        butterfly(values, spare, signs + stage, count / 2);
        butterfly(spare, values, signs + stage + 1, count / 2);
    }
}

INLINE float quantise(const float *restrict values, int count, CodedQuery *query) {
    int8_t *restrict code = query->code;
    float largest = 1e-30f;
    int sum = 0;
#pragma omp simd reduction(max : largest)
    for (int i = 0; i < count; i++) largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
    float inverse = 127 / largest;
    for (const float *end = values + count; values < end; values += 64, code += 64)
#pragma omp simd reduction(+ : sum)
        for (size_t i = 0; i < 32; i++) {
            int fine = (int)(values[i] * inverse + 128.5f) - 128;
            int coarse = (int)(values[32 + i] * (inverse / 4) + 128.5f) - 128;
            code[i] = (int8_t)fine, code[32 + i] = (int8_t)coarse;
            sum += fine + 4 * coarse;
        }
    query->code_sum = sum;
    return largest / 127;
}

static uint32_t estimate(const VectorLayout *layout, const CodedQuery *query, Slots now, Slots next, float limit,
                         float *out) {
    uint32_t below = 0;
    for (int i = 0; i < next.count; i++) prefetch_record(layout, next.slots[i]);
    for (int i = 0; i < now.count; i++) {
        const RecordHeader *header = record_at(layout, now.slots[i]);
        const uint8_t *code = (const uint8_t *)(header + 1);
        int dot = 0;
        for (int at = 0; at < layout->code_dim; at += CODE_BLOCK, code += 32) {
            const int8_t *q = query->code + at;
            for (size_t j = 0; j < 32; j++)
                dot += (int16_t)((code[j] & 3) * q[j] + (code[j] & 12) * q[32 + j] +
                                 (code[j] >> 4 & 3) * q[64 + j] + (code[j] >> 4 & 12) * q[96 + j]);
        }
        float centred = dot - 1.5f * query->code_sum;
        out[i] = query->constant + header->bias - query->doubt * header->error -
                 query->scale * header->scale * centred;
        below |= (uint32_t)(out[i] < limit) << i;
    }
    return below;
}

INLINE const uint32_t *decode_block(const uint32_t *row, int packed, float step, float *restrict out) {
    for (size_t group = 0; group < 4; group++)
        for (size_t j = 0; j < 8; j++) {
            uint32_t word = group < 3 || !packed ? row[8 * group + j]
                                                 : (row[j] & 0xf000f) << 12 | (row[8 + j] & 0xf000f) << 8 |
                                                       (row[16 + j] & 0xf000f) << 4;
            out[16 * group + j] = step * (int16_t)word;
            out[16 * group + 8 + j] = step * (int16_t)(word >> 16);
        }
    return row + (packed ? 24 : 32);
}

INLINE void decode(const VectorLayout *layout, uint32_t slot, float *out) {
    const uint32_t *row = row_at(layout, slot);
    float step = record_at(layout, slot)->step;
    for (int at = 0; at < layout->row_dim; at += ROW_BLOCK)
        row = layout->packed ? decode_block(row, 1, step, out + at) : decode_block(row, 0, step, out + at);
}

static void measure(const VectorLayout *layout, const float *query, const uint32_t *slots, int count,
                    float *out) {
    for (int i = 0; i < count; i++) {
        const uint32_t *row = row_at(layout, slots[i]);
        float step = record_at(layout, slots[i])->step, sum = 0, x[ROW_BLOCK];
        for (const float *q = query; q < query + layout->row_dim; q += ROW_BLOCK) {
            row = layout->packed ? decode_block(row, 1, step, x) : decode_block(row, 0, step, x);
            if (layout->inner_product) {
#pragma omp simd reduction(+ : sum)
                for (int j = 0; j < ROW_BLOCK; j++) sum += -q[j] * x[j];
            } else {
#pragma omp simd reduction(+ : sum)
                for (int j = 0; j < ROW_BLOCK; j++) sum += (q[j] - x[j]) * (q[j] - x[j]);
            }
        }
        out[i] = sum;
    }
}

static uint32_t unvisited(const uint32_t *links, int count, const uint64_t *visited, uint32_t *copy) {
    uint32_t bits = 0;
    for (int i = 0; i < count; i++) {
        copy[i] = load_slot(links + i);
        bits |= (uint32_t)!bit_at(visited, copy[i]) << i;
    }
    return bits;
}

static int insert(Candidate *pool, int size, Candidate candidate) {
    int place = 0;
    for (int span = size + 1; span > 1; span -= span / 2)
        place += span / 2 & -(pool[place + span / 2 - 1].distance <= candidate.distance);
    memmove(pool + place + 1, pool + place, (size - place) * sizeof(Candidate));
    pool[place] = candidate;
    return place;
}

static const VectorKernels portable = {squared_length, rotate, quantise, estimate, measure, decode, unvisited, insert};

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma")))

AVX2 static double squared_length_avx2(const float *values, int count) { return squared_length(values, count); }

AVX2 static void rotate_avx2(float *values, float *spare, const float *signs, int count, int stages) {
    rotate(values, spare, signs, count, stages);
}

AVX2 static float quantise_avx2(const float *values, int count, CodedQuery *query) {
    return quantise(values, count, query);
}

AVX2 static void decode_avx2(const VectorLayout *layout, uint32_t slot, float *out) {
    decode(layout, slot, out);
}

AVX2 INLINE __m256i load(const void *from) { return _mm256_loadu_si256(from); }

AVX2 INLINE __m256i code_block_dot(__m256i code, const int8_t *query) {
    __m256i high = _mm256_srli_epi16(code, 4), ones = _mm256_set1_epi8(3), fours = _mm256_set1_epi8(12);
    __m256i front = _mm256_add_epi16(_mm256_maddubs_epi16(code & ones, load(query)),
                                     _mm256_maddubs_epi16(code & fours, load(query + 32)));
    __m256i back = _mm256_add_epi16(_mm256_maddubs_epi16(high & ones, load(query + 64)),
                                    _mm256_maddubs_epi16(high & fours, load(query + 96)));
    return _mm256_madd_epi16(_mm256_add_epi16(front, back), _mm256_set1_epi16(1));
}

/* The dot products of four records' codes with the query's, each still spread over eight lanes. */
typedef void (*FourDots)(const RecordHeader *const *headers, const int8_t *query, size_t blocks, __m256i *sums);

AVX2 INLINE void four_dots_avx2(const RecordHeader *const *h, const int8_t *query, size_t blocks, __m256i *sums) {
    for (size_t block = 0; block < blocks; block++)
        for (int j = 0; j < 4; j++) {
            __m256i code = load((const uint8_t *)(h[j] + 1) + 32 * block);
            sums[j] = _mm256_add_epi32(sums[j], code_block_dot(code, query + CODE_BLOCK * block));
        }
}

/* Four records at a time share the query's loads and one horizontal sum. Fetches are spread among them,
 * since a burst would stall once the processor has too many in flight. */
AVX2 INLINE uint32_t estimate_fours(const VectorLayout *layout, const CodedQuery *query, Slots now, Slots next,
                                    float limit, float *restrict out, FourDots four_dots) {
    uint32_t below = 0;
    int i = 0;
    for (; i < now.count; i += 4) {
        const RecordHeader *h[4];
        __m256i sums[4] = {0};
        for (int j = 0; j < 4; j++) {
            h[j] = record_at(layout, now.slots[i + j]);
            prefetch_record(layout, next.slots[i + j]);
        }
        four_dots(h, query->code, (size_t)layout->code_dim / CODE_BLOCK, sums);
        __m256i halves =
            _mm256_hadd_epi32(_mm256_hadd_epi32(sums[0], sums[1]), _mm256_hadd_epi32(sums[2], sums[3]));
        __m128i dots = _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
        __m128 centred = _mm_cvtepi32_ps(dots) - 1.5f * query->code_sum;
        __m128 scales = _mm_loadu_ps(&h[0]->scale), biases = _mm_loadu_ps(&h[1]->scale);
        __m128 errors = _mm_loadu_ps(&h[2]->scale), steps = _mm_loadu_ps(&h[3]->scale);
        _MM_TRANSPOSE4_PS(scales, biases, errors, steps);
        __m128 four = query->constant + biases - query->doubt * errors - query->scale * scales * centred;
        _mm_storeu_ps(out + i, four);
        below |= (uint32_t)_mm_movemask_ps(_mm_cmplt_ps(four, _mm_set1_ps(limit))) << i;
    }
    for (; i < next.count; i++) prefetch_record(layout, next.slots[i]);
    return below & ((1ull << now.count) - 1);
}

/* The usual sizes are spelled out, so that their loops are unrolled. */
AVX2 INLINE uint32_t estimate_by_size(const VectorLayout *layout, const CodedQuery *query, Slots now, Slots next,
                                      float limit, float *out, FourDots four_dots) {
    VectorLayout small = {layout->records, .record_bytes = 128, .code_dim = 384};
    VectorLayout large = {layout->records, .record_bytes = 256, .code_dim = 768};
    if (layout->code_dim == small.code_dim) return estimate_fours(&small, query, now, next, limit, out, four_dots);
    if (layout->code_dim == large.code_dim) return estimate_fours(&large, query, now, next, limit, out, four_dots);
    return estimate_fours(layout, query, now, next, limit, out, four_dots);
}

AVX2 static uint32_t estimate_avx2(const VectorLayout *layout, const CodedQuery *query, Slots now, Slots next,
                                   float limit, float *out) {
    return estimate_by_size(layout, query, now, next, limit, out, four_dots_avx2);
}

AVX2 INLINE float measure_row(const uint32_t *row, float step, const float *query, int dim, int packed,
                              int inner_product) {
    __m256 sums[4] = {0}, unit = _mm256_set1_ps(step);
    for (const float *end = query + dim; query < end; query += ROW_BLOCK, row += packed ? 24 : 32) {
        __m256i words[4] = {load(row), load(row + 8), load(row + 16)}, nibble = _mm256_set1_epi16(15);
        if (packed)
            words[3] = _mm256_slli_epi16(words[0], 12) | _mm256_slli_epi16(words[1] & nibble, 8) |
                       _mm256_slli_epi16(words[2] & nibble, 4);
        else
            words[3] = load(row + 24);
        for (int half = 0; half < 8; half++) {
            __m256i word = words[half / 2];
            __m256 x = _mm256_cvtepi32_ps(half % 2 ? _mm256_srai_epi32(word, 16)
                                                   : _mm256_srai_epi32(_mm256_slli_epi32(word, 16), 16));
            __m256 q = _mm256_loadu_ps(query + 8 * half), difference = _mm256_fnmadd_ps(x, unit, q);
            sums[half % 4] = inner_product ? _mm256_fmadd_ps(x, q, sums[half % 4])
                                           : _mm256_fmadd_ps(difference, difference, sums[half % 4]);
        }
    }
    __m256 eight = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return (two[0] + two[1]) * (inner_product ? -step : 1);
}

AVX2 static void measure_avx2(const VectorLayout *layout, const float *query, const uint32_t *slots, int count,
                              float *out) {
    for (int i = 0; i < count; i++) {
        const uint32_t *row = row_at(layout, slots[i]);
        float step = record_at(layout, slots[i])->step;
        out[i] = layout->packed          ? measure_row(row, step, query, layout->row_dim, 1, 0)
                 : layout->inner_product ? measure_row(row, step, query, layout->row_dim, 0, 1)
                                         : measure_row(row, step, query, layout->row_dim, 0, 0);
    }
}

AVX2 static uint32_t unvisited_avx2(const uint32_t *links, int count, const uint64_t *visited, uint32_t *copy) {
    uint32_t bits = 0;
    for (int i = 0; i < count; i += 8) {
        __m256i slots = load(links + i);
        __m256i words = _mm256_i32gather_epi32((const int *)visited, _mm256_srli_epi32(slots, 5), 4);
        __m256i in_sign = _mm256_sllv_epi32(~words, ~slots & _mm256_set1_epi32(31));
        bits |= (uint32_t)_mm256_movemask_ps(_mm256_castsi256_ps(in_sign)) << i;
        _mm256_storeu_si256((__m256i *)(copy + i), slots);
    }
    return bits;
}

/* One pass with no branch on the data: each place keeps its entry, or takes the new one or its neighbour's. */
AVX2 static int insert_avx2(Candidate *pool, int size, Candidate candidate) {
    if (size > 128) return insert(pool, size, candidate);
    double bits;
    memcpy(&bits, &candidate, sizeof bits);
    __m256d new = _mm256_set1_pd(bits), carried = new, end = _mm256_castps_pd(_mm256_set1_ps(NAN));
    __m256 limit = _mm256_set1_ps(candidate.distance);
    __m256i left = _mm256_set1_epi64x(size) - _mm256_setr_epi64x(1, 2, 3, 4);
    int place = 0;
    for (int i = 0; i <= size; i += 4, left -= 4) {
        __m256d old = _mm256_blendv_pd(_mm256_loadu_pd((double *)(pool + i)), end, _mm256_castsi256_pd(left));
        __m256d stays = _mm256_castps_pd(_mm256_cmp_ps(_mm256_castpd_ps(old), limit, _CMP_LE_OQ));
        __m256d turned = _mm256_permute4x64_pd(_mm256_blendv_pd(old, new, stays), 0x93);
        __m256d moved = _mm256_blend_pd(turned, carried, 1);
        _mm256_storeu_pd((double *)(pool + i), _mm256_blendv_pd(moved, old, stays));
        carried = turned;
        place += __builtin_popcount(_mm256_movemask_pd(stays));
    }
    return place;
}

#define AVX512 __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")))

AVX512 static double squared_length_avx512(const float *values, int count) {
    __m512d sums[4] = {0};
    int i = 0;
    for (; i + 32 <= count; i += 32)
        for (int j = 0; j < 4; j++) {
            __m512d x = _mm512_cvtps_pd(_mm256_loadu_ps(values + i + 8 * j));
            sums[j] = _mm512_fmadd_pd(x, x, sums[j]);
        }
    return _mm512_reduce_add_pd((sums[0] + sums[1]) + (sums[2] + sums[3])) + squared_length(values + i, count - i);
}

AVX512 static void rotate_avx512(float *values, float *spare, const float *signs, int count, int stages) {
    rotate(values, spare, signs, count, stages);
}

AVX512 static float quantise_avx512(const float *values, int count, CodedQuery *query) {
    return quantise(values, count, query);
}

/* A block of the code fills both halves of a register, and each half keeps another pair of its bits. */
AVX512 INLINE void four_dots_avx512(const RecordHeader *const *h, const int8_t *query, size_t blocks, __m256i *sums) {
    __m512i bits = _mm512_inserti64x4(_mm512_set1_epi8(3), _mm256_set1_epi8(12), 1), low[4] = {0}, high[4] = {0};
    for (size_t block = 0; block < blocks; block++, query += CODE_BLOCK)
        for (int j = 0; j < 4; j++) {
            __m512i code = _mm512_broadcast_i64x4(load((const uint8_t *)(h[j] + 1) + 32 * block));
            low[j] = _mm512_dpbusd_epi32(low[j], code & bits, _mm512_loadu_si512(query));
            high[j] = _mm512_dpbusd_epi32(high[j], _mm512_srli_epi16(code, 4) & bits, _mm512_loadu_si512(query + 64));
        }
    for (int j = 0; j < 4; j++) {
        __m512i both = _mm512_add_epi32(low[j], high[j]);
        sums[j] = _mm256_add_epi32(_mm512_castsi512_si256(both), _mm512_extracti64x4_epi64(both, 1));
    }
}

AVX512 static uint32_t estimate_avx512(const VectorLayout *layout, const CodedQuery *query, Slots now, Slots next,
                                       float limit, float *out) {
    return estimate_by_size(layout, query, now, next, limit, out, four_dots_avx512);
}

/* Packed rows only. A group's words fill both halves of a register, which become its 16 coordinates. */
AVX512 static void measure_avx512(const VectorLayout *layout, const float *query, const uint32_t *slots, int count,
                                  float *out) {
    if (!layout->packed) return measure_avx2(layout, query, slots, count, out);
    __m512i shifts = _mm512_inserti64x4(_mm512_set1_epi32(16), _mm256_setzero_si256(), 1);
    __m512i top = _mm512_set1_epi32(~0xffff), nibble = _mm512_set1_epi32(0xf0000);
    for (int i = 0; i < count; i++) {
        const uint32_t *row = row_at(layout, slots[i]);
        __m512 sums[4] = {0}, unit = _mm512_set1_ps(record_at(layout, slots[i])->step / 65536);
        for (const float *q = query; q < query + layout->row_dim; q += ROW_BLOCK, row += 24) {
            __m512i x[4]; /* Each coordinate in the top half of its lane. */
            for (int j = 0; j < 3; j++)
                x[j] = _mm512_sllv_epi32(_mm512_broadcast_i64x4(load(row + 8 * j)), shifts) & top;
            x[3] = _mm512_slli_epi32(x[0], 12) | _mm512_slli_epi32(x[1] & nibble, 8) |
                   _mm512_slli_epi32(x[2] & nibble, 4);
            for (int j = 0; j < 4; j++) {
                __m512 difference = _mm512_fnmadd_ps(_mm512_cvtepi32_ps(x[j]), unit, _mm512_loadu_ps(q + 16 * j));
                sums[j] = _mm512_fmadd_ps(difference, difference, sums[j]);
            }
        }
        out[i] = _mm512_reduce_add_ps((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
}
#endif

const VectorKernels *vector_kernels(const char *most) {
#ifdef __x86_64__
    static const VectorKernels avx2 = {squared_length_avx2, rotate_avx2, quantise_avx2, estimate_avx2,
                                       measure_avx2,        decode_avx2, unvisited_avx2, insert_avx2};
    static const VectorKernels avx512 = {squared_length_avx512, rotate_avx512, quantise_avx512, estimate_avx512,
                                         measure_avx512,        decode_avx2,   unvisited_avx2,  insert_avx2};
    if (strcmp(most, "portable") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        int is_wide = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
        return is_wide && strcmp(most, "avx2") ? &avx512 : &avx2;
    }
#endif
    return &portable;
}
