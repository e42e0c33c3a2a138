#include "built.h"

#ifdef BUILDS_AVX2
#define KERNELS apollia_avx2_kernels
#define NAME "avx2"
#define SIMD "avx2.h"
#define FEATURES "avx2,fma,f16c"
#include "target.h"
#endif
