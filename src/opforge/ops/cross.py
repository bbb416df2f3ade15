"""The cross product of three-vectors."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.conditions import require, require_equal
from opforge.core.dims import Size
from opforge.core.dispatch import apply, apply_into
from opforge.core.errors import DTypeError, ShapeError
from opforge.core.kinds import dtype_of
from opforge.core.operator import Attrs, Backward, Gradient, Operator, Sample, register
from opforge.core.types import (
    Array,
    Shape,
    Tensor,
    TensorType,
    as_int,
    broadcast_shapes,
    check_axis,
    known_shape,
    replace_axis,
)
from opforge.ops.broadcasting import sum_like
from opforge.ops.operands import widened
from opforge.ops.sampling import strided, values


def cross(a: Tensor, b: Tensor, *, axis: int | None = -1, out: Tensor = None) -> Tensor:
    """The cross product along `axis`, which has size 3 in both inputs. Other axes broadcast.

    `axis=None` takes the first axis of size 3, as MindSpore and Paddle do. Inputs of unequal rank need a negative
    axis. Both have one dtype; integers wrap, and half precision is computed in float32 and rounded once.

    >>> cross([1, 0, 0], [[0, 1, 0], [0, 0, 1]]).tolist()
    [[0, 0, 1], [0, -1, 0]]
    """
    attrs = {"axis": axis if axis is None or type(axis) is int else as_int("cross", "axis", axis)}
    return apply(CROSS, (a, b), attrs) if out is None else apply_into(CROSS, (a, b), attrs, out)


def axis_from_end(a: Sequence[Any], b: Sequence[Any], axis: int | None) -> int:
    """The negative axis that a checked call on these concrete shapes works along."""
    if axis is None:
        axis = next(index for index, sizes in enumerate(zip(a, b, strict=True)) if sizes == (3, 3))
    return axis if axis < 0 else axis - len(a)


def _candidates(a: Shape, b: Shape) -> list[tuple[int, Size]]:
    """The axes that `axis=None` may mean, each with a size that is 0 just when the axis has size 3 in both inputs."""
    found = []
    for axis, (m, n) in enumerate(zip(a, b, strict=True)):
        distance = m - 3 if m == n or n == 3 else (m - 3) * (m - 3) + (n - 3) * (n - 3)
        if all(isinstance(size, dims.Dim) or size == 3 for size in (m, n)):
            found.append((axis, distance))
            if distance == 0:
                break
    return found


def _infer(a: TensorType, b: TensorType, *, axis: int | None) -> TensorType:
    dtypes.require_dtype("a", a.dtype, dtypes.NUMERIC)
    dtypes.require_same_dtype(a=a.dtype, b=b.dtype)
    if a.shape is not None and b.shape is not None:
        if a.ndim != b.ndim and (axis is None or axis >= 0):
            raise ShapeError(f"inputs of unequal rank need a negative axis, got axis={axis}")
        if axis is None:
            distances = [distance for _, distance in _candidates(a.shape, b.shape)]
            require(dims.product(distances), True, "axis=None needs an axis of size 3 in both inputs")
    shapes = [t.shape if axis is None else _with_three(name, t.shape, axis) for name, t in (("a", a), ("b", b))]
    return TensorType(a.dtype, broadcast_shapes(*shapes))


def _with_three(name: str, shape: Shape | None, axis: int) -> Shape | None:
    if shape is None:
        return None
    size = shape[check_axis("axis", axis, len(shape))]
    require_equal(size, 3, lambda: f"{name} must have size 3 along axis={axis}, got {size}")
    return replace_axis(shape, axis, 3)


def _settle(inputs: Sequence[TensorType], outputs: Sequence[TensorType], attrs: Attrs) -> Attrs:
    a, b = (t.shape for t in inputs)
    if attrs["axis"] is None and a is not None and b is not None and len(found := _candidates(a, b)) == 1:
        return {"axis": found[0][0]}
    return attrs


def _reference(a: Array, b: Array, *, axis: int | None) -> Array:
    axis = axis_from_end(a.shape, b.shape, axis)
    u, v = widened(a), widened(b)
    with np.errstate(all="ignore"):
        result = np.roll(u, -1, axis) * np.roll(v, 1, axis) - np.roll(u, 1, axis) * np.roll(v, -1, axis)
        return np.asarray(result, a.dtype, order="C")


def _along(u: Tensor, v: Tensor, axis: int) -> Tensor:
    """The product along an axis of any size, so that it can be computed for an axis that turns out not to be meant."""

    def rolled(x: Tensor, shift: int) -> Tensor:
        size = x.shape[axis]
        return ops.take(x, (ops.arange(size, like=x) + shift) % dims.maximum(size, 1), axis=axis)

    return rolled(u, 1) * rolled(v, 2) - rolled(u, 2) * rolled(v, 1)


def _at_default_axis(a: Tensor, b: Tensor, compute: Callable[[int], Tensor]) -> Tensor:
    """`compute(axis)` for the first axis of size 3, selected at run time where symbolic dims leave it open."""
    *earlier, (last, _) = _candidates(known_shape("cross", a), known_shape("cross", b))
    result = compute(last)
    for axis, distance in reversed(earlier):
        result = ops.where(ops.from_dims(distance) == 0, compute(axis), result)
    return result


def _vjp(back: Backward, *, axis: int | None) -> list[Tensor]:
    (a, b), g = back.inputs, back.cotangent

    def product(u: Tensor, v: Tensor) -> Tensor:
        if axis is not None:
            return cross(u, v, axis=axis)
        if len(_candidates(known_shape("cross", a), known_shape("cross", b))) > 1:
            return _at_default_axis(a, b, functools.partial(_along, u, v))
        return _at_default_axis(a, b, lambda found: cross(u, v, axis=found))

    return [
        sum_like(product(b, g), a) if back.wanted[0] else None,
        sum_like(product(g, a), b) if back.wanted[1] else None,
    ]


def _decompose(a: Tensor, b: Tensor, *, axis: int | None) -> Tensor:
    dtype = dtype_of(a)
    if dtypes.is_half(dtype):
        return ops.astype(_decompose(ops.astype(a, "float32"), ops.astype(b, "float32"), axis=axis), dtype)
    if axis is None:
        return _at_default_axis(a, b, functools.partial(_along, a, b))
    (a0, a1, a2), (b0, b1, b2) = ([ops.slice(x, i, i + 1, axis=axis) for i in range(3)] for x in (a, b))
    return ops.concat([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axis=axis)


def _samples() -> Iterator[Sample]:
    def pair(a: tuple[int, ...], b: tuple[int, ...], dtype: str = "float32") -> tuple[Array, Array]:
        return values(*a, dtype=dtype), values(*b, dtype=dtype, seed=1)

    for dtype in dtypes.NUMERIC:
        yield Sample(*pair((37, 3), (37, 3), dtype))
    yield Sample(*pair((3,), (3,)))
    yield Sample(*pair((2, 3, 19), (2, 3, 19)), axis=1)
    yield Sample(*pair((3, 4, 3), (3, 4, 3)), axis=None)
    yield Sample(*pair((2, 3, 3), (2, 3, 3)), axis=None)
    yield Sample(*pair((1, 3), (3, 3)), axis=None)
    yield Sample(*pair((20, 3), (3,)))
    yield Sample(*pair((4, 1, 3), (1, 5, 3), "complex128"))
    yield Sample(*pair((3, 1), (2, 3, 20)), axis=-2)
    yield Sample(*pair((0, 3), (1, 3)))
    yield Sample(*map(strided, pair((5, 3), (5, 3))))
    yield Sample(*pair((4, 2), (4, 2)), error=ShapeError, match="size 3")
    yield Sample(*pair((4, 3), (4, 1)), error=ShapeError, match="b must have size 3")
    yield Sample(*pair((4, 3), (2, 3)), error=ShapeError, match="do not broadcast")
    yield Sample(*pair((4, 3), (3,)), axis=1, error=ShapeError, match="negative axis")
    yield Sample(*pair((2, 4), (2, 4)), axis=None, error=ShapeError, match="axis of size 3")
    yield Sample(*pair((3,), (3,), "bool"), error=DTypeError, match="numeric")
    yield Sample(values(3), values(3, dtype="float64"), error=DTypeError, match="same dtype")


CROSS = register(
    Operator(
        "cross",
        _infer,
        _reference,
        inputs=("a", "b"),
        gradient=Gradient(_vjp, outputs=()),
        decompose=_decompose,
        samples=_samples,
        function=cross,
        kernel="opforge.kernels.cpu.movement.cross:plan_cross",
        settle=_settle,
    )
)
