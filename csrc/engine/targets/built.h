/* Which targets this compiler can build, on this architecture. */
#pragma once

#if defined(__x86_64__)
#define BUILDS_AVX2
#define BUILDS_AVX512_VNNI
#if __has_include(<avxvnniintrin.h>)
#define BUILDS_AVX_VNNI
#endif
#elif defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || (defined(__linux__) && !defined(__clang__)))
#define BUILDS_NEON_DOT
#endif
