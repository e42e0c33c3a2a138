/* Asks the CPU which targets it can run. */
#include "../kernels.h"
#include "built.h"

extern const apollia_kernels apollia_avx512_vnni_kernels, apollia_avx_vnni_kernels, apollia_avx2_kernels,
    apollia_neon_dot_kernels, apollia_portable_kernels;

#ifdef __x86_64__
#include <cpuid.h>

/* Older compilers cannot name F16C or AVX-VNNI to __builtin_cpu_supports. */
static int has_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    int has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static inline int has_avx_vnni(void) {
    unsigned eax, ebx, ecx, edx;
    return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
}

static int has_avx512_vnni(void) {
    return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}
#elif defined(__ARM_FEATURE_DOTPROD)
static int has_neon_dot(void) { return 1; }
#elif defined(BUILDS_NEON_DOT)
#include <sys/auxv.h>
static int has_neon_dot(void) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#endif

const apollia_kernels *apollia_runnable_kernels(int rank) {
#ifdef BUILDS_AVX512_VNNI
    if (has_avx512_vnni() && !rank--) return &apollia_avx512_vnni_kernels;
#endif
#ifdef BUILDS_AVX_VNNI
    if (has_avx_vnni() && !rank--) return &apollia_avx_vnni_kernels;
#endif
#ifdef BUILDS_AVX2
    if (has_avx2() && !rank--) return &apollia_avx2_kernels;
#endif
#ifdef BUILDS_NEON_DOT
    if (has_neon_dot() && !rank--) return &apollia_neon_dot_kernels;
#endif
    return rank ? NULL : &apollia_portable_kernels;
}
