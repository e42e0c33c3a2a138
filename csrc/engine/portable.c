/* The kernels in 128-bit vectors, which the compiler turns into NEON or SSE2. */
#define LANES 4
#define IN_REGISTER(x) (void)(x)
#include "lanes.h"

/* b where a is NaN */
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE int any(ints where) { return where[0] | where[1] | where[2] | where[3]; }

#ifdef __aarch64__
#include <arm_neon.h>
INLINE floats widen(const uint16_t *halves) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves))); }
#else
INLINE floats widen(const uint16_t *halves) {
    ints bits = {halves[0], halves[1], halves[2], halves[3]}, magnitude = bits & 0x7FFF;
    floats normal = (floats)((magnitude << 13) + ((127 - 15) << 23));
    floats tiny = __builtin_convertvector(magnitude, floats) * 0x1p-24f;
    floats value = choose(magnitude < 0x400, tiny, normal);
    return choose(bits > 0x7FFF, -value, value);
}
#endif

/* out[d * stride + lane] = rows[lane][d] */
INLINE void widen_transposed(const uint16_t *const *rows, int64_t size, float *out, int64_t stride) {
    for (int64_t d = 0; d < size; d += LANES) {
        floats a = widen(rows[0] + d), b = widen(rows[1] + d), c = widen(rows[2] + d), e = widen(rows[3] + d);
        UNROLLED for (int i = 0; i < LANES; i++) store(out + (d + i) * stride, (floats){a[i], b[i], c[i], e[i]});
    }
}

#include "attention.h"
#include "softmax.h"

const apollia_kernels *apollia_portable_kernels(void) {
    static const apollia_kernels portable = {
        "portable", attention_scratch, attention, NULL, NULL, maximum, exponentials, block_sums,
    };
    return &portable;
}
