/* Prefetches the weights that come next. Done at an even pace, that hides the memory behind the arithmetic. */
#pragma once
#include "../simd/primitives.h"

typedef struct {
    const char *at;
    int64_t lines; /* for each call */
} Ahead;

INLINE void read_ahead(Ahead *a) {
    ROLLED for (int64_t i = 0; i < a->lines; i++, a->at += 64) __builtin_prefetch(a->at, 0, 2);
}

/* The same, for at most `most` lines, with branches that always go the same way. */
INLINE void read_ahead_unrolled(Ahead *a, const int most) {
    UNROLLED for (int i = 0; i < most; i++)
        if (i < a->lines) __builtin_prefetch(a->at + 64 * i, 0, 2);
    a->at += 64 * a->lines;
}
