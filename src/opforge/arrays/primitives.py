"""The primitive operators, in the functions of the array API standard. Adapters build their tables on this one."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opforge.arrays import sliding
from opforge.arrays.places import Place
from opforge.core.dtypes import DType, is_half
from opforge.core.errors import ArgumentError
from opforge.core.graph import Graph
from opforge.core.kinds import as_host_array, dtype_of
from opforge.core.operator import Operator
from opforge.core.replay import replay
from opforge.core.types import Tensor, TensorType, pad_rank, replace_axis
from opforge.ops.broadcasting import BROADCAST_TO
from opforge.ops.control import branch_operands
from opforge.ops.gathering import flatten_coordinates
from opforge.ops.lengths import bad_as_full
from opforge.ops.loops import loop_by_replay, scan_by_replay, while_by_replay
from opforge.ops.random import RANDOM_NORMAL, RANDOM_UNIFORM
from opforge.ops.reshape import reshape
from opforge.ops.sizes import FROM_DIMS, SIZE_CARRIER
from opforge.ops.slicing import slice_span
from opforge.ops.transcendental import erf_from_table, erf_table

# Takes the place, then the operator's checked inputs and its attributes.
Primitive: TypeAlias = Callable[..., Any]

_SAME_NAME = """
    abs add ceil cos divide equal exp floor floor_divide greater greater_equal isnan less less_equal log logical_and
    logical_not logical_or logical_xor matmul maximum minimum multiply negative not_equal remainder round sign sin
    sqrt subtract tanh where acos acosh asin asinh atan atan2 atanh cosh expm1 log1p log2 log10 sinh tan bitwise_and
    bitwise_invert bitwise_or bitwise_xor
"""


def _same_name(name: str) -> Primitive:
    return lambda place, *inputs: getattr(place.xp, name)(*inputs)


def _rounded_once(primitive: Primitive) -> Primitive:
    def run(place: Place, *inputs: Tensor, **attrs: Any) -> Tensor:
        if not is_half(dtype_of(inputs[0])):
            return primitive(place, *inputs, **attrs)
        wide = [place.xp.astype(x, place.xp.float32) for x in inputs]
        return place.xp.astype(primitive(place, *wide, **attrs), inputs[0].dtype)

    return run


def _copy(place: Place, x: Tensor) -> Tensor:
    """A copy in row-major order, which the standard has no word for."""
    return place.xp.reshape(place.xp.reshape(x, (math.prod(x.shape),), copy=True), x.shape)


def _astype(place: Place, x: Tensor, *, dtype: DType) -> Tensor:
    if dtype_of(x).kind == "c" and dtype.kind not in "cb":
        x = place.xp.real(x)
    return place.xp.astype(x, place.native(dtype))


def _pow(place: Place, x1: Tensor, x2: Tensor) -> Tensor:
    """A negative power of an integer is truncated, as in PyTorch. The standard leaves it open; JAX returns noise."""
    xp = place.xp
    if dtype_of(x1).kind != "i":
        return xp.pow(x1, x2)
    power = xp.pow(x1, xp.where(x2 < 0, x2 % 2, x2))
    return xp.where((x2 < 0) & (xp.abs(x1) != 1), xp.zeros_like(power), power)


def _reshape(place: Place, x: Tensor, *, shape: Sequence[int | None]) -> Tensor:
    return place.xp.reshape(x, tuple([x.shape[axis] if size is None else size for axis, size in enumerate(shape)]))


def _slice(place: Place, x: Tensor, *, start: int | None, stop: int | None, step: int, axis: int) -> Tensor:
    # The standard leaves bounds outside the axis undefined.
    first, count = map(int, slice_span(x.shape[axis], start, stop, step))
    end = first + (count - 1) * step + (1 if step > 0 else -1)
    span = slice(first, None if end < 0 else end, step if count > 1 or step < 0 else 1) if count else slice(0, 0)
    return x[(*[slice(None)] * (axis % x.ndim), span, ...)]


def _pad(place: Place, x: Tensor, value: Tensor, *, widths: Sequence[tuple[int, int]]) -> Tensor:
    for axis, pair in enumerate(widths):
        if any(pair):
            before, after = (place.xp.broadcast_to(value, replace_axis(x.shape, axis, width)) for width in pair)
            x = place.xp.concat([before, x, after], axis=axis)
    return x if any(map(any, widths)) else _copy(place, x)


def _positions(place: Place, indices: Tensor, size: int) -> Tensor:
    """Indices as a vector counted from the front, which is all that the standard's `take` accepts."""
    flat = place.xp.reshape(place.xp.astype(indices, place.native(np.dtype(np.int64))), (-1,))
    return place.xp.where(flat < 0, flat + size, flat)


