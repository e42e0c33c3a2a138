/* Float vectors of LANES lanes, in the compiler's portable notation. The including file defines LANES. */
#include <math.h>
#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define ROUND_UP(n, step) (((n) + (step) - 1) / (step) * (step))

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats load(const float *at) { return *(const floats *)at; }
INLINE void store(float *at, floats x) { *(floats *)at = x; }
INLINE floats keep(ints where, floats x) { return (floats)(where & (ints)x); }
INLINE floats choose(ints where, floats a, floats b) { return (floats)((where & (ints)a) | (~where & (ints)b)); }

INLINE float lane_sum(floats x) {
    typedef float quad __attribute__((vector_size(16)));
    union { floats whole; quad quads[LANES / 4]; } parts = {x};
    quad sum = parts.quads[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) sum += parts.quads[i];
    sum += (quad){sum[2], sum[3], sum[2], sum[3]};
    return sum[0] + sum[1];
}

INLINE float lane_max(floats x) {
    float top = x[0];
    UNROLLED for (int i = 1; i < LANES; i++) top = x[i] > top ? x[i] : top;
    return top;
}

/* 2^x for x < 127, to a relative 4e-6; 0 below -100 (so never a slow denormal) and for NaN. */
INLINE floats power_of_two(floats x) {
    const float shifter = 0x1.8p23f; /* adding it leaves round(x) in the low bits */
    floats shifted = x + shifter, f = x - (shifted - shifter);
    floats p = 1.0f + f * (0.69314718f + f * (0.24022265f + f * (0.05550327f + f * (0.00967077f + f * 0.00134004f))));
    typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
    return keep(x > -100.0f, (floats)((bits)p + ((bits)shifted << 23)));
}

#define LOG2_E 1.44269504f
