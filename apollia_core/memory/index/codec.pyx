# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# distutils: include_dirs = csrc
# distutils: sources = csrc/vector_kernels.c
# distutils: extra_compile_args = -O3 -fopenmp-simd
"""How a vector becomes a code, to walk on, and a row, to rank by.

The code is the vector less the centre, rotated so that its coordinates are close to Gaussian
whatever the data, at 2 bits each. Nothing is learnt but the centre, and rows do not depend on it.
Inside the index a cosine distance is the squared distance between unit vectors.
"""

cimport cython
from libc.math cimport fabsf, isfinite, sqrt
from libc.stdint cimport int8_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from apollia_core.memory.index.native cimport (
    CODE_BLOCK,
    ROW_BLOCK,
    RecordHeader,
    Slot,
    address,
    allocate,
    record_at,
    row_at,
    scramble,
    vector_kernels,
)

import os

import numpy as np

cdef double LONGEST = 1e15  # Beyond it, sums of squares come close to overflowing a float.
cdef double LARGEST_UNIT = 32736  # Leaves room to round to a borrowed nibble.


cdef inline int round_up(int value, int multiple) noexcept nogil:
    return (value + multiple - 1) // multiple * multiple


cdef inline int nearest(double value) noexcept nogil:
    return <int>(value + 65536.5) - 65536


