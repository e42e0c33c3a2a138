/* Compiles the operations into the table KERNELS, called NAME, with the primitives in SIMD.
 *
 * Only these functions may use the instructions in FEATURES, so the rest of the module runs on any CPU. */
#pragma once
#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../kernels.h"

#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#ifdef __clang__
#define BEGIN_FEATURES(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_FEATURES PRAGMA(clang attribute pop)
#else
#define BEGIN_FEATURES(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_FEATURES PRAGMA(GCC pop_options)
#endif

#ifdef FEATURES
BEGIN_FEATURES(FEATURES)
#endif

#include "../ops/attention.h"
#include "../ops/norm.h"
#include "../ops/softmax.h"
#ifdef COLUMN_TILE
#include "../ops/matmul.h"
#define PRODUCTS depth_step, matmul_scratch, matmul
#else
static int depth_step(int type) { return (void)type, 0; }
#define PRODUCTS depth_step, NULL, NULL
#endif

#ifdef FEATURES
END_FEATURES
#endif

const apollia_kernels KERNELS = {NAME, maximum, exponentials, block_sums, attention_scratch, attention, PRODUCTS, normalise};
