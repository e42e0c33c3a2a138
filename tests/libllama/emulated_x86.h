/* The AVX-VNNI and AVX-512 intrinsics that csrc/engine/simd uses, for a CPU that has only AVX2. */
#include <immintrin.h>
#include <stdint.h>

#define IN_REGISTER(x) (void)(x)

typedef union {
    __m512i whole;
    __m512 whole_floats;
    __m256i halves[2];
    __m256 half_floats[2];
    __m128i groups[4];
    int64_t i64[8];
    int32_t i32[16];
    int16_t i16[32];
    int8_t i8[64];
    uint8_t u8[64];
} Register;

#define R(x) ((Register){.whole = (__m512i)(x)})
#define LOW(x) ((Register){.halves = {x}})
#define EACH(field, count, value) ({ Register out_ = {0}; for (int i = 0; i < count; i++) out_.field[i] = (value); out_; })
#define BY_HALVES(name, a, b) EACH(halves, 2, _mm256_##name(R(a).halves[i], R(b).halves[i])).whole

static __m512i dot_bytes_of(Register sums, Register a, Register b) {
    for (int i = 0; i < 64; i++) sums.i32[i / 4] = (uint32_t)sums.i32[i / 4] + a.u8[i] * b.i8[i];
    return sums.whole;
}

static __m512i dot_pairs_of(Register sums, Register a, Register b) {
    for (int i = 0; i < 32; i++) sums.i32[i / 2] = (uint32_t)sums.i32[i / 2] + a.i16[i] * b.i16[i];
    return sums.whole;
}

#define _mm256_dpbusd_avx_epi32(sums, a, b) R(dot_bytes_of(LOW(sums), LOW(a), LOW(b))).halves[0]
#define _mm256_dpwssd_avx_epi32(sums, a, b) R(dot_pairs_of(LOW(sums), LOW(a), LOW(b))).halves[0]
#define _mm512_dpbusd_epi32(sums, a, b) dot_bytes_of(R(sums), R(a), R(b))
#define _mm512_dpwssd_epi32(sums, a, b) dot_pairs_of(R(sums), R(a), R(b))

/* The arguments are evaluated outside EACH, whose `i` would hide the caller's. */
#define WITH(a, b, result) ({ const Register x_ = a, y_ = b; (void)y_; result; })
#define PAIRWISE(name, a, b) WITH(R(a), R(b), BY_HALVES(name, x_.whole, y_.whole))
#define UNARY(a, result) WITH(a, x_, result)

#define _mm512_shuffle_epi8(a, b) PAIRWISE(shuffle_epi8, a, b)
#define _mm512_unpacklo_epi16(a, b) PAIRWISE(unpacklo_epi16, a, b)
#define _mm512_unpackhi_epi16(a, b) PAIRWISE(unpackhi_epi16, a, b)
#define _mm512_unpacklo_epi32(a, b) PAIRWISE(unpacklo_epi32, a, b)
#define _mm512_unpackhi_epi32(a, b) PAIRWISE(unpackhi_epi32, a, b)
#define _mm512_unpacklo_epi64(a, b) PAIRWISE(unpacklo_epi64, a, b)
#define _mm512_unpackhi_epi64(a, b) PAIRWISE(unpackhi_epi64, a, b)
#define _mm512_max_ps(a, b) \
    WITH(R(a), R(b), EACH(half_floats, 2, _mm256_max_ps(x_.half_floats[i], y_.half_floats[i])).whole_floats)
#define _mm512_cvtps_epi32(a) UNARY(R(a), EACH(halves, 2, _mm256_cvtps_epi32(x_.half_floats[i])).whole)
#define _mm512_cvtph_ps(a) ({ const Register h_ = LOW(a); EACH(half_floats, 2, _mm256_cvtph_ps(h_.groups[i])).whole_floats; })
#define _mm512_cvtepu16_epi32(a) UNARY(LOW(a), EACH(i32, 16, (uint16_t)x_.i16[i]).whole)
#define _mm512_cvtepi8_epi16(a) UNARY(LOW(a), EACH(i16, 32, x_.i8[i]).whole)
#define _mm512_cvtepi8_epi32(a) UNARY((Register){.groups = {a}}, EACH(i32, 16, x_.i8[i]).whole)
#define _mm512_cvtepi32_epi16(a) UNARY(R(a), EACH(i16, 16, (int16_t)x_.i32[i]).halves[0])
#define _mm512_cvtsepi32_epi8(a) UNARY(R(a), EACH(i8, 16, x_.i32[i] < -128 ? -128 : x_.i32[i] > 127 ? 127 : x_.i32[i]).groups[0])
#define _mm512_movepi32_mask(a) UNARY(R(a), _mm256_movemask_ps(x_.half_floats[0]) | _mm256_movemask_ps(x_.half_floats[1]) << 8)
#define _mm512_broadcast_i32x4(a) ({ const __m128i group_ = a; EACH(groups, 4, group_).whole; })
#define _mm512_mask_broadcast_i32x4(old, mask, a) \
    ({ const int mask_ = mask; WITH(R(old), R(_mm512_broadcast_i32x4(a)), EACH(i32, 16, (mask_ >> i & 1 ? y_ : x_).i32[i]).whole); })
#define _mm512_permutex2var_epi64(a, at, b) WITH(R(a), R(b), EACH(i64, 8, (at[i] & 8 ? y_ : x_).i64[at[i] & 7]).whole)
#define _mm512_castsi256_si512(a) LOW(a).whole
#undef _mm512_inserti64x4
#define _mm512_inserti64x4(a, b, half) WITH(R(a), LOW(b), EACH(halves, 2, i == half ? y_.halves[0] : x_.halves[i]).whole)
#define _mm512_castsi512_si256(a) R(a).halves[0]
#undef _mm512_extracti64x4_epi64
#define _mm512_extracti64x4_epi64(a, half) R(a).halves[half]
