"""Arrays for kernels to write their results into."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from opforge.core.dtypes import DType
from opforge.core.types import Array
from opforge.kernels.cpu.launch import aligned_bytes

# The system allocator hands large blocks back at once, and faulting their pages in again costs more than filling them.
# So the memory of a large result is reused, once the caller has dropped that result and every view of it.
_RECYCLED_FROM = 16 << 20
_MOST_IDLE = 256 << 20
_idle: dict[int, Array] = {}


def allocator(shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
    """A function that returns a new, uninitialised, C-contiguous array."""
    size = math.prod(shape) * dtype.itemsize
    if size < _RECYCLED_FROM:
        return functools.partial(np.empty, shape, dtype)
    return lambda: result_bytes(size).view(dtype).reshape(shape)


def result_bytes(size: int) -> Array:
    """Uninitialised bytes for the caller to keep, starting on a cache line."""
    if not _RECYCLED_FROM <= size <= _MOST_IDLE:
        return aligned_bytes(size)
    for key, block in _idle.copy().items():
        # Popping claims the block, whichever threads are looking.
        if size <= len(block) <= size * 3 // 2 and _idle.pop(key, None) is not None:
            break
    else:
        block = aligned_bytes(size)
    # Views refer to this array and not past it, because its own base is not an array.
    lent = np.frombuffer(block.data, np.uint8, size)
    weakref.finalize(lent, _take_back, block).atexit = False
    return lent


def _take_back(block: Array) -> None:
    _idle[id(block)] = block
    total = 0
    for key, idle in reversed(_idle.copy().items()):
        total += len(idle)
        if total > _MOST_IDLE:
            _idle.pop(key, None)


def contiguous_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))
