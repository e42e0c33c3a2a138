# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
# distutils: include_dirs = csrc
# distutils: extra_compile_args = -O3
"""Draws tokens without sorting the vocabulary.

Top-k, top-p and min-p each come down to a least weight, found by a heap or by partitioning the few
candidates. Tokens that tie at that weight all stay.
"""

import random

from apollia_core.errors import BackendError

cimport cython
from libc.math cimport INFINITY, isfinite
from libc.stdint cimport uint8_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc

from apollia_core.libllama.simd cimport APOLLIA_SUM_BLOCK, apollia_kernels, choose_kernels


cdef float kth_largest(const float *weights, int count, int k, float *heap) noexcept nogil:
    cdef int i, at, child
    for i in range(k):
        heap[i] = 0
    for i in range(count):
        if weights[i] > heap[0]:
            at, child = 0, 1
            while child < k:
                child += child + 1 < k and heap[child + 1] < heap[child]
                if heap[child] >= weights[i]:
                    break
                heap[at] = heap[child]
                at, child = child, 2 * child + 1
            heap[at] = weights[i]
    return heap[0]


cdef float nucleus_edge(float *weights, int count, double mass) noexcept nogil:
    """The weight at which the heaviest first add up to `mass`. Reorders `weights`."""
    cdef int start = 0, end = count, above, below, i
    cdef float pivot = 0
    cdef double heavier
    while start < end:
        pivot = weights[(start + end) // 2]
        above, below, i, heavier = start, end, start, 0
        while i < below:
            if weights[i] > pivot:
                heavier += weights[i]
                weights[i], weights[above] = weights[above], weights[i]
                above += 1
                i += 1
            elif weights[i] < pivot:
                below -= 1
                weights[i], weights[below] = weights[below], weights[i]
            else:
                i += 1
        if heavier >= mass:
            end = above
        else:
            mass -= heavier + <double>pivot * (below - above)
            if mass <= 0:
                break
            start = below
    return pivot


@cython.final
cdef class Workspace:
    """Scratch memory for one vocabulary, shared by the samplers of one thread."""

    cdef const apollia_kernels *kernels
    cdef int size, blocks
    cdef float *weights
    cdef float *candidates
    cdef float *sums

    def __cinit__(self, int size, *, bint portable=False):
        self.kernels = choose_kernels(portable)
        self.size, self.blocks = size, (size + APOLLIA_SUM_BLOCK - 1) // APOLLIA_SUM_BLOCK
        self.weights = <float *>malloc((2 * size + self.blocks) * sizeof(float))
        if self.weights == NULL:
            raise MemoryError
        self.candidates, self.sums = self.weights + size, self.weights + 2 * size

    def __dealloc__(self):
        free(self.weights)

    cdef double total(self, float least) noexcept nogil:
        cdef double total = 0
        cdef int i
        self.kernels.block_sums(self.weights, self.size, least, self.sums)
        for i in range(self.blocks):
            total += self.sums[i]
        return total

    cdef int pick(self, float least, double fraction) noexcept nogil:
        cdef double rest = self.total(least) * fraction
        cdef int i, block = 0, token = -1
        for i in range(self.blocks):
            if self.sums[i] > 0:
                block = i
                if rest < self.sums[i]:
                    break
                rest -= self.sums[i]
        for i in range(block * APOLLIA_SUM_BLOCK, min((block + 1) * APOLLIA_SUM_BLOCK, self.size)):
            if self.weights[i] >= least and self.weights[i] > 0:
                token = i
                rest -= self.weights[i]
                if rest < 0:
                    break
        return token


@cython.final
cdef class Sampler:
    """One request's settings, random state and token counts.

    `logits` is the address of one row of floats, which `penalise`, `ban` and a mask change in place.
    """

    cdef Workspace workspace
    cdef float temperature, top_p, min_p, repeat_penalty, presence_penalty, frequency_penalty
    cdef int top_k
    cdef uint64_t state
    cdef dict counts

    def __init__(self, Workspace workspace not None, sampling):
        self.workspace = workspace
        self.temperature = 0.7 if sampling.temperature is None else sampling.temperature
        self.top_k = sampling.top_k if 0 < (sampling.top_k or 0) < workspace.size else 0
        self.top_p = 1 if sampling.top_p is None else sampling.top_p
        self.min_p = sampling.min_p or 0
        self.repeat_penalty = sampling.repeat_penalty or 1
        self.presence_penalty = sampling.presence_penalty or 0
        self.frequency_penalty = sampling.frequency_penalty or 0
        self.state = random.Random(sampling.seed).getrandbits(64)
        if self.repeat_penalty != 1 or self.presence_penalty or self.frequency_penalty:
            self.counts = {}

    def record(self, int token):
        """Count a sampled token towards the penalties."""
        if self.counts is not None:
            self.counts[token] = self.counts.get(token, 0) + 1

    def penalise(self, uintptr_t logits):
        cdef float *row = <float *>logits
        cdef int token, count
        if self.counts is not None:
            for token, count in self.counts.items():
                row[token] *= 1 / self.repeat_penalty if row[token] > 0 else self.repeat_penalty
                row[token] -= self.presence_penalty + count * self.frequency_penalty

    def ban(self, uintptr_t logits, int token):
        (<float *>logits)[token] = -INFINITY

    def draw(self, uintptr_t logits, const uint8_t[::1] mask=None):
        """A token, from among those whose bit is set in `mask`."""
        cdef float *row = <float *>logits
        cdef int token
        if mask is not None:
            if mask.shape[0] * 8 < self.workspace.size:
                raise ValueError(f"a mask of {mask.shape[0]} bytes cannot cover {self.workspace.size} tokens")
            for token in range(self.workspace.size):
                row[token] = row[token] if mask[token >> 3] >> (token & 7) & 1 else -INFINITY
        token = self._draw(row)
        if token < 0:
            raise BackendError("the model gave no allowed token a finite score")
        return token

    cdef int _draw(self, const float *logits) noexcept nogil:
        cdef int size = self.workspace.size, token = 0
        cdef float top = self.workspace.kernels.maximum(logits, size)
        if not isfinite(top):
            return -1
        if self.temperature < 1e-5 or self.top_k == 1 or self.top_p <= 0:
            while logits[token] != top:
                token += 1
            return token
        self.workspace.kernels.exponentials(logits, size, top, 1 / self.temperature, self.workspace.weights)
        return self.workspace.pick(self._least_weight(), self._uniform())

    cdef float _least_weight(self) noexcept nogil:
        cdef float *weights = self.workspace.weights
        cdef float *candidates = self.workspace.candidates
        cdef int size = self.workspace.size, count = 0, i
        cdef float least = 0
        cdef double total
        if self.top_k:
            least = kth_largest(weights, size, self.top_k, candidates)
        if self.top_p < 1:
            total = self.workspace.total(least)
            # All lighter tokens together could not fill the part that is left out.
            least = max(least, <float>((1 - self.top_p) * total / size))
            for i in range(size):
                candidates[count] = weights[i]
                count += weights[i] >= least
            least = nucleus_edge(candidates, count, self.top_p * total)
        return max(least, self.min_p)  # The best token weighs 1.

    cdef double _uniform(self) noexcept nogil:
        """SplitMix64."""
        self.state += 0x9E3779B97F4A7C15ULL
        cdef uint64_t bits = self.state
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
        return ((bits ^ (bits >> 31)) >> 11) / 9007199254740992.0
