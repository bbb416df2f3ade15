"""Reading and writing along an axis, by comparing the indices with each position.

`indices` and `updates` have the rank of `x`, and their other axes broadcast with its own. An index that is negative or
beyond the axis names no element, so callers wrap, clip or check it first. What no index names has no effect on the
result, even if it is NaN.
"""

from typing import Any

from opforge import ops
from opforge.core.dims import Size
from opforge.core.kinds import dtype_of
from opforge.core.types import Tensor, check_axis


def pick(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take_along_axis`, with zero for an index that names no element."""
    axis = check_axis("pick: axis", axis, x.ndim)
    return _selected_sum(_matches(indices, x.shape[axis], axis), ops.expand_dims(x, axis), axis + 1)


def add_along(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """`x` with `updates` added where `pick` would read. Repeated indices accumulate."""
    axis = check_axis("add_along: axis", axis, x.ndim)
    added = _selected_sum(_matches(indices, x.shape[axis], axis), ops.expand_dims(updates, axis + 1), axis)
    return ops.logical_or(x, added) if dtype_of(x).kind == "b" else x + added


def put_along(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """`x` with `updates` stored where `pick` would read. Of repeated indices, the last wins."""
    axis = check_axis("put_along: axis", axis, x.ndim)
    count, matches = indices.shape[axis], _matches(indices, x.shape[axis], axis)
    if isinstance(count, int) and count <= 1:
        return ops.where(ops.squeeze(matches, axis), updates, x) if count else x
    turns = _positions(count, axis, matches)
    last = ops.max(ops.where(matches, turns, -1), axis, keepdims=True)
    stored = _selected_sum(turns == last, ops.expand_dims(updates, axis + 1), axis)
    return ops.where(ops.squeeze(last, axis) >= 0, stored, x)


def one_hot(indices: Tensor, count: Size, dtype: Any) -> Tensor:
    """A last axis of `count` zeros, with a one at each index."""
    return ops.astype(_matches(indices, count, indices.ndim - 1), dtype)


def _matches(indices: Tensor, count: Size, axis: int) -> Tensor:
    """Whether each index is each of `count` positions, which lie along a new axis after `axis`."""
    # A narrower dtype may not hold every position.
    indices = ops.expand_dims(indices if dtype_of(indices) == "int32" else ops.astype(indices, "int64"), axis + 1)
    return indices == _positions(count, axis + 1, indices, dtype_of(indices))


def _positions(count: Size, axis: int, like: Tensor, dtype: Any = "int32") -> Tensor:
    return ops.expand_dims(ops.arange(count, dtype=dtype, like=like), range(1, like.ndim - axis))


def _selected_sum(is_selected: Tensor, x: Tensor, axis: int) -> Tensor:
    if dtype_of(x).kind == "b":
        return ops.any(ops.logical_and(is_selected, x), axis)
    return ops.astype(ops.sum(ops.where(is_selected, x, 0), axis), dtype_of(x))
