/* Shares the pieces of an operation among threads whose speeds differ.
 *
 * Each thread opens a run of pieces, and takes them from the front, so that it reads memory in order. Once out of
 * work, it takes from the back of the others' runs. A thread leaves only when its own run is empty, so every run is
 * empty between operations and nothing needs to be reset. */
#pragma once
#include <sched.h>
#include <stdatomic.h>

#include "../kernels.h"
#include "../simd/primitives.h"

typedef struct __attribute__((aligned(128))) { /* Some CPUs fetch cache lines in pairs. */
    _Atomic uint64_t run;                      /* the first piece left, and in the upper half the end */
    atomic_uint arrived, meetings;             /* only in the seat after the last thread's */
} Seat;

enum { SPINS_BEFORE_YIELDING = 2000 };

/* The seats come first in the scratch memory. */
INLINE size_t team_bytes(int most_threads) { return (most_threads + 1) * sizeof(Seat); }

typedef struct {
    Seat *seats;
    int index, count, emptied;
} Share;

INLINE Share open_share(apollia_thread t, uint64_t pieces) {
    Seat *seats = (Seat *)t.scratch;
    uint64_t first = CEIL_DIV(pieces * t.index, t.count), end = CEIL_DIV(pieces * (t.index + 1), t.count);
    atomic_store_explicit(&seats[t.index].run, first | end << 32, memory_order_relaxed);
    return (Share){seats, t.index, t.count, 0};
}

/* A piece that no other thread gets, or -1. */
INLINE int64_t take_piece(Share *s) {
    for (; s->emptied < s->count; s->emptied++) {
        _Atomic uint64_t *run = &s->seats[(s->index + s->emptied) % s->count].run;
        uint64_t left = atomic_load_explicit(run, memory_order_relaxed);
        while ((uint32_t)left < left >> 32) {
            uint64_t rest = s->emptied ? left - ((uint64_t)1 << 32) : left + 1;
            if (atomic_compare_exchange_weak_explicit(run, &left, rest, memory_order_relaxed, memory_order_relaxed))
                return s->emptied ? rest >> 32 : (uint32_t)left;
        }
    }
    return -1;
}

/* Returns once every thread has called it, with all that they wrote visible. */
INLINE void meet(apollia_thread t) {
    Seat *door = (Seat *)t.scratch + t.most;
    const unsigned meeting = atomic_load(&door->meetings);
    if (atomic_fetch_add(&door->arrived, 1) + 1 == (unsigned)t.count) {
        atomic_store(&door->arrived, 0);
        atomic_store(&door->meetings, meeting + 1);
    }
    for (unsigned spins = 0; atomic_load(&door->meetings) == meeting; spins++) {
        if (spins > SPINS_BEFORE_YIELDING) sched_yield(); /* The last thread may be waiting for this core. */
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
}
