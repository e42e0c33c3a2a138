#include "built.h"

#ifdef BUILDS_AVX512_VNNI
#define KERNELS apollia_avx512_vnni_kernels
#define NAME "avx512-vnni"
#define SIMD "avx512_vnni.h"
#define FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#define ROW_READER apollia_avx2_kernels
#include "target.h"
#endif
