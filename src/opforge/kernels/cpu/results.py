"""Arrays for kernels to write their results into."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from opforge.core.dtypes import DType
from opforge.core.types import Array


def allocator(shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
    """A function that returns a new, uninitialised, C-contiguous array."""
    return functools.partial(np.empty, shape, dtype)


def contiguous_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))
