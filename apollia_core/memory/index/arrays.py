"""The memory behind the index's arrays."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 128  # Two cache lines, which processors fetch as a pair.


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """numpy asks the kernel for huge pages, which a walk's scattered reads need, but aligns to 16 bytes."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return np.ndarray(shape, dtype, memory, start)


def grown(array: NDArray[Any], rows: int) -> NDArray[Any]:
    """A writable copy, with zeros after the old rows."""
    larger = aligned_zeros((rows, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array[:rows]
    return larger
