#define KERNELS apollia_portable_kernels
#define NAME "portable"
#define SIMD "portable.h"
#include "target.h"
