"""Reading elements by index, and the transpose: adding into them. Negative indices count from the end."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.conditions import require_equal
from opforge.core.dims import Dim
from opforge.core.dispatch import apply, constant
from opforge.core.errors import BoundsError, DTypeError, ShapeError, UndecidableError
from opforge.core.kinds import as_tensor, dtype_of
from opforge.core.operator import Backward, Gradient, Operator, Sample, Trait, register
from opforge.core.types import (
    Array,
    Shape,
    Tensor,
    TensorType,
    as_int,
    check_axis,
    format_shape,
    known_shape,
    replace_axis,
    require_rank,
)
from opforge.ops.operands import widened
from opforge.ops.sampling import ints, strided, values


def take(x: Tensor, indices: Any, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`, which their shape replaces. `axis=None` reads the flattened `x`."""
    return gather(ops.reshape(x, (-1,)), indices) if axis is None else gather(x, indices, axis)


def gather(x: Tensor, indices: Any, axis: int = 0) -> Tensor:
    """`take` along the first axis by default, as in ONNX and TensorFlow."""
    return apply(TAKE, (x, _as_indices(indices)), {"axis": as_int("take", "axis", axis)})


def scatter_add(x: Tensor, indices: Any, updates: Tensor, axis: int = 0) -> Tensor:
    """A copy of `x` with `updates` added where `take(x, indices, axis)` would read. Repeated indices accumulate."""
    return apply(SCATTER_ADD, (x, _as_indices(indices), updates), {"axis": as_int("scatter_add", "axis", axis)})


def gather_nd(x: Tensor, indices: Any) -> Tensor:
    """The slices of `x` whose leading coordinates are the rows of `indices`, an integer tensor of shape [..., K]."""
    return apply(GATHER_ND, (x, _as_indices(indices)), {})


def scatter_add_nd(x: Tensor, indices: Any, updates: Tensor) -> Tensor:
    """A copy of `x` with `updates` added where `gather_nd(x, indices)` would read."""
    return apply(SCATTER_ADD_ND, (x, _as_indices(indices), updates), {})


def scatter_nd(x: Tensor, indices: Any, updates: Tensor) -> Tensor:
    """A copy of `x` with `updates` stored where `gather_nd(x, indices)` would read. Indices should not repeat."""
    return apply(SCATTER_ND, (x, _as_indices(indices), updates), {})


def take_along_axis(x: Tensor, indices: Any, axis: int = -1) -> Tensor:
    """For each position of the other axes, the elements at `indices` along `axis`. Both have the same rank."""
    x, indices = as_tensor(x), as_tensor(_as_indices(indices))
    shape = known_shape("take_along_axis", x)
    axis = check_axis("take_along_axis: axis", as_int("take_along_axis", "axis", axis), len(shape))
    if indices.ndim != len(shape):
        raise ShapeError(f"take_along_axis: indices must have the rank of x, {len(shape)}, got rank {indices.ndim}")
    dtypes.require_dtype("take_along_axis: indices", dtype_of(indices), dtypes.INTEGER)
    return gather_nd(x, along_axis(x, ops.astype(beside(indices, x), "int64"), axis))


