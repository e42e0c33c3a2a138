/* x86-64 with AVX2, FMA and F16C. It has no byte dot product, so it sums products in 16 bits. */
#pragma once
#define NARROW_SUMS 1
#include "x86_256.h"

INLINE words dot_pairs(words sums, words a, words b) { return sums + (words)_mm256_madd_epi16((integers)a, (integers)b); }

INLINE words dot_bytes(words sums, words weights, words inputs) {
    return (words)((unsigned_shorts)sums + (unsigned_shorts)_mm256_maddubs_epi16((integers)weights, (integers)inputs));
}

/* Only targets with NARROW_SUMS need this: they multiply some unpacked weights in 16 bits. */

INLINE words to_shorts(ints first, ints second) {
    return (words)_mm256_permute4x64_epi64(_mm256_packs_epi32((integers)first, (integers)second), 0xD8);
}
