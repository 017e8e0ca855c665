"""Arrays that are read or made one at a time, so that a whole model never sits in host memory twice."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from flax_clm.errors import ModelError

_STRIP = 16


@dataclass(frozen=True)
class LazyArray:
    shape: tuple[int, ...]
    dtype: np.dtype
    make: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        return contiguous(self.make(), self.dtype)

    def transposed(self) -> "LazyArray":
        return LazyArray(self.shape[::-1], self.dtype, lambda: self.make().T)


def stored_array(path: Path, offset: int, shape: Sequence[int], dtype: DTypeLike) -> LazyArray:
    def read() -> np.ndarray:
        return np.fromfile(path, np.uint8, lazy.nbytes, offset=offset).view(dtype).reshape(shape)

    lazy = LazyArray(tuple(shape), np.dtype(dtype), read)
    return lazy


def contiguous(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """`array` in C order and `dtype`, copied only if need be."""
    try:
        with np.errstate(over="raise"):
            return _copy(array, dtype)
    except FloatingPointError:
        raise ModelError(
            f"A weight is too large for {np.dtype(dtype).name}. Use --dtype bfloat16 or float32."
        ) from None


def _copy(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    if array.ndim != 2 or array.strides[1] <= array.strides[0]:
        return np.asarray(array, dtype, order="C")
    # NumPy's own transposing copy misses the cache on every element. Narrow strips stay inside it.
    result = np.empty(array.shape, dtype)
    for start in range(0, array.shape[1], _STRIP):
        result[:, start : start + _STRIP] = array[:, start : start + _STRIP]
    return result
