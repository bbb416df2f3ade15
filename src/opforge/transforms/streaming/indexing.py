"""Gathers and scatters whose indices only count the steps, as forms that show it.

take(x, arange(T)[:, None] + [0, 1])          becomes    stack(x[0:T], x[1:T + 1])
scatter_nd(x, grid(arange(T), [0, 1]), y)     becomes    scatter_nd(x.T, [[0], [1]], y.T).T
"""

from typing import NamedTuple

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.dims import Size
from opforge.core.graph import Value
from opforge.core.types import Array, Tensor, pad_rank, replace_axis
from opforge.ops.reshape import with_shape
from opforge.transforms.streaming.sizes import at_least

# Each offset of a window that is gathered becomes a slice with a state of its own.
_MOST_OFFSETS = 64


class _Counting(NamedTuple):
    """Indices that are `offsets`, of size 1 along `axis`, plus their own position along it."""

    axis: int
    offsets: Array


def as_slices(x: Value, indices: Value, axis: int, length: Size) -> Tensor | None:
    counting = _counting(indices, length)
    if counting is None or x.shape is None or indices.shape is None:
        return None
    count, offsets, axis = indices.shape[counting.axis], counting.offsets, axis % len(x.shape)
    if not 0 < offsets.size <= _MOST_OFFSETS or offsets.min() < 0:
        return None
    if dims.bounds(at_least(x.shape[axis] - count - int(offsets.max()), length, 1))[0] < 0:
        return None
    parts = ops.stack([ops.slice(x, first, first + count, axis=axis) for first in offsets.ravel().tolist()], axis + 1)
    grid = with_shape(parts, replace_axis(x.shape, axis, count, *replace_axis(offsets.shape, counting.axis)))
    return ops.moveaxis(grid, axis, axis + counting.axis)


def _counting(x: Value, length: Size) -> _Counting | None:
    node, shape = x.producer, x.shape
    if x.constant is not None:
        fitting = [
            a for a, size in enumerate(x.constant.shape) if size == length and (np.diff(x.constant, 1, a) == 1).all()
        ]
        return _Counting(fitting[0], x.constant.take([0], fitting[0])) if fitting else None
    if node is None or shape is None or x.dtype.kind != "i" or x.dtype.itemsize < 4:
        return None
    if node.op == "arange":
        return _Counting(0, np.zeros(1, np.int64)) if dims.symbols_of(length) & dims.symbols_of(shape) else None
    varying = [operand for operand in node.inputs if operand.constant is None]
    if len(varying) != 1 or (inner := _counting(varying[0], length)) is None:
        return None
    before, other = varying[0].shape or (), next((y.constant for y in node.inputs if y.constant is not None), None)
    if node.op in ("astype", "identity") or (node.op == "multiply" and shape == before and np.all(other == 1)):
        return inner
    if node.op == "add" and other is not None:
        axis = inner.axis + len(shape) - len(before)
        return _Counting(axis, inner.offsets + other) if pad_rank(other.shape, len(shape))[axis] == 1 else None
    if node.op == "transpose":
        axes = [axis % len(shape) for axis in node.attrs["axes"]]
        return _Counting(axes.index(inner.axis), inner.offsets.transpose(axes))
    for axis, size in enumerate(shape if node.op == "reshape" else ()):
        if size == before[inner.axis] and dims.product(shape[:axis]) == dims.product(before[: inner.axis]):
            return _Counting(axis, inner.offsets.reshape([int(n) for n in replace_axis(shape, axis, 1)]))
    return None


def along_one_axis(x: Value, indices: Value, updates: Value) -> Tensor | None:
    """`x[:, :, :k] = updates`, which TorchScript's exporter writes with the coordinates of every element."""
    if x.shape is None or indices.shape is None or updates.shape is None:
        return None
    grid, depth = indices.shape[:-1], indices.shape[-1]
    if depth != len(grid) or (columns := _columns(indices)) is None:
        return None
    vectors = [_vector(column, axis) for axis, column in enumerate(columns)]
    cut = [axis for axis, vector in enumerate(vectors) if not _is_whole_axis(vector, x.shape[axis])]
    if len(cut) != 1 or (chosen := vectors[cut[0]]) is None or chosen.constant is None:
        return None
    x, updates = (ops.moveaxis(each, cut[0], 0) for each in (x, updates))
    return ops.moveaxis(ops.scatter_nd(x, chosen.constant.reshape(-1, 1), updates), 0, cut[0])


def _columns(indices: Value) -> list[Value] | None:
    """Each coordinate, with a last axis of size 1."""
    if indices.constant is not None:
        return [indices.trace.constant(part) for part in np.split(indices.constant, indices.constant.shape[-1], -1)]
    node, shape = indices.producer, indices.shape or ()
    is_joined = node is not None and node.op == "concat" and all(part.shape == (*shape[:-1], 1) for part in node.inputs)
    return list(node.inputs) if node is not None and is_joined else None


def _vector(column: Value, axis: int) -> Value | None:
    """The numbers of a coordinate that varies along `axis` alone: a constant or a range."""
    count = (column.shape or ())[axis]
    while (node := column.producer) is not None and node.op in ("broadcast_to", "reshape"):
        before, after = node.inputs[0].shape, column.shape or ()
        if before is None:
            return None
        if node.op == "broadcast_to":
            axis -= len(after) - len(before)
            places = [axis] if axis >= 0 else []
        else:
            places = [k for k in range(len(before)) if dims.product(before[:k]) == dims.product(after[:axis])]
        if not (places := [k for k in places if before[k] == count]):
            # An axis of one entry may have been added to a scalar.
            data = node.inputs[0].constant
            return column.trace.constant(data.ravel()) if data is not None and data.size == count == 1 else None
        column, axis = node.inputs[0], places[0]
    if node is not None:
        return column if node.op == "arange" else None
    if column.constant is None or not column.constant.size:
        return None
    lines = np.moveaxis(column.constant, axis, -1).reshape(-1, column.constant.shape[axis])
    return column.trace.constant(lines[0]) if (lines == lines[0]).all() else None


def _is_whole_axis(vector: Value | None, size: Size) -> bool:
    if vector is None or vector.shape != (size,):
        return False
    return vector.constant is None or np.array_equal(vector.constant, np.arange(vector.constant.size))
