/* RMS normalisation times a vector of gains, which llama.cpp sums one number at a time. */
#pragma once
#include "../kernels.h"
#include "../simd/primitives.h"

_Static_assert(APOLLIA_HEAD_STEP % (2 * LANES) == 0, "a row is whole pairs of vectors");

static void normalise(const float *row, const float *gains, int64_t size, float epsilon, float *out) {
    floats squares[2] = {0};
    for (int64_t i = 0; i < size; i += 2 * LANES)
        UNROLLED for (int j = 0; j < 2; j++) squares[j] += load(row + i + j * LANES) * load(row + i + j * LANES);
    const float scale = 1 / sqrtf(lane_sum(squares[0] + squares[1]) / size + epsilon);
    for (int64_t i = 0; i < size; i += LANES) store(out + i, load(row + i) * scale * load(gains + i));
}
