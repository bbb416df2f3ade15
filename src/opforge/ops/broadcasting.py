"""`broadcast_to` and its transpose, which every broadcasting operator's gradient needs."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.conditions import require, require_at_least
from opforge.core.dims import Dim
from opforge.core.dispatch import apply
from opforge.core.errors import ShapeError
from opforge.core.operator import Backward, Gradient, Operator, Sample, Trait, register
from opforge.core.types import (
    Array,
    Shape,
    Tensor,
    TensorType,
    as_sizes,
    format_shape,
    pad_rank,
    require_rank,
    same_shape,
)
from opforge.ops.operands import widened
from opforge.ops.sampling import ints, values


def broadcast_to(x: Tensor, shape: Any) -> Tensor:
    """`x` repeated along new leading axes and along axes of size 1. On NumPy arrays it is a read-only view."""
    return apply(BROADCAST_TO, (x,), {"shape": as_sizes("broadcast_to", "shape", shape)})


def broadcast_like(x: Tensor, other: Tensor) -> Tensor:
    """`x` broadcast to the shape of `other`, whose data is not read."""
    if other.shape is None:
        return ops.where(ops.ones_like(other, dtype="bool"), x, x)
    return broadcast_to(x, tuple(other.shape))


def sum_like(g: Tensor, x: Tensor) -> Tensor:
    """Sum `g` over the axes along which `x` was broadcast to it. The data of `x` is not read."""
    if g.shape is None or x.shape is None:
        return apply(SUM_TO_SHAPE, (g, ops.shape_of(x)), {})
    if same_shape(g.shape, x.shape):
        return g
    split: list[dims.Size] = []
    axes = []
    for have, want in zip(g.shape, pad_rank(x.shape, len(g.shape)), strict=True):
        if isinstance(want, Dim) and have != want:
            # Whether this axis was broadcast shows only at run time. Either way it is [have // want, want].
            axes.append(len(split))
            split += [have // dims.maximum(want, 1), want]
            continue
        if want == 1 and have != 1:
            axes.append(len(split))
        split.append(have)
    if len(split) > len(g.shape):
        g = ops.reshape(g, split, allowzero=True)
    return ops.reshape(ops.sum(g, axis=tuple(axes)) if axes else g, tuple(x.shape), allowzero=True)


def require_sizes(argument: str, shape: Shape) -> None:
    for size in shape:
        require_at_least(size, 0, lambda: f"{argument} cannot be negative, got {format_shape(shape)}")


def _infer(x: TensorType, *, shape: Shape) -> TensorType:
    def mismatch() -> str:
        return f"x does not broadcast to shape {format_shape(shape)}"

    require_sizes("shape", shape)
    if x.shape is not None:
        if len(x.shape) > len(shape):
            raise ShapeError(mismatch())
        for have, want in zip(pad_rank(x.shape, len(shape)), shape, strict=True):
            require((have - 1) * (have - want), True, mismatch)
    return TensorType(x.dtype, shape)


def _samples() -> Iterator[Sample]:
    yield Sample(values(3), shape=(2, 3))
    yield Sample(values(2, 1, 3), shape=(4, 2, 5, 3))
    yield Sample(values(dtype="int32"), shape=(2, 0))
    yield Sample(values(2, 3), shape=(3, 3), error=ShapeError, match="does not broadcast")
    yield Sample(values(2, 3), shape=(3,), error=ShapeError, match="does not broadcast")


BROADCAST_TO = register(
    Operator(
        "broadcast_to",
        _infer,
        np.broadcast_to,
        inputs=("x",),
        gradient=Gradient(lambda back, shape: [sum_like(back.cotangent, back.inputs[0])], inputs=(), outputs=()),
        samples=_samples,
        function=broadcast_to,
        view=True,
        fold=np.broadcast_to,
        traits=Trait.MOVES,
    )
)


def _sum_infer(x: TensorType, shape: TensorType) -> TensorType:
    dtypes.require_dtype("shape", shape.dtype, dtypes.INTEGER)
    (rank,) = require_rank("shape", shape, 1)
    return TensorType(x.dtype, [None] * rank if isinstance(rank, int) else None)


def _sum_reference(x: Array, shape: Array) -> Array:
    sizes = tuple(shape.tolist())
    BROADCAST_TO.output_types([TensorType(x.dtype, sizes)], {"shape": x.shape})
    axes = tuple(axis for axis, size in enumerate(pad_rank(sizes, x.ndim)) if size == 1)
    wide = widened(x)
    return np.asarray(np.sum(wide, axes, wide.dtype), x.dtype).reshape(sizes)


def _sum_vjp(back: Backward) -> list[Tensor]:
    return [broadcast_like(back.cotangent, back.inputs[0]), None]


# The transpose of broadcasting where a rank is unknown.
SUM_TO_SHAPE = register(
    Operator(
        "sum_to_shape",
        _sum_infer,
        _sum_reference,
        inputs=("x", "shape"),
        gradient=Gradient(_sum_vjp, inputs=(), outputs=()),
        samples=lambda: [Sample(values(2, 3, 4), ints([3, 1]))],
    )
)
