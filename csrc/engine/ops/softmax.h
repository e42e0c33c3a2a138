/* The sampler's passes over the whole vocabulary. */
#pragma once
#include "../kernels.h"
#include "../simd/primitives.h"

static float maximum(const float *values, int64_t count) {
    floats tops[4] = {splat(-INFINITY), splat(-INFINITY), splat(-INFINITY), splat(-INFINITY)};
    int64_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        UNROLLED for (int j = 0; j < 4; j++) tops[j] = larger(load(values + i + j * LANES), tops[j]);
    float top = lane_max(larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])));
    for (; i < count; i++) top = values[i] > top ? values[i] : top;
    return top;
}

static void exponentials(const float *logits, int64_t count, float top, float sharpness, float *weights) {
    sharpness *= LOG2_E;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) store(weights + i, power_of_two((load(logits + i) - top) * sharpness));
    for (; i < count; i++) weights[i] = power_of_two(splat((logits[i] - top) * sharpness))[0];
}

static void block_sums(const float *weights, int64_t count, float least, float *sums) {
    for (int64_t i = 0; i < count;) {
        int64_t end = MIN(i + APOLLIA_SUM_BLOCK, count);
        floats lanes = {0};
        for (; i + LANES <= end; i += LANES) lanes += keep(load(weights + i) >= least, load(weights + i));
        float sum = lane_sum(lanes);
        for (; i < end; i++) sum += weights[i] >= least ? weights[i] : 0;
        *sums++ = sum;
    }
}
