"""Finding the elements that are not zero. How many there are depends on the data."""

from collections.abc import Iterator

import numpy as np

from opforge import ops
from opforge.core.dispatch import apply, constant
from opforge.core.errors import ShapeError
from opforge.core.graph import Value
from opforge.core.kinds import as_tensor
from opforge.core.operator import Operator, Sample, register
from opforge.core.types import Array, Tensor, TensorType, known_shape
from opforge.ops.sampling import strided, values


def argwhere(x: Tensor) -> Tensor:
    """The coordinates of the elements that are true or not zero, NaN included, as int64 [N, rank] in row-major order.

    In a graph N is a new symbol. JAX cannot trace it.

    >>> argwhere(np.array([[0, 5], [7, 0]]))
    array([[0, 1],
           [1, 0]])
    """
    return ops.transpose(coordinates_of(x), (1, 0))


def nonzero(x: Tensor) -> tuple[Tensor, ...]:
    """The columns of `argwhere`: a vector of positions for each axis of `x`, which has rank 1 or more."""
    x = as_tensor(x)
    if not known_shape("nonzero", x):
        raise ShapeError("nonzero: x must have rank 1 or more, got rank 0")
    return tuple(ops.unstack(coordinates_of(x), 0))


def coordinates_of(x: Tensor) -> Tensor:
    """The transpose of `argwhere`, which is the runtimes' form."""
    x = as_tensor(x)
    if x.ndim == 0:
        # Libraries and runtimes disagree about scalars.
        return ops.slice(coordinates_of(ops.reshape(x, (1,))), 0, 0, axis=0)
    if isinstance(x, Value) and x.constant is not None:
        # Tracing folds only what has a known size.
        return constant(_reference(x.constant), x)
    return apply(NONZERO, (x,), {})


def _reference(x: Array) -> Array:
    return np.array(np.nonzero(x), np.int64) if x.ndim else np.empty((0, int(x != 0)), np.int64)


def _samples() -> Iterator[Sample]:
    yield Sample(values(3, 4, dtype="bool"))
    yield Sample(strided(values(2, 3, 4, dtype="int64") // 5))
    yield Sample(np.array([0, np.nan, -0.0, 0.25, -np.inf], np.float32))
    yield Sample(np.array([[0, 0.5]], np.float16))
    yield Sample(np.zeros((2, 3), np.float32))
    yield Sample(np.ones((), np.int32))
    yield Sample(np.zeros((), np.int32))
    yield Sample(values(0, 3))


NONZERO = register(
    Operator(
        "nonzero",
        lambda x: TensorType(np.int64, (x.ndim, 0 if 0 in (x.shape or ()) else None)),
        _reference,
        inputs=("x",),
        samples=_samples,
        function=coordinates_of,
    )
)
