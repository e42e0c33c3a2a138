#include "built.h"

#ifdef BUILDS_AVX_VNNI
#define KERNELS apollia_avx_vnni_kernels
#define NAME "avx-vnni"
#define SIMD "avx_vnni.h"
#define FEATURES "avx2,fma,f16c,avxvnni"
#define ROW_READER apollia_avx2_kernels
#include "target.h"
#endif
