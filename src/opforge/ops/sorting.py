"""Sorting, and the largest elements along an axis. Equal elements keep their order, and NaN is the largest."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.conditions import require_at_least
from opforge.core.dims import Dim, Size
from opforge.core.dispatch import apply, innermost
from opforge.core.errors import DTypeError, ShapeError
from opforge.core.kinds import dtype_of
from opforge.core.operator import Backward, Gradient, Operator, Sample, Trait, register
from opforge.core.types import Array, Tensor, TensorType, as_int, as_size, check_axis, known_shape, replace_axis
from opforge.ops.gathering import along_axis
from opforge.ops.operands import widened
from opforge.ops.sampling import ints, strided, values

# Selecting before sorting pays for an axis this many times longer than k, and at least this long.
_SELECT_RATIO, _SELECT_FROM = 4, 64


def top_k(x: Tensor, k: Any, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest elements along `axis` from the largest down, or the smallest from the smallest up, and their
    int64 indices. `k` is an integer, a dim or a scalar tensor, from 0 to the size of the axis.

    >>> top_k(np.array([1, 3, 2, 3]), 3)
    (array([3, 3, 2]), array([1, 3, 2]))
    """
    is_tensor = hasattr(k, "shape") and not (isinstance(k, Dim | np.generic) or dims.is_foreign(k))
    return _apply("top_k", x, ops.to_dim(innermost(k)) if is_tensor else as_size("top_k", "k", k), axis, largest)


def sort(x: Tensor, axis: int = -1, *, descending: bool = False) -> Tensor:
    """`x` in order along `axis`. NaN comes last, or first if `descending`."""
    return _apply("sort", x, None, axis, descending)[0]


def argsort(x: Tensor, axis: int = -1, *, descending: bool = False) -> Tensor:
    """The int64 indices that `sort` reads. Equal elements keep their order in either direction."""
    return _apply("argsort", x, None, axis, descending)[1]


def _apply(op: str, x: Tensor, k: Size | None, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    result: tuple[Tensor, Tensor] = apply(
        TOP_K, (x,), {"k": k, "axis": as_int(op, "axis", axis), "largest": bool(largest)}
    )
    return result


def _infer(x: TensorType, *, k: Size | None, axis: int, largest: bool) -> tuple[TensorType, TensorType]:
    """`k=None` takes the whole axis."""
    dtypes.require_dtype("x", x.dtype, dtypes.REAL)
    shape = x.shape
    if shape is not None:
        size = shape[check_axis("axis", axis, len(shape))]
        if k is not None:
            for high, low in ((k, 0), (size, k)):
                require_at_least(high, low, lambda: f"k must be from 0 to the size of axis {axis}, got {k}")
            shape = replace_axis(shape, axis, k)
    return TensorType(x.dtype, shape), TensorType(np.int64, shape)


def _ascending_keys(x: Array, largest: bool) -> Array:
    """Keys whose stable ascending order is the one wanted."""
    if not largest:
        return x
    if x.dtype.kind != "f":
        return ~x
    if not np.isnan(x).any():
        return -x
    # The bits of a magnitude order as the magnitude does, and leave room above infinity.
    bits = np.abs(x).view(f"i{x.itemsize}")
    return np.where(np.isnan(x), np.iinfo(bits.dtype).min, np.where(x < 0, bits, -bits))


def _first(keys: Array, k: int) -> Array:
    """The start of each row's stable order, in linear time. `keys` is a matrix."""
    limit = np.partition(keys, k - 1, 1)[:, k - 1 : k]
    chosen = keys <= limit
    if np.count_nonzero(chosen) != k * len(keys) or (limit != limit).any():
        # Of the elements that equal the limit, which may be NaN, only the first are wanted.
        tied = (keys == limit) | ((keys != keys) & (limit != limit))
        chosen = ~tied & (chosen | (limit != limit))
        chosen |= tied & (np.cumsum(tied, 1) <= k - np.count_nonzero(chosen, 1, keepdims=True))
    places = np.flatnonzero(chosen).reshape(-1, k) % keys.shape[1]
    return np.take_along_axis(places, np.argsort(np.take_along_axis(keys, places, 1), 1, stable=True), 1)


def _reference(x: Array, *, k: int | None, axis: int, largest: bool) -> tuple[Array, Array]:
    keys, size = _ascending_keys(np.swapaxes(widened(x), axis, -1), largest), x.shape[axis]
    if k and keys.size and size >= max(k * _SELECT_RATIO, _SELECT_FROM):
        order = _first(keys.reshape(-1, size), k).reshape(*keys.shape[:-1], k)
    else:
        order = np.argsort(keys, stable=True)[..., :k]
    indices = np.ascontiguousarray(np.swapaxes(order, axis, -1), np.int64)
    return np.take_along_axis(x, indices, axis), indices


def _vjp(back: Backward, *, k: Size | None, axis: int, largest: bool) -> list[Tensor]:
    shape, g = known_shape("top_k", back.inputs[0]), back.cotangent
    zeros = ops.zeros(shape, dtype=dtype_of(g), like=g)
    return [ops.scatter_add_nd(zeros, along_axis(zeros, back.outputs[1], axis % len(shape)), g)]


def _samples() -> Iterator[Sample]:
    for largest in (True, False):
        yield Sample(values(3, 7), k=4, largest=largest)
        yield Sample(strided(values(5, 2, 3)), k=2, axis=0, largest=largest)
        yield Sample(values(2, 70, dtype="int32"), k=9, largest=largest)
        awkward = [[1, np.nan, -np.inf, 1, np.inf, -np.nan, 0], [0, -0.0, 2, 0, -np.inf, -np.inf, 2]]
        yield Sample(np.array(awkward, np.float32), k=6, largest=largest, smooth=False)
    yield Sample(values(6, dtype="float16"), k=6)
    yield Sample(values(4, 6, dtype="uint8"), k=1)
    yield Sample(values(3, 4), k=0)
    yield Sample(values(0, 4), k=2)
    yield Sample(values(3, 4), k=5, error=ShapeError, match="k must be from 0 to the size of axis -1, got 5")
    yield Sample(values(3, 4), k=-1, error=ShapeError, match="got -1")
    yield Sample(values(3), k=1, axis=1, error=ShapeError, match="out of range")
    yield Sample(ints([0, 1], "bool"), k=1, error=DTypeError, match="bool")


TOP_K = register(
    Operator(
        "top_k",
        _infer,
        _reference,
        inputs=("x",),
        gradient=Gradient(_vjp, inputs=(), outputs=(1,)),
        samples=_samples,
        function=top_k,
        multiple=True,
        traits=Trait.RANKS | Trait.READS_SIGN,
    )
)
