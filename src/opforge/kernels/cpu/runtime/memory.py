"""Memory for kernels to work in, and to write their results into."""

import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable

import numpy as np

from opforge.core.dtypes import DType
from opforge.core.types import Array

CACHE_LINE = 64
# What a core's second-level cache can be expected to hold. It is not looked up, so that results repeat across hosts.
CORE_CACHE = 1 << 20
# A thread keeps a workspace up to this size for its next call, because fresh pages cost as much as filling them.
_KEPT_WORKSPACE = 64 << 20
# The system allocator hands large blocks back at once, and faulting their pages in again costs more than filling them.
# So the memory of a large result is reused, once the caller has dropped that result and every view of it. Within a
# model, smaller results are reused too: several die together there, and the allocator then shrinks its heap.
_RECYCLED_FROM, _RECYCLED_IN_MODELS = 16 << 20, 512 << 10
_MOST_IDLE = 256 << 20
_idle: dict[int, Array] = {}


def aligned_bytes(size: int, allocate: Callable[..., Array] = np.empty) -> Array:
    """A byte array that starts on a cache line."""
    backing = allocate(size + CACHE_LINE, np.uint8)
    start = -backing.ctypes.data % CACHE_LINE
    return backing[start : start + size]


_workspaces = threading.local()


def workspace(purpose: str, size: int) -> Array:
    """At least `size` aligned bytes, which are the caller's for as long as it holds the array or a view of it.

    After that they serve the thread's next request for this purpose. A request before that, as from a signal handler,
    gets other bytes.
    """
    kept: Array | None = _workspaces.__dict__.get(purpose)
    # Every view refers to the owner of the bytes. With none lent, only `kept` and this count's own argument do.
    if kept is None or len(kept) < size or sys.getrefcount(kept.base) > 2:
        if size > _KEPT_WORKSPACE:
            return result_bytes(size)
        kept = _workspaces.__dict__[purpose] = aligned_bytes(size)
    return kept[...]


def allocator(shape: tuple[int, ...], dtype: DType, in_model: bool = False) -> Callable[[], Array]:
    """A function that returns a new, uninitialised, C-contiguous array."""
    size = math.prod(shape) * dtype.itemsize
    if size < (_RECYCLED_IN_MODELS if in_model else _RECYCLED_FROM):
        return functools.partial(np.empty, shape, dtype)
    return lambda: result_bytes(size).view(dtype).reshape(shape)


def result_bytes(size: int) -> Array:
    """Uninitialised bytes for the caller to keep, starting on a cache line."""
    if not _RECYCLED_IN_MODELS <= size <= _MOST_IDLE:
        return aligned_bytes(size)
    for key, block in reversed(_idle.copy().items()):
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
