#include "built.h"

#ifdef BUILDS_NEON_DOT
#define KERNELS apollia_neon_dot_kernels
#define NAME "neon-dot"
#define SIMD "neon_dot.h"
#ifndef __ARM_FEATURE_DOTPROD
#define FEATURES "arch=armv8.2-a+dotprod"
#endif
#include "target.h"
#endif
