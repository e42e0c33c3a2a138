"""From what callers pass to the contiguous arrays that the compiled code trusts."""

import functools
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from apollia_core.machine import default_threads

MAX_DIM = 4096
METRICS = ("cosine", "ip", "l2")

KeysLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
Keys: TypeAlias = NDArray[np.uint64]
Floats: TypeAlias = NDArray[np.float32]

_KEY, _FLOAT = np.dtype(np.uint64), np.dtype(np.float32)
_INTEGERS = (int, np.integer)
_KEY_RANGE = "keys must be integers from 0 to 2**64 - 1"

_all_threads = functools.cache(default_threads)


def as_count(name: str, value: int) -> int:
    if not isinstance(value, _INTEGERS) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return value


def thread_count(threads: int | None) -> int:
    return _all_threads() if threads is None else as_count("threads", threads)


def as_keys(keys: KeysLike) -> Keys:
    if isinstance(keys, np.ndarray) and keys.dtype.kind in "iu" and keys.ndim <= 1:
        if keys.dtype.kind == "i" and keys.size and keys.flat[keys.argmin()] < 0:  # min() is slower.
            raise ValueError(f"{_KEY_RANGE}, not {keys.min()}")
        return np.ascontiguousarray(keys, _KEY)
    # numpy alone would round a list that mixes large and small integers through float64.
    many: Iterable[Any] = keys if isinstance(keys, Iterable) else [keys]
    try:
        return np.fromiter(map(operator.index, many), _KEY)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"{_KEY_RANGE}: {error}") from None


def as_vectors(vectors: ArrayLike, dim: int) -> Floats:
    """One vector, or a matrix with one in each row."""
    array = np.asarray(vectors, order="C")
    if array.dtype is not _FLOAT:
        if array.dtype.kind not in "fiub":
            raise ValueError(f"vectors must hold real numbers, not {array.dtype}")
        with np.errstate(over="ignore"):  # What overflows is refused with the other infinities.
            array = array.astype(_FLOAT)
    shape = array.shape
    if not 1 <= len(shape) <= 2 or shape[-1] != dim:
        if shape == (0,):
            return array.reshape(0, dim)
        raise ValueError(f"expected vectors of {dim} dimensions, got an array of shape {shape}")
    return array
