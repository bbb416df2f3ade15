"""Arrays that touch an inaccessible page, so that any access outside them ends the process."""

import contextlib
import ctypes
import mmap
from unittest import mock

import numpy as np

from opforge.core import dispatch, plans
from opforge.kernels.cpu import resident
from opforge.kernels.cpu.recurrent import instructions, planning, sharing
from opforge.kernels.cpu.runtime import processor

PAGE = mmap.PAGESIZE
PROT_NONE = 0
_choose = sharing.choose


def guarded_empty(shape, dtype, at_end):
    """Full of 0xFF, which is NaN, so that reading what was never written shows too."""
    size = int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize
    inner = -(-max(size, 1) // PAGE) * PAGE
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * PAGE), np.uint8)
    pages[PAGE:-PAGE] = 0xFF
    for start in (0, PAGE + inner):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + start), ctypes.c_size_t(PAGE), PROT_NONE)
            == 0
        )
    start = PAGE + inner - size if at_end else PAGE
    return pages[start : start + size].view(dtype).reshape(shape)


def guarded(x, at_end):
    """A copy of `x` with the same strides, whose first or last byte is next to a guard page."""
    if x.size == 0:
        return x
    below = sum(stride * (size - 1) for stride, size in zip(x.strides, x.shape, strict=True) if stride < 0)
    span = sum(abs(stride) * (size - 1) for stride, size in zip(x.strides, x.shape, strict=True)) + x.itemsize
    copy = np.ndarray(x.shape, x.dtype, guarded_empty(span, np.uint8, at_end), -below, x.strides)
    copy[...] = x
    return copy


def forget_plans():
    _choose.cache_clear()
    instructions.compiled.cache_clear()
    for cache in (dispatch._plans, plans._plans_into, planning._plans_into, resident._plans):
        cache.clear()


@contextlib.contextmanager
def patched(**replacements):
    """Replace these names in every planner that has them, with no plan surviving from before or after."""
    from opforge.kernels.cpu.movement import cross, reverse
    from opforge.kernels.cpu.recurrent import passes

    planners = (cross, processor, planning, passes, instructions, sharing, reverse)

    forget_plans()
    with contextlib.ExitStack() as stack:
        stack.callback(forget_plans)
        for name, value in replacements.items():
            owners = [m for m in planners if hasattr(m, name)]
            assert owners, name
            for module in owners:
                stack.enter_context(mock.patch.object(module, name, value))
        yield


def always_packed(*_):
    return instructions.OFTEN, instructions.OFTEN


def never_packed(*_):
    return 1, 1


def guarded_workspace(size, at_end):
    """It begins with atomic words, which ARM needs aligned, as a real workspace is. x86 keeps the exact end."""
    padding = 0 if processor.host().is_x86 else -size % 8
    return guarded_empty(size + padding, np.uint8, at_end)[:size]


def guarded_kernels(at_end):
    """Results, saved values and workspaces of exactly the size asked for, and threads even for small calls."""
    return patched(
        allocator=lambda shape, dtype, *_: lambda: guarded_empty(shape, dtype, at_end),
        workspace=lambda purpose, size: guarded_workspace(size, at_end),
        aligned_bytes=lambda size, *_: guarded_empty(size, np.uint8, at_end),
        result_bytes=lambda size: guarded_empty(size, np.uint8, at_end),
        _BYTES_PER_PART=16,
        _LAUNCH=0,
        _THREAD=0,
    )
