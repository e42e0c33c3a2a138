/* The kernels for x86-64 with AVX2, FMA and F16C, and the run-time choice. */
#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define IN_REGISTER(x) __asm__("" : "+x"(x))
#include "lanes.h"

/* b where a is NaN */
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE int any(ints where) { return _mm256_movemask_ps((__m256)where); }
INLINE floats widen(const uint16_t *halves) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)halves)); }

/* out[d * stride + lane] = rows[lane][d]. Shuffling before widening moves half the bytes. */
INLINE void widen_transposed(const uint16_t *const *rows, int64_t size, float *out, int64_t stride) {
    for (int64_t d = 0; d < size; d += 16) {
        __m256i a[8], b[8];
        UNROLLED for (int i = 0; i < 8; i += 2) {
            __m256i even = _mm256_loadu_si256((const __m256i *)(rows[i] + d));
            __m256i odd = _mm256_loadu_si256((const __m256i *)(rows[i + 1] + d));
            a[i] = _mm256_unpacklo_epi16(even, odd);
            a[i + 1] = _mm256_unpackhi_epi16(even, odd);
        }
        UNROLLED for (int i = 0; i < 8; i += 4)
            UNROLLED for (int j = 0; j < 2; j++) {
                b[i + 2 * j] = _mm256_unpacklo_epi32(a[i + j], a[i + j + 2]);
                b[i + 2 * j + 1] = _mm256_unpackhi_epi32(a[i + j], a[i + j + 2]);
            }
        UNROLLED for (int i = 0; i < 8; i++) {
            __m256i both = i % 2 ? _mm256_unpackhi_epi64(b[i / 2], b[i / 2 + 4]) : _mm256_unpacklo_epi64(b[i / 2], b[i / 2 + 4]);
            store(out + (d + i) * stride, _mm256_cvtph_ps(_mm256_castsi256_si128(both)));
            store(out + (d + i + 8) * stride, _mm256_cvtph_ps(_mm256_extracti128_si256(both, 1)));
        }
    }
}

#include "attention.h"
#include "matmul_avx2.h"
#include "softmax.h"

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const apollia_kernels *apollia_best_kernels(void) {
    static const apollia_kernels avx2 = {
        "avx2", attention_scratch, attention, matmul_scratch, matmul, maximum, exponentials, block_sums,
    };
    unsigned eax, ebx, ecx, edx;
    int has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &avx2 : apollia_portable_kernels();
}
#else
const apollia_kernels *apollia_best_kernels(void) { return apollia_portable_kernels(); }
#endif
