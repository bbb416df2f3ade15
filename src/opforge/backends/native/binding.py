"""Runners with as much as possible worked out beforehand, for the operators that real models are mostly made of.

On small tensors a reference spends longer on its attributes, on constant indices and on shapes than on its data. A
binder does that once. It is given the node's checked input shapes and its constants, and may decline with None.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opforge.core.dtypes import DType, is_half
from opforge.core.plans import Runner
from opforge.core.types import Array
from opforge.ops.convolution import prepare_conv
from opforge.ops.gathering import box_of

# Past this many multiply-adds OpenBLAS wakes threads, which then spin for milliseconds on the cores that our kernels
# need. That is not worth it for a small product, such as a tagger's scores, which is done in blocks of rows instead.
_SERIAL_WORK, _SMALL_WORK, _LEAST_BLOCK = 1 << 18, 1 << 25, 8


class Operand(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    constant: Array | None


def _reshape(*, shape: tuple[Any, ...]) -> Runner | None:
    return None if None in shape else operator.methodcaller("reshape", shape)


def _slice(*, start: int | None, stop: int | None, step: int, axis: int) -> Runner:
    part, everything = slice(start, stop, step), (slice(None),)
    return operator.itemgetter((*everything * axis, part) if axis >= 0 else (..., part, *everything * (-1 - axis)))


def _concat(*, axis: int) -> Runner:
    return lambda *arrays: np.concatenate(arrays, axis)


def _inside(indices: Array, size: int) -> bool:
    return bool(indices.size) and -size <= int(indices.min()) and int(indices.max()) < size


def _take(x: Operand, indices: Operand, *, axis: int) -> Runner | None:
    known = indices.constant
    if known is None or not _inside(known, x.shape[axis]) or len(x.shape) + known.ndim == 1:
        return None
    positions = known.astype(np.intp, copy=False)
    return lambda x, _: x.take(positions, axis)


def _scatter_nd(x: Operand, indices: Operand, updates: Operand) -> Runner | None:
    if indices.constant is None or (box := box_of(indices.constant, x.shape)) is None:
        return None
    shape = (*[span.stop - span.start for span in box], *x.shape[len(box) :])

    def run(x: Array, indices: Array, updates: Array) -> Array:
        result = x.copy()
        result[box] = updates.reshape(shape)
        return result

    return run


def _pad(x: Operand, value: Operand, *, widths: tuple[tuple[int, int], ...]) -> Runner | None:
    if value.constant is None or any(value.constant.tobytes()):
        return None
    shape = tuple([before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)])
    inner: Any = (..., *[slice(before, before + size) for size, (before, _) in zip(x.shape, widths, strict=True)])

    def run(x: Array, value: Array) -> Array:
        result = np.zeros(shape, x.dtype)
        result[inner] = x
        return result

    return run


def _mean(x: Operand, *, axes: tuple[int, ...] | None, keepdims: bool) -> Runner | None:
    if is_half(x.dtype) or not axes or 0 in x.shape or (len(axes) == len(x.shape) and not keepdims):
        return None
    count = np.array(math.prod(x.shape[axis] for axis in axes), x.dtype)
    total: Runner = functools.partial(np.add.reduce, axis=axes, keepdims=keepdims)
    return lambda x: total(x) / count


def _sigmoid(x: Operand) -> Runner | None:
    if is_half(x.dtype) or not x.shape:
        return None
    one = np.ones((), x.dtype)

    def run(x: Array) -> Array:
        y: Array = np.negative(x)
        return np.reciprocal(np.add(np.exp(y, y), one, y), y)

    return run


def _matmul(a: Operand, b: Operand) -> Runner | None:
    if is_half(a.dtype) or len(a.shape) < 2 or len(b.shape) < 2:
        return None
    if len(b.shape) > 2:
        return np.matmul
    rows, shape = (math.prod(a.shape[:-1]), a.shape[-1]), (*a.shape[:-1], b.shape[1])
    work = math.prod(b.shape)
    if _SERIAL_WORK < rows[0] * work <= _SMALL_WORK and (block := _SERIAL_WORK // work) >= _LEAST_BLOCK:
        return lambda a, b: _in_blocks(a.reshape(rows), b, block).reshape(shape)
    return np.matmul if math.prod(a.shape[:-2]) == 1 else lambda a, b: (a.reshape(rows) @ b).reshape(shape)


def _in_blocks(a: Array, b: Array, block: int) -> Array:
    whole, result = len(a) // block * block, np.empty((len(a), b.shape[1]), a.dtype)
    np.matmul(a[:whole].reshape(-1, block, a.shape[1]), b, out=result[:whole].reshape(-1, block, b.shape[1]))
    np.matmul(a[whole:], b, out=result[whole:])
    return result


def _conv(x: Operand, w: Operand, bias: Operand | None = None, **attrs: Any) -> Runner | None:
    if is_half(x.dtype) or w.constant is None or (bias is not None and bias.constant is None):
        return None
    run = prepare_conv(x.shape, w.constant, None if bias is None else bias.constant, **attrs)
    return lambda x, *parameters: run(x)


# These take only attributes.
BY_ATTRIBUTES: dict[str, Callable[..., Runner | None]] = {
    "concat": _concat,
    "reshape": _reshape,
    "slice": _slice,
    "transpose": lambda axes: operator.methodcaller("transpose", axes),
}
# These take an `Operand` for each input first, so they are bound again for each new set of symbolic sizes.
BY_OPERANDS: dict[str, Callable[..., Runner | None]] = {
    "conv": _conv,
    "matmul": _matmul,
    "mean": _mean,
    "pad": _pad,
    "scatter_nd": _scatter_nd,
    "sigmoid": _sigmoid,
    "take": _take,
}
