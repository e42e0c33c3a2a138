/* Vectors of LANES 32-bit lanes, in the compiler's portable notation. An instruction set defines LANES. */
#pragma once
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline, unused))
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(n, step) (((n) + (step) - 1) / (step))
#define ROUND_UP(n, step) (CEIL_DIV(n, step) * (step))
#define LOG2_E 1.44269504f

_Static_assert(LANES == 4 || LANES == 8 || LANES == 16, "a vector is 1, 2 or 4 groups of 16 bytes");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "bytes are read as words, lowest first");

#define VECTOR_OF(type, size) type __attribute__((vector_size(size)))
typedef VECTOR_OF(float, 4 * LANES) floats;
typedef VECTOR_OF(int32_t, 4 * LANES) ints;
typedef VECTOR_OF(uint32_t, 4 * LANES) words;
typedef VECTOR_OF(int16_t, 4 * LANES) shorts;
typedef VECTOR_OF(uint16_t, 4 * LANES) unsigned_shorts;
typedef VECTOR_OF(uint8_t, 4 * LANES) bytes;
typedef VECTOR_OF(uint16_t, 2 * LANES) halves; /* 16 bits for each lane */
typedef VECTOR_OF(uint32_t, 16) four_words;

/* The value at an address, whatever its alignment and whatever type was written there. */
#define AT(type, address) (((struct __attribute__((packed, may_alias)) { type value; } *)(address))->value)

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats load(const float *at) { return AT(floats, at); }
INLINE void store(float *at, floats x) { AT(floats, at) = x; }
INLINE floats keep(ints where, floats x) { return (floats)(where & (ints)x); }
INLINE floats choose(ints where, floats a, floats b) { return (floats)((where & (ints)a) | (~where & (ints)b)); }
INLINE floats to_floats(words x) { return __builtin_convertvector((ints)x, floats); }
INLINE floats signed_byte(words x, int byte) { return to_floats((words)((ints)(x << (24 - 8 * byte)) >> 24)); }
INLINE words spread_word(const void *at) { return AT(uint32_t, at) + (words){0}; }

INLINE words lane_numbers(void) {
    static const uint32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return AT(words, numbers);
}

INLINE float lane_sum(floats x) {
    typedef float quad __attribute__((vector_size(16)));
    union { floats whole; quad quads[LANES / 4]; } parts = {x};
    quad sum = parts.quads[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) sum += parts.quads[i];
    sum += (quad){sum[2], sum[3], sum[2], sum[3]};
    return sum[0] + sum[1];
}

/* The sums of every fourth lane. */
INLINE four_words fold(words x) {
    union { words whole; four_words quads[LANES / 4]; } parts = {x};
    four_words sum = parts.quads[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) sum += parts.quads[i];
    return sum;
}

/* 2^x for x < 127, to a relative 4e-6; 0 below -100 (so never a slow denormal) and for NaN. */
INLINE floats power_of_two(floats x) {
    const float shifter = 0x1.8p23f; /* adding it leaves round(x) in the low bits */
    floats shifted = x + shifter, f = x - (shifted - shifter);
    floats p = 1.0f + f * (0.69314718f + f * (0.24022265f + f * (0.05550327f + f * (0.00967077f + f * 0.00134004f))));
    return keep(x > -100.0f, (floats)((words)p + ((words)shifted << 23)));
}
