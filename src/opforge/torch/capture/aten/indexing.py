"""Operators that take or give positions. An index outside its axis is an error, as in PyTorch."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.compiler.formulas.indexing import add_along, one_hot, pick, put_along
from opforge.compiler.formulas.problems import BAD_INDEX
from opforge.core import dims
from opforge.core.dims import Size
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType, broadcast_shapes
from opforge.ops.reshape import with_shape
from opforge.torch.capture.aten.common import Rule, positions, required
from opforge.transforms.refusals import USE_WHERE, Unfusable, unknown_operator

# `topk` takes the largest element out this many times at most.
_LARGEST_K = 16


def _valid(indices: Tensor, size: Size, wraps: bool = False) -> Tensor:
    indices = ops.astype(indices, "int64")
    indices = ops.where(indices < 0, indices + size, indices) if wraps else indices
    return required(indices, ops.logical_and(indices >= 0, indices < size), BAD_INDEX)


def take_checked(x: Tensor, indices: Tensor, axis: int, wraps: bool = False) -> Tensor:
    """`take` checks its indices, but would count a negative one from the end."""
    return ops.take(x, indices if wraps else ops.where(indices < 0, x.shape[axis], indices), axis)


def _embedding(
    weight: Tensor, indices: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Any:
    if by_frequency or sparse:
        raise unknown_operator("an embedding with scale_grad_by_freq or sparse")
    rows = take_checked(weight, indices, 0)
    return rows if padding < 0 else ops.where(ops.expand_dims(indices == padding, -1), ops.stop_gradient(rows), rows)


def _leading_part(x: Tensor, shape: Sequence[Size], skipped: int | None = None) -> Tensor:
    for axis, size in enumerate(shape):
        x = x if axis == skipped or x.shape[axis] == size else ops.slice(x, 0, size, axis=axis)
    return x


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if sparse_grad:
        raise unknown_operator("gather with sparse_grad")
    return pick(_leading_part(x, index.shape, dim % x.ndim), _valid(index, x.shape[dim]), dim)


def _filled(value: Any, like: Tensor, shape: Sequence[Size]) -> Tensor:
    value = Trace.active().constant(np.array(value).astype(like.dtype)) if isinstance(value, int | float) else value
    return value if value.shape == tuple(shape) else ops.broadcast_to(value, tuple(shape))


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None = None) -> Tensor:
    if reduce not in (None, "add") or any(index.shape[a] != x.shape[a] for a in range(x.ndim) if a != dim % x.ndim):
        raise unknown_operator("scatter that multiplies, or whose index covers only a part of another axis")
    source = _leading_part(source, index.shape) if getattr(source, "ndim", 0) else _filled(source, x, index.shape)
    return (add_along if reduce else put_along)(x, _valid(index, x.shape[dim]), source, dim)


def put_checked(x: Tensor, dim: int, index: Tensor, source: Any, wraps: bool = False) -> Tensor:
    count, axis = dims.product(index.shape), dim % x.ndim
    index = with_shape(_valid(index, x.shape[axis], wraps), [count if own == axis else 1 for own in range(x.ndim)])
    return put_along(x, index, _filled(source, x, (*x.shape[:axis], count, *x.shape[axis + 1 :])), axis)


def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    return ops.scatter_add(
        x, _valid(with_shape(index, (dims.product(index.shape),)), x.shape[dim]), source * alpha, dim
    )


class _Indexing:
    """`x[indices]`, with the indexed axes moved to the front and merged into one.

    A first index that is `arange` of its whole axis, as in `x[torch.arange(len(x)), best]`, picks within each row. That
    axis then stays in front, so that the rows are seen to be independent.
    """

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype.itemsize == 1 for index in given.values()):
            raise Unfusable("it indexes with a mask", USE_WHERE)
        axes = list(given)
        self.shape = broadcast_shapes(*[index.shape for index in given.values()]) or ()
        self.order = [*axes, *[axis for axis in range(x.ndim) if axis not in axes]]
        # Where the axes of the indices lie in the result.
        self.place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        self.by_rows = len(axes) > 1 and _counts_rows(given[axes[0]], x.shape[axes[0]], len(self.shape))
        self.moved = ops.transpose(x, self.order) if self.order != sorted(self.order) else x
        self.rows, self.rest = self.moved.shape[: self.by_rows], self.moved.shape[len(axes) :]
        sizes = {axis: x.shape[axis] for axis in axes[self.by_rows :]}
        first, *others = [(_valid(given[axis], size, wraps=True), size) for axis, size in sizes.items()]
        flat = functools.reduce(lambda flat, pair: flat * pair[1] + pair[0], others, first[0])
        self.count = dims.product(self.shape[self.by_rows :])
        self.flat = with_shape(_filled(flat, flat, self.shape), (*self.rows, self.count, *[1] * len(self.rest)))
        self.merged = with_shape(self.moved, (*self.rows, dims.product(sizes.values()), *self.rest))

    def read(self) -> Tensor:
        if self.by_rows:
            found = pick(self.merged, self.flat, 1)
        else:
            found = ops.take(self.merged, with_shape(self.flat, self.shape), 0)
        found = with_shape(found, (*self.shape, *self.rest))
        return ops.transpose(found, self._result_order()) if self.place else found

    def write(self, values: Tensor, accumulate: bool) -> Tensor:
        order, whole = self._result_order(), (*self.shape, *self.rest)
        values = with_shape(values, values.shape[max(values.ndim - len(whole), 0) :])
        values = _filled(values, values, [whole[axis] for axis in order])
        values = ops.transpose(values, np.argsort(order).tolist()) if self.place else values
        values = with_shape(values, (*self.rows, self.count, *self.rest))
        written = (add_along if accumulate else put_along)(self.merged, self.flat, values, int(self.by_rows))
        return ops.transpose(with_shape(written, self.moved.shape), np.argsort(self.order).tolist())

    def _result_order(self) -> list[int]:
        own, others = list(range(len(self.shape))), [len(self.shape) + axis for axis in range(len(self.rest))]
        return [*others[: self.place], *own, *others[self.place :]]


def _counts_rows(index: Tensor, rows: Size, rank: int) -> bool:
    if not rank or index.shape != (rows, *[1] * (rank - 1)):
        return False
    if index.constant is not None:
        return bool(np.array_equal(index.constant.ravel(), np.arange(index.constant.size)))
    while index.producer is not None and index.producer.op in ("astype", "reshape"):
        index = index.producer.inputs[0]
    return index.producer is not None and index.producer.op == "arange"


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if len(given) == 1 and (index := given[max(given)]).dtype.itemsize > 1:
        return take_checked(x, index, max(given), wraps=True)
    return _Indexing(x, indices).read()


def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Tensor:
    mask, skipped = indices[-1], indices[:-1]
    if mask is None or mask.dtype.kind != "b" or any(index is not None for index in skipped):
        return _Indexing(x, indices).write(values, accumulate)
    trailing = x.ndim - len(skipped) - mask.ndim
    if values.ndim > trailing:
        raise Unfusable("it assigns a value for each true entry of a mask", USE_WHERE)
    return ops.where(with_shape(mask, (*mask.shape, *[1] * trailing)), x + values if accumulate else values, x)


def _top_k(x: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    """Of equal elements, the first comes first."""
    if not isinstance(k, int) or not 0 < k <= _LARGEST_K or x.dtype.kind != "f":
        raise unknown_operator(f"topk of integers, or of more than {_LARGEST_K} elements")
    places, scores = positions(x.shape, dim), ops.stop_gradient(x if largest else -x)
    # NaN counts as the largest number, and an element that has been taken as less than any other.
    finite = np.finfo(x.dtype)
    numbers = ops.clip(scores, np.nextafter(finite.min, 0), finite.max)
    scores = ops.where(ops.isnan(scores), math.inf if largest else finite.min, numbers)
    found = []
    for _ in range(k):
        found.append(ops.argmax(scores, dim, keepdims=True))
        scores = ops.where(places == found[-1], -math.inf, scores)
    indices = ops.concat(found, dim)
    return pick(x, indices, dim), indices


def _bucketize(result: TensorType, x: Tensor, bounds: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    """The bounds are sorted, so those that an element has passed are counted. NaN passes all."""
    if x.dtype != bounds.dtype:
        raise unknown_operator("bucketize with bounds of another dtype")
    x = ops.expand_dims(x, -1)
    return ops.sum(ops.logical_not(x < bounds if right else x <= bounds), -1)


def _padding(mode: Any) -> Rule:
    def rule(x: Tensor, widths: Sequence[int]) -> Tensor:
        if dims.is_symbolic((x.shape[-1], *widths)) or min(widths) < 0:
            raise unknown_operator(f"padding in the mode {mode} that cuts, or whose sizes change")
        return ops.take(x, np.pad(np.arange(x.shape[-1]), widths, mode), -1)

    return rule


def _above_diagonal(shape: Sequence[Size]) -> Tensor:
    return positions(shape, -1) - positions(shape, -2)


def _zero(like: Tensor) -> Any:
    return np.zeros((), like.dtype)


def _pair_last(rank: int, first: int, second: int) -> list[int]:
    pair = [first % rank, second % rank]
    return [axis for axis in range(rank) if axis not in pair] + pair


def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = ops.transpose(x, _pair_last(x.ndim, dim1, dim2))
    rows, columns = x.shape[-2:]
    if not isinstance(rows, int) or not isinstance(columns, int):
        raise unknown_operator("the diagonal of a matrix whose size changes")
    places = np.diagonal(np.arange(rows * columns).reshape(rows, columns), offset)
    return ops.take(with_shape(x, (*x.shape[:-2], rows * columns)), places, -1)


def _diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    x = ops.pad(x, [*[(0, 0)] * (x.ndim - 1), (max(-offset, 0), max(offset, 0))]) if offset else x
    square = ops.where(_above_diagonal(x.shape[-1:] * 2) == offset, ops.expand_dims(x, -1), _zero(x))
    return ops.transpose(square, np.argsort(_pair_last(square.ndim, dim1, dim2)).tolist())


def _arange(result: TensorType, *bounds: Any, **options: Any) -> Tensor:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    counted = positions(result.shape or (), 0)
    if (type(start), type(step), start, step) == (int, int, 0, 1):
        return counted
    wide = np.dtype(np.float64) if result.dtype.kind == "f" else counted.dtype
    start, step = (n if isinstance(n, int | float) else ops.astype(n, wide) for n in (start, step))
    return ops.astype(counted, wide) * step + start


RULES: dict[str, Rule] = {
    "diag_embed": _diag_embed,
    "diagonal_copy": diagonal,
    "embedding": _embedding,
    "gather": _gather,
    "index": _index,
    "index_add": _index_add,
    "index_copy": put_checked,
    "index_fill": functools.partial(put_checked, wraps=True),
    "index_put": _index_put,
    "index_select": lambda x, dim, index: take_checked(x, with_shape(index, (dims.product(index.shape),)), dim),
    "reflection_pad1d": _padding("reflect"),
    "replication_pad1d": _padding("edge"),
    "scatter": _scatter,
    "scatter_add": functools.partial(_scatter, reduce="add"),
    "topk": _top_k,
    "trace": lambda x: ops.sum(diagonal(x)),
    "tril": lambda x, diagonal=0: ops.where(_above_diagonal(x.shape) <= diagonal, x, _zero(x)),
    "triu": lambda x, diagonal=0: ops.where(_above_diagonal(x.shape) >= diagonal, x, _zero(x)),
}

SHAPED: dict[str, Rule] = {
    "arange": _arange,
    "bucketize": _bucketize,
    "eye": lambda result, *sizes, **options: _above_diagonal(result.shape) == 0,
    "one_hot": lambda result, indices, count: one_hot(_valid(indices, result.shape[-1]), result.shape[-1], "int64"),
}
