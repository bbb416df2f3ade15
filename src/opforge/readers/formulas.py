"""Meanings that several formats share and that our operators do not have."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.dims import Size
from opforge.core.errors import ShapeError
from opforge.core.folding import entries_of
from opforge.core.tracer import Tracer
from opforge.core.types import Array, Tensor, check_axes, check_axis, known_shape, require_rank
from opforge.ops.operands import widened_tensor
from opforge.ops.resizing import real_size
from opforge.readers.nodes import traced

Axes = Sequence[int] | None


def wrapped(number: int, dtype: dtypes.DType) -> int:
    """`number` modulo the range of an integer dtype."""
    limits = np.iinfo(dtype)
    return (number - limits.min) % (1 << limits.bits) + limits.min


def integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """A negative exponent gives a fraction, which is rounded towards 0."""
    power = ops.pow(ops.astype(base, "int64"), abs(ops.astype(exponent, "int64")))
    return ops.astype(ops.where((exponent < 0) & (abs(base) != 1), 0, power), base.dtype)


def extreme(x: Tensor, axes: Axes, keepdims: bool, *, largest: bool) -> Tensor:
    """The maximum or minimum. That of no elements is the lowest or highest value of the dtype."""
    if x.shape is not None:
        reduced = range(x.ndim) if axes is None else check_axes("axes", axes, x.ndim)
        if x.ndim == 1 and reduced and (known := entries_of(x)) is not None and _is_few_dims(known):
            return _extreme_size(known.tolist(), x.dtype, keepdims, largest)
        widths = [(0, dims.maximum(1 - size, 0) if axis in reduced else 0) for axis, size in enumerate(x.shape)]
        if any(missing != 0 for _, missing in widths):
            integer = dtypes.is_integer(x.dtype)
            low, high = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if integer else (-math.inf, math.inf)
            x = ops.pad(x, widths, value=low if largest else high)
    return (ops.max if largest else ops.min)(x, axes, keepdims=keepdims)


def _is_few_dims(entries: Array) -> bool:
    """The expression for an extreme doubles with each of them."""
    return entries.size <= 4 and bool(dims.symbols_of(tuple(entries.flat)))


def _extreme_size(sizes: list[Size], dtype: dtypes.DType, keepdims: bool, largest: bool) -> Tensor:
    """PyTorch counts the steps of `zip` as the least of their lengths, and gives `enumerate` the largest int64."""
    real = [size for size in sizes if largest or size != np.iinfo(np.int64).max]
    size = functools.reduce(dims.maximum if largest else dims.minimum, real)
    return ops.astype(ops.from_dims([size] if keepdims else size), dtype)


def log_sum_exp(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    peak = extreme(x, axes, True, largest=True)
    peak = ops.where(abs(peak) < math.inf, peak, 0)
    result = ops.log(ops.sum(ops.exp(x - peak), axes, keepdims=True)) + peak
    return result if keepdims else ops.squeeze(result, axes)


def running_sum(x: Tensor, axis: int, *, exclusive: bool, reverse: bool) -> Tensor:
    """A cumulative sum in the dtype of `x`. `exclusive` leaves each element out of its own sum."""
    x = ops.reverse(x, axis) if reverse else x
    if exclusive:
        rank = len(known_shape("cumulative_sum", x))
        widths = [(int(other == check_axis("axis", axis, rank)), 0) for other in range(rank)]
        x = ops.slice(ops.pad(x, widths), None, -1, axis=axis)
    total = ops.cumulative_sum(x, axis, dtype=x.dtype)
    return ops.reverse(total, axis) if reverse else total


def as_matrix(x: Tensor, axis: int) -> Tensor:
    """`x` with the axes before `axis` as its rows, and the others as its columns."""
    shape = known_shape("flatten", x)
    if axis != len(shape):
        check_axis("axis", axis, len(shape))
    return ops.reshape(x, (dims.product(shape[:axis]), dims.product(shape[axis:])), allowzero=True)


def squeeze_ones(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Pass over those `axes` whose size is not 1. One of unknown size must be 1, because the rank depends on it."""
    if x.shape is None:
        return ops.squeeze(x, axes)
    chosen = sorted({check_axis("axis", axis, x.ndim) for axis in axes})
    return ops.squeeze(x, [axis for axis in chosen if x.shape[axis] == 1 or isinstance(x.shape[axis], dims.Dim)])


def coordinates(shape: Sequence[Size], axis: int) -> Tensor:
    """Each position's index along `axis`, as a tensor of this shape."""
    return ops.broadcast_to(ops.expand_dims(ops.arange(shape[axis], like=traced()), range(1, len(shape) - axis)), shape)


def element_indices(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Indices along one axis as full coordinates. They cover a corner of the other axes, and do not broadcast."""
    shape = known_shape("indices", indices)
    if len(known_shape("data", x)) != len(shape):
        raise ShapeError(f"data and indices must have the same rank, got {x.type} and {indices.type}")
    axis = check_axis("axis", axis, len(shape))
    parts = [ops.astype(indices, "int64") if i == axis else coordinates(shape, i) for i in range(len(shape))]
    return ops.stack(parts, -1)


def affine_grid(theta: Tensor, spatial: Sequence[Size], align_corners: bool) -> Tensor:
    """For `grid_sample`: where the matrices `theta` [N, D, D + 1] take each point of an image with D sizes."""
    _, *matrix = require_rank("theta", theta.type, 3)
    for have, want in zip(matrix, (len(spatial), len(spatial) + 1), strict=True):
        require_equal(have, want, lambda: f"theta does not fit an image of {len(spatial)} axes, got {theta.type}")
    *columns, grid = ops.unstack(ops.expand_dims(widened_tensor(theta), range(1, 1 + len(spatial))), -1)
    for behind, (column, size) in enumerate(zip(columns, reversed(spatial), strict=True)):
        require_at_least(size, 0, "the image cannot have a negative size")
        steps = ops.astype(ops.arange(size, like=theta), grid.dtype)
        count = real_size(size, steps)
        places = (2 * steps + 1 - count) / (ops.maximum(count - 1, 1) if align_corners else count)
        grid = grid + column * ops.expand_dims(places, range(1, behind + 2))
    return ops.astype(grid, theta.dtype)


def added_and_removed(widths: Sequence[Sequence[Any]]) -> tuple[list[list[Size]], list[list[Size]]]:
    """Pads of either sign, as sizes or scalar tensors, split into what they add and what they remove."""

    def positive_part(width: Any) -> Size:
        return ops.to_dim(ops.maximum(width, 0)) if isinstance(width, Tracer) else dims.maximum(width, 0)

    added, removed = ([[positive_part(width * sign) for width in pair] for pair in widths] for sign in (1, -1))
    return added, removed


def cropped(x: Tensor, widths: Sequence[Sequence[Size]]) -> Tensor:
    """`x` with `(before, after)` fewer elements along each axis."""
    for axis, (front, back) in enumerate(widths):
        if front != 0 or back != 0:
            size = known_shape("pad", x)[axis]
            require_at_least(size, front + back, f"negative pads remove more than axis {axis} holds")
            x = ops.split(x, (front, size - front - back, back), axis)[1]
    return x