@cython.final
cdef class Codec:
    def __init__(self, int dim, str metric):
        self.dim, self.metric, self.cosine = dim, metric, metric == "cosine"
        self.layout.inner_product = metric == "ip"
        # Unit vectors do well on 12 bits. Others may sit far from the origin, and keep 16.
        self.layout.packed = self.cosine and dim > ROW_BLOCK
        self.layout.code_dim = round_up(dim, CODE_BLOCK)
        self.layout.row_dim = round_up(dim, ROW_BLOCK)
        self.layout.record_bytes = round_up(sizeof(RecordHeader) + self.layout.code_dim // 4, 64)
        self.layout.row_bytes = self.layout.row_dim * (3 if self.layout.packed else 4) // 2
        self.kernels = vector_kernels(os.environb.get(b"APOLLIA_VECTOR_KERNELS", b""))

        self.centre = np.zeros(self.layout.code_dim, np.float32)
        self.origin = <float *>address(self.centre)
        self.stages = 2 * int(self.layout.code_dim - 1).bit_length()
        self.signs_array = np.empty(self.layout.code_dim + self.stages, np.float32)
        self.signs = <float *>address(self.signs_array)
        cdef int i
        for i in range(self.layout.code_dim + self.stages):
            self.signs[i] = sqrt(0.5) if scramble(i) >> 63 else -sqrt(0.5)

    @property
    def record_bytes(self):
        return self.layout.record_bytes

    @property
    def row_bytes(self):
        return self.layout.row_bytes

    def validate(self, vectors):
        """Raise ValueError unless every row of a contiguous float32 matrix can be stored."""
        self.check(<float *>address(vectors), len(vectors))

    cdef int check(self, const float *vectors, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t i
        cdef double squared
        for i in range(count):
            squared = self.kernels.squared_length(vectors + i * self.dim, self.dim)
            if isfinite(squared) and (squared > 0 if self.cosine else squared <= LONGEST * LONGEST):
                continue
            with gil:
                if not isfinite(squared):
                    raise ValueError(f"vector {i} holds NaN, infinity or a value too large for float32")
                if self.cosine:
                    raise ValueError(f"vector {i} is zero, so it has no cosine distance")
                raise ValueError(f"vector {i} has length {sqrt(squared):.3g}; the limit is {LONGEST:.0e}")
        return 0

    cdef int open_probe(self, Probe *probe) except -1 nogil:
        """The caller frees `probe.values`."""
        cdef int dim = self.layout.code_dim
        probe.values = <float *>allocate(dim * (3 * sizeof(float) + 1))
        memset(probe.values, 0, dim * sizeof(float))
        probe.spare = probe.values + dim
        probe.coded.code = <int8_t *>(probe.values + 3 * dim)
        return 0

    cdef void load(self, Probe *probe, const float *vector) noexcept nogil:
        cdef double length = sqrt(self.kernels.squared_length(vector, self.dim))
        cdef double factor = 1 / length if self.cosine else 1
        cdef int i
        for i in range(self.dim):
            probe.values[i] = <float>(vector[i] * factor)
        probe.length = length * factor

    cdef void recall(self, Probe *probe, Slot slot) noexcept nogil:
        self.kernels.decode(&self.layout, slot, probe.values)
        probe.length = record_at(&self.layout, slot).length

    cdef void code_query(self, Probe *probe) noexcept nogil:
        # |q - x|^2 = |q - c|^2 + |x - c|^2 - 2 (q - c).(x - c), and -q.x = -q.c - q.(x - c).
        cdef int i, dim = self.layout.code_dim
        cdef float *rotated = probe.spare
        cdef double squared, along_centre = 0
        cdef float factor = 1 if self.layout.inner_product else 2
        if self.layout.inner_product:
            memcpy(rotated, probe.values, dim * sizeof(float))
            for i in range(self.dim):
                along_centre += probe.values[i] * self.origin[i]
        else:
            for i in range(dim):
                rotated[i] = probe.values[i] - self.origin[i]
        squared = self.kernels.squared_length(rotated, dim)
        self.kernels.rotate(rotated, rotated + dim, self.signs, dim, self.stages)
        probe.coded.scale = factor * self.kernels.quantise(rotated, dim, &probe.coded)
        probe.coded.constant = -along_centre if self.layout.inner_product else squared
        probe.coded.doubt = 0
        probe.noise = factor * sqrt(squared)

    cdef void write_row(self, Probe *probe, Slot slot) noexcept nogil:
        cdef RecordHeader *header = record_at(&self.layout, slot)
        cdef uint32_t *row = row_at(&self.layout, slot)
        cdef uint16_t units[ROW_BLOCK]
        cdef const float *block
        cdef float largest = 1e-30
        cdef int i, group, start, fourth, nibble
        for i in range(self.dim):
            largest = max(largest, fabsf(probe.values[i]))
        header.step = largest / LARGEST_UNIT
        header.length = probe.length
        cdef double inverse = 1.0 / header.step
        for start in range(0, self.layout.row_dim, 64):
            block = probe.values + start
            if self.layout.packed:
                for i in range(16):
                    fourth = nearest(block[48 + i] * inverse / 16)
                    for group in range(3):
                        nibble = (fourth >> (8 - 4 * group)) & 15
                        units[16 * group + i] = (
                            16 * nearest((block[16 * group + i] * inverse - nibble) / 16) + nibble
                        )
            else:
                for i in range(ROW_BLOCK):
                    units[i] = nearest(block[i] * inverse)
            for group in range(3 if self.layout.packed else 4):
                for i in range(8):
                    row[i] = units[16 * group + i] | (<uint32_t>units[16 * group + 8 + i] << 16)
                row += 8
        header.checksum = self.checksum(slot)

    cdef void write_code(self, Probe *probe, Slot slot) noexcept nogil:
        """Derive the slot's code from its row."""
        cdef RecordHeader *header = record_at(&self.layout, slot)
        cdef uint8_t *code = <uint8_t *>(header + 1)
        cdef int i, level, dim = self.layout.code_dim
        cdef float *rotated = probe.spare
        memset(rotated, 0, dim * sizeof(float))
        self.kernels.decode(&self.layout, slot, rotated)
        for i in range(self.dim):
            rotated[i] -= self.origin[i]
        self.kernels.rotate(rotated, rotated + dim, self.signs, dim, self.stages)
        cdef double squared = self.kernels.squared_length(rotated, dim)
        # Four evenly spaced levels fit a Gaussian best when they are one deviation apart.
        cdef float deviation = sqrt(squared / dim)
        cdef double agreement = 0, code_squared = 0
        memset(code, 0, dim // 4)
        for i in range(dim):
            level = (rotated[i] > -deviation) + (rotated[i] > 0) + (rotated[i] > deviation)
            code[(i >> 7 << 5) + (i & 31)] |= level << (2 * ((i >> 5) & 3))
            agreement += (level - 1.5) * rotated[i]
            code_squared += (level - 1.5) * (level - 1.5)
        # This scale makes the code's error orthogonal to the vector, and so the estimate unbiased.
        cdef double scale = squared / agreement if agreement > 0 else 0
        header.scale = scale
        header.bias = 0 if self.layout.inner_product else squared
        header.error = sqrt(max(scale * scale * code_squared - squared, 0.0) / dim)

    cdef uint32_t checksum(self, Slot slot) noexcept nogil:
        """Cheap enough to check at every read; any change to one word changes it."""
        cdef const uint32_t *row = row_at(&self.layout, slot)
        cdef uint32_t mixed, total = 0
        cdef uint64_t i
        for i in range(self.layout.row_bytes // 4):
            mixed = row[i] * <uint32_t>((2 * i + 1) * 0x9E3779B1U)
            total += mixed ^ (mixed >> 15)
        return total
