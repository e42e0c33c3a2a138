/* AVX2 with the dot products of AVX-VNNI. */
#pragma once
#define NARROW_SUMS 0
#include "x86_256.h"

INLINE words dot_pairs(words sums, words a, words b) {
    return (words)_mm256_dpwssd_avx_epi32((integers)sums, (integers)a, (integers)b);
}

INLINE words dot_bytes(words sums, words weights, words inputs) {
    return (words)_mm256_dpbusd_avx_epi32((integers)sums, (integers)weights, (integers)inputs);
}