def along_axis(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take_along_axis`'s int64 indices as full coordinates in `x`."""
    shape = x.shape
    coordinates = [
        indices if index == axis else ops.expand_dims(ops.arange(size, like=x), range(1, len(shape) - index))
        for index, size in enumerate(shape)
    ]
    grid = ops.zeros_like(sum(coordinates[1:], coordinates[0]))
    return ops.stack([coordinate + grid for coordinate in coordinates], -1)


def _as_indices(indices: Any) -> Tensor:
    if isinstance(indices, Dim):
        return ops.from_dims(indices)
    return np.zeros(0, np.int64) if isinstance(indices, list | tuple) and not indices else indices


def beside(indices: Tensor, x: Tensor) -> Tensor:
    return constant(indices, x) if type(indices) is np.ndarray else indices


def _check_range(op: str, indices: Array, size: int, axis: int) -> None:
    if indices.size:
        low, high = (indices.item(),) * 2 if indices.size == 1 else (int(indices.min()), int(indices.max()))
        if low < -size or high >= size:
            raise BoundsError(f"{op}: index {low if low < -size else high} is outside axis {axis}, of size {size}")


def _take_infer(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    dtypes.require_dtype("indices", indices.dtype, dtypes.INTEGER)
    if x.shape is not None:
        check_axis("axis", axis, len(x.shape))
    if x.shape is None or indices.shape is None:
        return TensorType(x.dtype, None)
    return TensorType(x.dtype, replace_axis(x.shape, axis, *indices.shape))


def _take_reference(x: Array, indices: Array, *, axis: int) -> Array:
    if indices.size == 0:
        return np.empty(replace_axis(x.shape, axis, *indices.shape), x.dtype)
    return np.asarray(x.take(indices.astype(np.intp, copy=False), axis), x.dtype)


def _take_fold(x: Array, indices: Array, *, axis: int) -> Array:
    if dims.symbols_of(tuple(indices.flat)):
        raise UndecidableError("a symbolic index is resolved at run time")
    _check_range("take", indices, x.shape[axis], axis)
    return _take_reference(x, indices, axis=axis)


def _zeros_for(back: Backward) -> Tensor:
    x, g = back.inputs[0], back.cotangent
    return ops.zeros_like(x) if x.shape is None else ops.zeros(tuple(x.shape), dtype=dtype_of(g), like=g)


def _take_samples() -> Iterator[Sample]:
    yield Sample(values(5, 3), ints([4, 0, 0, -1]))
    yield Sample(strided(values(2, 5, 3)), ints([[1, 2], [4, 1]], "int32"), axis=-2)
    yield Sample(values(4, dtype="int32"), ints(2))
    yield Sample(values(0, 3), ints([]))
    yield Sample(values(3, 2), ints([3]), error=BoundsError, match="index 3 is outside axis 0")
    yield Sample(values(3, 2), values(2), error=DTypeError, match="integer")


TAKE = register(
    Operator(
        "take",
        _take_infer,
        _take_reference,
        inputs=("x", "indices"),
        check_values=lambda x, indices, axis: _check_range("take", indices, x.shape[axis], axis),
        gradient=Gradient(
            lambda back, axis: [scatter_add(_zeros_for(back), back.inputs[1], back.cotangent, axis), None], (1,), ()
        ),
        samples=_take_samples,
        function=gather,
        host_inputs=("indices",),
        fold=_take_fold,
        traits=Trait.MOVES,
    )
)


def _require_updates(
    x: TensorType, read: TensorType, updates: TensorType, allowed: tuple[str, ...] = dtypes.NUMERIC
) -> TensorType:
    """Updates have the type of what the same indices would read."""
    dtypes.require_dtype("x", dtypes.require_same_dtype(x=x.dtype, updates=updates.dtype), allowed)
    if read.shape is not None:
        for want, have in zip(read.shape, require_rank("updates", updates, len(read.shape)), strict=True):
            require_equal(want, have, lambda: f"updates must have shape {format_shape(read.shape)}")
    return x


def _scatter_reference(x: Array, indices: Array, updates: Array, *, axis: int) -> Array:
    return _added_at(x, (slice(None),) * (axis % x.ndim) + (indices.astype(np.intp, copy=False),), updates)


def _added_at(x: Array, places: Any, updates: Array) -> Array:
    """Half precision is summed in float32: a bfloat16 total of ones stops growing at 256."""
    result = np.array(x, np.float32 if dtypes.is_half(x.dtype) else x.dtype, order="C")
    np.add.at(result, places, widened(updates))
    return result.astype(x.dtype, copy=False)


def _scatter_samples() -> Iterator[Sample]:
    yield Sample(values(5, 3), ints([4, 0, 0, -1]), values(4, 3))
    yield Sample(values(2, 5, 3), ints([[1, 2], [4, 1]], "int32"), values(2, 2, 2, 3), axis=-2)
    yield Sample(values(4, dtype="int32"), ints(2), values(dtype="int32"))
    yield Sample(values(3, 2), ints([]), values(0, 2))
    # A total in half precision would stop growing long before the end.
    for dtype in map(dtypes.as_dtype, ("float16", "bfloat16")):
        yield Sample(np.zeros(2, dtype), ints([1] * 4096), np.ones(4096, dtype), smooth=False)
    yield Sample(values(3), ints([-4]), values(1), error=BoundsError, match="index -4")
    yield Sample(values(3), ints([1]), values(2), error=ShapeError, match="updates must have shape")


SCATTER_ADD = register(
    Operator(
        "scatter_add",
        lambda x, indices, updates, axis: _require_updates(x, _take_infer(x, indices, axis=axis), updates),
        _scatter_reference,
        inputs=("x", "indices", "updates"),
        check_values=lambda x, indices, updates, axis: _check_range("scatter_add", indices, x.shape[axis], axis),
        gradient=Gradient(
            lambda back, axis: [back.cotangent, None, gather(back.cotangent, back.inputs[1], axis)], (1,), ()
        ),
        samples=_scatter_samples,
        function=scatter_add,
        host_inputs=("indices",),
        traits=Trait.ACCUMULATES,
    )
)


def _nd_infer(x: TensorType, indices: TensorType) -> TensorType:
    dtypes.require_dtype("indices", indices.dtype, dtypes.INTEGER)
    if indices.shape == ():
        raise ShapeError("indices must have rank 1 or more")
    if x.shape is None or indices.shape is None or dims.is_symbolic(indices.shape[-1]):
        return TensorType(x.dtype, None)
    depth = int(indices.shape[-1])
    if not 1 <= depth <= len(x.shape):
        raise ShapeError(
            f"the last axis of indices must have a size in [1, {len(x.shape)}], the rank of x, got {depth}"
        )
    return TensorType(x.dtype, indices.shape[:-1] + x.shape[depth:])


def _nd_check(op: str, x: Array, indices: Array, *updates: Array) -> None:
    depth = indices.shape[-1]
    # Inference leaves these open while the depth is symbolic.
    if not 1 <= depth <= x.ndim or any(part.shape != indices.shape[:-1] + x.shape[depth:] for part in updates):
        shapes = ", ".join(format_shape(operand.shape) for operand in (x, indices, *updates))
        raise ShapeError(f"{op}: the shapes {shapes} do not fit the last size of indices")
    for axis in range(depth):
        _check_range(op, indices[..., axis], x.shape[axis], axis)


def _coordinates(indices: Array) -> tuple[Array, ...]:
    return tuple([indices[..., axis].astype(np.intp) for axis in range(indices.shape[-1])])


def box_of(indices: Array, shape: Sequence[Any]) -> tuple[slice, ...] | None:
    """The slices that coordinates fill in order, if they do. PyTorch exports an assignment to a slice so."""
    if not indices.size:
        return None
    rows = indices.reshape(-1, indices.shape[-1])
    corners = list(zip(rows[0].tolist(), rows[-1].tolist(), shape, strict=False))
    extent = [last - first + 1 for first, last, _ in corners]
    if not all(0 <= first <= last < size for first, last, size in corners) or math.prod(extent) != len(rows):
        return None
    is_box = np.array_equal(np.indices(extent).reshape(len(extent), -1).T + rows[0], rows)
    return tuple([slice(first, last + 1) for first, last, _ in corners]) if is_box else None


def flatten_coordinates(x: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with the indexed axes merged, and each row of `indices` as a position along the merged axis."""
    shape: Shape = known_shape("gather_nd", x)
    coordinates = ops.unstack(ops.astype(beside(indices, x), "int64"), -1)
    total = dims.product(shape[: len(coordinates)])
    position, inside = None, None
    for size, coordinate in zip(shape, coordinates, strict=False):
        coordinate = ops.where(coordinate < 0, coordinate + size, coordinate)
        valid = (coordinate >= 0) & (coordinate < size)
        position, inside = (coordinate, valid) if position is None else (position * size + coordinate, inside & valid)
    merged = ops.reshape(x, (total, *shape[len(coordinates) :]), allowzero=True)
    # A coordinate outside its axis must stay outside, and not land in a neighbouring row.
    return merged, ops.where(inside, position, total)


def _scatter_nd_reference(x: Array, indices: Array, updates: Array) -> Array:
    return _added_at(x, _coordinates(indices), updates)


def _scatter_nd_decompose(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return ops.reshape(scatter_add(*flatten_coordinates(x, indices), updates), tuple(x.shape), allowzero=True)


def _assign_nd_reference(x: Array, indices: Array, updates: Array) -> Array:
    result = np.array(x, order="C")
    result[_coordinates(indices)] = updates
    return result


def _nd_samples(scatter: bool, repeats: bool = True) -> Iterator[Sample]:
    for x, indices in (
        (values(3, 4, 2), ints([[0, 1], [2, -1], [0, 1 if repeats else 2]])),
        (values(3, 4), ints([[[2]], [[0]]], "int32")),
        (values(3, 4, dtype="int32"), ints([1, 2])),
    ):
        updates = values(*indices.shape[:-1], *x.shape[indices.shape[-1] :], dtype=x.dtype, seed=1)
        yield Sample(x, indices, *[updates] * scatter)
    if scatter and repeats:
        yield Sample(np.zeros(2, "float16"), ints([[1]] * 4096), np.ones(4096, "float16"), smooth=False)
    yield Sample(values(3, 4), ints([[0, 4]]), *[values(1)] * scatter, error=BoundsError, match="outside axis 1")
    yield Sample(values(3), ints([[0, 0]]), *[values(1)] * scatter, error=ShapeError, match="last axis of indices")


GATHER_ND = register(
    Operator(
        "gather_nd",
        _nd_infer,
        lambda x, indices: np.array(x[_coordinates(indices)], copy=True if indices.ndim == 1 else None),
        inputs=("x", "indices"),
        check_values=lambda x, indices: _nd_check("gather_nd", x, indices),
        gradient=Gradient(
            lambda back: [scatter_add_nd(_zeros_for(back), back.inputs[1], back.cotangent), None], (1,), ()
        ),
        decompose=lambda x, indices: gather(*flatten_coordinates(x, indices)),
        samples=lambda: _nd_samples(scatter=False),
        function=gather_nd,
        host_inputs=("indices",),
        traits=Trait.MOVES,
    )
)

SCATTER_ADD_ND = register(
    Operator(
        "scatter_add_nd",
        lambda x, indices, updates: _require_updates(x, _nd_infer(x, indices), updates),
        _scatter_nd_reference,
        inputs=("x", "indices", "updates"),
        check_values=lambda *inputs: _nd_check("scatter_add_nd", *inputs),
        gradient=Gradient(lambda back: [back.cotangent, None, gather_nd(back.cotangent, back.inputs[1])], (1,), ()),
        decompose=_scatter_nd_decompose,
        samples=lambda: _nd_samples(scatter=True),
        function=scatter_add_nd,
        host_inputs=("indices",),
    )
)

SCATTER_ND = register(
    Operator(
        "scatter_nd",
        lambda x, indices, updates: _require_updates(x, _nd_infer(x, indices), updates, dtypes.ALL),
        _assign_nd_reference,
        inputs=("x", "indices", "updates"),
        check_values=lambda *inputs: _nd_check("scatter_nd", *inputs),
        samples=lambda: _nd_samples(scatter=True, repeats=False),
        function=scatter_nd,
        host_inputs=("indices",),
        traits=Trait.MOVES,
    )
)
