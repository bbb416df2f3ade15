"""Reversal of whole axes."""

from collections.abc import Iterator, Sequence

import numpy as np

from opforge import ops
from opforge.core import dtypes
from opforge.core.dispatch import apply
from opforge.core.errors import ShapeError
from opforge.core.operator import Backward, Gradient, Operator, Sample, Trait, register
from opforge.core.types import Array, Tensor, TensorType, as_ints, check_axes, known_shape
from opforge.ops.sampling import strided, values


def reverse(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    """A new contiguous array holding `x` with one axis, or each of several, in reverse order.

    >>> reverse([[1, 2, 3], [4, 5, 6]], -1).tolist()
    [[3, 2, 1], [6, 5, 4]]
    """
    return apply(REVERSE, (x,), {"axes": as_ints("reverse", "axis", axis)})


def _infer(x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    check_axes("axis", axes, x.ndim)
    return x


def _reference(x: Array, *, axes: tuple[int, ...]) -> Array:
    return np.array(np.flip(x, axes), x.dtype, order="C")


def _vjp(back: Backward, *, axes: tuple[int, ...]) -> list[Tensor]:
    return [reverse(back.cotangent, axes)]


def _decompose(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    shape = known_shape("reverse", x)
    for axis in axes:
        x = ops.take(x, shape[axis] - 1 - ops.arange(shape[axis], like=x), axis=axis)
    return x if axes else ops.copy(x)


def _samples() -> Iterator[Sample]:
    for dtype in dtypes.ALL:
        yield Sample(values(3, 37, dtype=dtype), axis=1)
    for axis in (0, 1, -1, (0, 2), (1, 2), (-1, 0, 1), ()):
        yield Sample(values(3, 4, 5), axis=axis)
    yield Sample(values(2, 3, 2, 3, 2, 3), axis=(0, 2, 4))
    yield Sample(values(5, 40), axis=0)
    yield Sample(values(1), axis=0)
    yield Sample(values(), axis=())
    yield Sample(values(2, 0, 3), axis=1)
    yield Sample(strided(values(4, 5)), axis=-1)
    yield Sample(values(3, 4), axis=2, error=ShapeError, match="axis=2 is out of range")
    yield Sample(values(3, 4), axis=(1, -1), error=ShapeError, match="twice")
    yield Sample(values(), axis=0, error=ShapeError, match="rank 0")


REVERSE = register(
    Operator(
        "reverse",
        _infer,
        _reference,
        inputs=("x",),
        gradient=Gradient(_vjp, inputs=(), outputs=()),
        decompose=_decompose,
        samples=_samples,
        function=reverse,
        kernel="opforge.kernels.cpu.movement.reverse:plan_reverse",
        fold=_reference,
        traits=Trait.MOVES,
    )
)