def _take(place: Place, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    shape = replace_axis(x.shape, axis, *indices.shape)
    if 0 in shape:
        return place.xp.zeros(shape, dtype=x.dtype, device=place.device)
    return place.xp.reshape(place.xp.take(x, _positions(place, indices, x.shape[axis]), axis=axis), shape)


def _scatter(place: Place, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, add: bool = True) -> Tensor:
    """The standard has no scatter. Sort the updates by index, and gather from the end of each run of equal indices."""
    xp, size, count = place.xp, x.shape[axis], math.prod(indices.shape)
    if 0 in updates.shape:
        return _copy(place, x)

    def per_slice(mask: Tensor) -> Tensor:
        return xp.reshape(mask, (-1, *[1] * (x.ndim - 1)))

    positions = _positions(place, indices, size)
    order = xp.argsort(positions)
    positions = xp.take(positions, order)
    totals = xp.take(xp.moveaxis(xp.reshape(updates, replace_axis(x.shape, axis, count)), axis, 0), order, axis=0)
    # Differences of one cumulative sum would be shorter, but would carry rounding and NaN from one index to the next.
    for distance in [2**level for level in range((count - 1).bit_length())] if add else ():
        later, same = totals[distance:, ...], per_slice(positions[distance:] == positions[:-distance])
        totals = xp.concat([totals[:distance, ...], xp.where(same, later + totals[:-distance, ...], later)])
    wanted = xp.arange(size, dtype=positions.dtype, device=place.device)
    ends = xp.searchsorted(positions, wanted, side="right")
    last = xp.where(ends > 0, ends - 1, ends)
    x, found = xp.moveaxis(x, axis, 0), xp.take(totals, last, axis=0)
    return xp.moveaxis(xp.where(per_slice(xp.take(positions, last) == wanted), x + found if add else found, x), 0, axis)


def _scatter_nd(place: Place, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return place.xp.reshape(_scatter(place, *flatten_coordinates(x, indices), updates, axis=0, add=False), x.shape)


def _by_slices(name: str) -> Primitive:
    return _rounded_once(lambda place, *inputs, **attrs: getattr(sliding, name)(*inputs, **attrs))


def _accumulation(name: str) -> Primitive:
    return _rounded_once(
        lambda place, x, axes, keepdims: getattr(place.xp, name)(x, axis=axes, dtype=x.dtype, keepdims=keepdims)
    )


def _extreme(name: str) -> Primitive:
    return lambda place, x, axes, keepdims: getattr(place.xp, name)(x, axis=axes, keepdims=keepdims)


def _search(name: str) -> Primitive:
    return lambda place, x, axes, keepdims: getattr(place.xp, name)(x, axis=axes[0], keepdims=keepdims)


def _top_k(place: Place, x: Tensor, *, k: int | None, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    xp = place.xp
    if dtype_of(x).kind in "iu":
        order = xp.argsort(x, axis=axis, descending=largest, stable=True)
    else:
        # The standard leaves open where NaN goes and whether the two zeros are equal. A second stable sort places NaN.
        is_nan = xp.isnan(x)
        order = xp.argsort(xp.where(is_nan | (x == 0), xp.zeros_like(x), x), axis=axis, descending=largest, stable=True)
        flags = xp.astype(xp.take_along_axis(is_nan, order, axis=axis), xp.int8)
        order = xp.take_along_axis(order, xp.argsort(flags, axis=axis, descending=largest, stable=True), axis=axis)
    order = xp.astype(order[(*[slice(None)] * (axis % x.ndim), slice(0, k), ...)], place.native(np.dtype(np.int64)))
    return xp.take_along_axis(x, order, axis=axis), order


def _refuse_traced(x: Tensor) -> None:
    """Values may be on a device, but asking for traced ones raises the error that says so."""
    with contextlib.suppress(ArgumentError):
        as_host_array(x)


def _random(op: Operator) -> Primitive:
    def draw(place: Place, like: Tensor, **attrs: Any) -> Tensor:
        # A library that traces would keep one draw as a constant.
        _refuse_traced(like)
        return place.constant(op.reference(like, **attrs))

    return draw


def _nonzero(place: Place, x: Tensor) -> Tensor:
    _refuse_traced(x)
    return place.xp.astype(place.xp.stack(place.xp.nonzero(x)), place.native(np.dtype(np.int64)))


def _erf(place: Place, x: Tensor) -> Tensor:
    table = place.constant(erf_table().astype(dtype_of(x)))
    return place.xp.reshape(erf_from_table(place.xp, place.xp.reshape(x, (-1,)), table), x.shape)


def _sum_to_shape(place: Place, x: Tensor, shape: Tensor) -> Tensor:
    sizes = tuple(as_host_array(shape).tolist())
    BROADCAST_TO.output_types([TensorType(dtype_of(x), sizes)], {"shape": tuple(x.shape)})
    axes = tuple([axis for axis, size in enumerate(pad_rank(sizes, x.ndim)) if size == 1])
    return place.xp.reshape(_accumulation("sum")(place, x, axes=axes, keepdims=True), sizes)


def _cond(place: Place, predicate: Tensor, *operands: Tensor, if_true: Graph, if_false: Graph) -> tuple[Tensor, ...]:
    branch = 0 if as_host_array(predicate).item() else 1
    results = replay((if_true, if_false)[branch], branch_operands(operands, if_true)[branch])
    return tuple([place.constant(y) if type(y) is np.ndarray else y for y in results])


# By `Operator.key`: an unregistered operator may share a name with one of ours, but not its row.
PRIMITIVES: dict[str, Primitive] = {
    **{name: _same_name(name) for name in _SAME_NAME.split()},
    **{name: _accumulation(name) for name in ("sum", "prod")},
    **{name: _extreme(name) for name in ("max", "min")},
    **{name: _search(name) for name in ("argmax", "argmin")},
    **{name: _by_slices(name) for name in ("conv", "conv_transpose", "max_pool", "avg_pool")},
    "cumulative_sum": _rounded_once(lambda place, x, axis: place.xp.cumulative_sum(x, axis=axis, dtype=x.dtype)),
    "sigmoid": _rounded_once(lambda place, x: 1 / (1 + place.xp.exp(-x))),
    **{op.name: _random(op) for op in (RANDOM_UNIFORM, RANDOM_NORMAL)},
    "pow": _pow,
    "top_k": _top_k,
    "nonzero": _nonzero,
    "erf": _rounded_once(_erf),
    "identity": _copy,
    "stop_gradient": _copy,
    "astype": _astype,
    "reshape": _reshape,
    "transpose": lambda place, x, axes: place.xp.permute_dims(x, tuple([axis % x.ndim for axis in axes])),
    "broadcast_to": lambda place, x, shape: place.xp.broadcast_to(x, shape),
    "reverse": lambda place, x, axes: _copy(place, place.xp.flip(x, axis=axes) if axes else x),
    "concat": lambda place, *inputs, axis: place.xp.concat(inputs, axis=axis),
    "slice": _slice,
    "pad": _pad,
    "take": _take,
    "scatter_add": _scatter,
    "scatter_nd": _scatter_nd,
    "arange": lambda place, count: place.xp.arange(count, dtype=place.native(np.dtype(np.int64)), device=place.device),
    "from_dims": lambda place, **attrs: place.constant(FROM_DIMS.reference(**attrs)),
    "bound_lengths": lambda place, lengths, **attrs: bad_as_full(lengths, **attrs),
    # A shape or a branch depends on the data of these, which therefore must be on the host.
    "reshape_dynamic": lambda place, x, shape, allowzero, sizes: reshape(x, shape, allowzero=allowzero),
    "size_carrier": lambda place, size: place.constant(SIZE_CARRIER(as_host_array(size))),
    "sum_to_shape": _sum_to_shape,
    "cond": _cond,
    "scan": lambda place, *operands, **attrs: scan_by_replay(*operands, **attrs),
    "loop": lambda place, *operands, **attrs: loop_by_replay(*operands, **attrs),
    "while_loop": lambda place, *operands, **attrs: while_by_replay(*operands, **attrs),
}
