# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
# distutils: include_dirs = csrc
# distutils: extra_compile_args = -O3
"""Draws tokens without sorting the vocabulary.

Top-k reads the logits once, for the maximum of each block, and then searches only the best blocks.
Top-p and min-p each come down to a least weight among the tokens left. Tokens that tie at a limit all stay.
"""

import random

from apollia_core.errors import BackendError

cimport cython
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, isfinite, log
from libc.stdint cimport uint8_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from apollia_core.libllama.simd cimport APOLLIA_SUM_BLOCK, apollia_kernels, choose_kernels


cdef enum:
    SEARCH_BLOCK = 128  # logits


cdef float kth_largest(const float *values, int count, int k, float *heap) noexcept nogil:
    """Minus infinity if there are fewer than `k`."""
    cdef int i, at, child
    for i in range(k):
        heap[i] = -INFINITY
    for i in range(count):
        if values[i] > heap[0]:
            at, child = 0, 1
            while child < k:
                child += child + 1 < k and heap[child + 1] < heap[child]
                if heap[child] >= values[i]:
                    break
                heap[at] = heap[child]
                at, child = child, 2 * child + 1
            heap[at] = values[i]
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


cdef void apply_mask(float *logits, int size, const uint8_t *mask) noexcept nogil:
    """A grammar allows nearly every token or nearly none, so most bytes of a mask are settled at once."""
    cdef int byte, token, bit
    for byte in range((size + 7) // 8):
        if mask[byte] == 0 and byte < size // 8:
            for bit in range(8):
                logits[8 * byte + bit] = -INFINITY
        elif mask[byte] != 0xFF:
            for token in range(8 * byte, min(8 * byte + 8, size)):
                logits[token] = logits[token] if mask[byte] >> (token & 7) & 1 else -INFINITY


@cython.final
cdef class Workspace:
    """Scratch memory for one vocabulary, shared by the samplers of one thread."""

    cdef const apollia_kernels *kernels
    cdef int size, blocks
    cdef int count  # of the tokens that are weighed
    cdef float *weights
    cdef float *candidates
    cdef float *scratch
    cdef float *kept  # a row as the model gave it
    cdef float *peaks  # the largest logit of each block
    cdef float *sums
    cdef int *tokens  # those that top-k has kept, in the vocabulary's order

    def __cinit__(self, int size, *, bint portable=False):
        self.kernels = choose_kernels(portable)
        self.size, self.blocks = size, (size + SEARCH_BLOCK - 1) // SEARCH_BLOCK
        self.weights = <float *>malloc((5 * size + self.blocks + size // APOLLIA_SUM_BLOCK + 1) * 4)
        if self.weights == NULL:
            raise MemoryError
        self.candidates, self.scratch = self.weights + size, self.weights + 2 * size
        self.tokens, self.kept = <int *>(self.weights + 3 * size), self.weights + 4 * size
        self.peaks = self.weights + 5 * size
        self.sums = self.peaks + self.blocks

    def __dealloc__(self):
        free(self.weights)

    def keep(self, uintptr_t logits):
        """Copy a row for `logprobs`, before anything changes it."""
        memcpy(self.kept, <float *>logits, self.size * sizeof(float))

    def logprobs(self, int token, int alternatives):
        """In the kept row: the token's log probability, and the likeliest tokens with theirs."""
        cdef float top = self.find_peaks(self.kept)
        if not (isfinite(top) and 0 <= token < self.size):
            raise BackendError("the model gave no token a finite score")
        self.count = self.size
        self.kernels.exponentials(self.kept, self.size, top, 1, self.weights)
        cdef double total = top + log(self.total(0))
        self.count = 0
        if alternatives > 0:
            self.keep_best(self.kept, min(alternatives, self.size))
        best = sorted([(total - self.candidates[i], self.tokens[i]) for i in range(self.count)])
        return self.kept[token] - total, [(other, -cost) for cost, other in best[:alternatives]]

    cdef float find_peaks(self, const float *logits) noexcept nogil:
        """Returns the highest."""
        cdef int block, start
        for block in range(self.blocks):
            start = block * SEARCH_BLOCK
            self.peaks[block] = self.kernels.maximum(logits + start, min(SEARCH_BLOCK, self.size - start))
        return self.kernels.maximum(self.peaks, self.blocks)

    cdef int first_at(self, const float *logits, float top) noexcept nogil:
        cdef int token = 0
        while self.peaks[token // SEARCH_BLOCK] != top:
            token += SEARCH_BLOCK
        while logits[token] != top:
            token += 1
        return token

    cdef void keep_best(self, const float *logits, int k) noexcept nogil:
        """Put the best `k` in `tokens`, and their logits in `candidates`."""
        cdef int block, token, i, found = 0
        # Each of the best k blocks holds a token that reaches this, so no token below it is needed.
        cdef float least = max(kth_largest(self.peaks, self.blocks, k, self.scratch), -FLT_MAX)
        for block in range(self.blocks):
            if self.peaks[block] >= least:
                for token in range(block * SEARCH_BLOCK, min((block + 1) * SEARCH_BLOCK, self.size)):
                    if logits[token] >= least:
                        self.tokens[found], self.candidates[found] = token, logits[token]
                        found += 1
        least, self.count = kth_largest(self.candidates, found, k, self.scratch), 0
        for i in range(found):
            if self.candidates[i] >= least:
                self.tokens[self.count], self.candidates[self.count] = self.tokens[i], self.candidates[i]
                self.count += 1

    cdef double total(self, float least) noexcept nogil:
        cdef double total = 0
        cdef int i
        self.kernels.block_sums(self.weights, self.count, least, self.sums)
        for i in range(self.sum_count()):
            total += self.sums[i]
        return total

    cdef int sum_count(self) noexcept nogil:
        return (self.count + APOLLIA_SUM_BLOCK - 1) // APOLLIA_SUM_BLOCK

    cdef int pick(self, float least, double fraction) noexcept nogil:
        cdef double rest = self.total(least) * fraction
        cdef int i, block = 0, place = -1
        for i in range(self.sum_count()):
            if self.sums[i] > 0:
                block = i
                if rest < self.sums[i]:
                    break
                rest -= self.sums[i]
        for i in range(block * APOLLIA_SUM_BLOCK, min((block + 1) * APOLLIA_SUM_BLOCK, self.count)):
            if self.weights[i] >= least and self.weights[i] > 0:
                place = i
                rest -= self.weights[i]
                if rest < 0:
                    break
        return place


@cython.final
cdef class Sampler:
    """One request's settings, random state and token counts.

    `logits` is the address of one row of floats, which `penalise`, `ban` and a mask change in place.
    """

    cdef Workspace workspace
    cdef float temperature, top_p, min_p, repeat_penalty, presence_penalty, frequency_penalty
    cdef int top_k
    cdef uint64_t state
    cdef dict counts, bias

    def __init__(self, Workspace workspace not None, sampling, bias=None):
        self.workspace = workspace
        self.bias = dict(bias) if bias else None
        for token in bias or ():
            if not 0 <= token < workspace.size:
                raise ValueError(f"logit_bias names token {token}, and the vocabulary has {workspace.size}")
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
        cdef float bias
        if self.bias is not None:
            for token, bias in self.bias.items():
                row[token] += bias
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
            apply_mask(row, self.workspace.size, &mask[0])
        token = self._draw(row)
        if token < 0:
            raise BackendError("the model gave no allowed token a finite score")
        return token

    cdef int _draw(self, const float *logits) noexcept nogil:
        cdef float top = self.workspace.find_peaks(logits)
        cdef int place
        if not isfinite(top):
            return -1
        if self.temperature < 1e-5 or self.top_k == 1 or self.top_p <= 0:
            return self.workspace.first_at(logits, top)
        self.workspace.count = self.workspace.size
        if self.top_k:
            self.workspace.keep_best(logits, self.top_k)
            logits = self.workspace.candidates
        self.workspace.kernels.exponentials(
            logits, self.workspace.count, top, 1 / self.temperature, self.workspace.weights
        )
        place = self.workspace.pick(self._least_weight(), self._uniform())
        return self.workspace.tokens[place] if self.top_k and place >= 0 else place

    cdef float _least_weight(self) noexcept nogil:
        cdef float *weights = self.workspace.weights
        cdef float *candidates = self.workspace.scratch
        cdef int size = self.workspace.count, count = 0, i
        cdef float least = 0
        cdef double total
        if self.top_p < 1:
            total = self.workspace.total(0)
            # All lighter tokens together could not fill the part that is left out.
            least = <float>((1 - self.top_p) * total / size)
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
