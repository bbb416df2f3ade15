"""Operators as JAX's own operations: the array API's table, with what JAX does better or adds."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from opforge.arrays.jax.control import CONTROL
from opforge.arrays.places import Place
from opforge.arrays.primitives import PRIMITIVES, Primitive
from opforge.core.dims import holds_jax_size
from opforge.core.dtypes import DType
from opforge.core.types import Tensor, replace_axis
from opforge.ops.gathering import flatten_coordinates
from opforge.ops.operands import widened_tensor
from opforge.ops.slicing import slice_span


def _take(place: Place, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    if not x.shape[axis]:
        # JAX 0.10 drops all but one axis of the indices here.
        return jnp.zeros_like(x, shape=replace_axis(x.shape, axis, *indices.shape))
    return jnp.take(x, _wide(indices), axis)


def _scatter_add(place: Place, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int) -> Tensor:
    # A bfloat16 total of ones would stop growing at 256.
    places = (*[slice(None)] * (axis % x.ndim), _wide(indices))
    return widened_tensor(x).at[places].add(widened_tensor(updates)).astype(x.dtype)


def _scatter_nd(place: Place, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if 0 in updates.shape:
        return jnp.copy(x)
    flat, positions = flatten_coordinates(x, indices)
    return flat.at[positions].set(updates).reshape(x.shape)


def _wide(indices: Tensor) -> Tensor:
    """JAX adds the axis's size to a negative index in the index's own type."""
    return indices if indices.dtype.itemsize >= 4 else indices.astype(jnp.int32)


def _slice(place: Place, x: Tensor, *, start: Any, stop: Any, step: int, axis: int) -> Tensor:
    if not holds_jax_size((x.shape[axis], start, stop)):
        return PRIMITIVES["slice"](place, x, start=start, stop=stop, step=step, axis=axis)
    span: tuple[Any, Any] = slice_span(x.shape[axis], start, stop, step)
    axis, (first, count) = axis % x.ndim, span
    if step == 1:
        return lax.dynamic_slice_in_dim(x, first, count, axis)
    return jnp.take(x, first + step * jnp.arange(count), axis)


def _from_dims(place: Place, *, sizes: tuple[Any, ...], shape: tuple[int, ...], dtype: DType) -> Tensor:
    if not holds_jax_size(sizes):
        return PRIMITIVES["from_dims"](place, sizes=sizes, shape=shape, dtype=dtype)
    return jnp.stack([jnp.asarray(size, place.stored(dtype)) for size in sizes]).reshape(shape)


def _conv(place: Place, x: Tensor, w: Tensor, bias: Tensor = None, **attrs: Any) -> Tensor:
    y = lax.conv_general_dilated(
        x, w, attrs["strides"], attrs["pads"], rhs_dilation=attrs["dilations"], feature_group_count=attrs["groups"]
    )
    return y if bias is None else y + jnp.expand_dims(bias, (0, *range(2, y.ndim)))


TABLE: dict[str, Primitive] = {
    **PRIMITIVES,
    **CONTROL,
    "identity": lambda place, x: jnp.copy(x),
    "stop_gradient": lambda place, x: lax.stop_gradient(jnp.copy(x)),
    "reverse": lambda place, x, axes: jnp.flip(x, axes),
    "pad": lambda place, x, value, widths: lax.pad(x, value, [(before, after, 0) for before, after in widths]),
    "sigmoid": lambda place, x: lax.logistic(x),
    "erf": lambda place, x: lax.erf(x),
    "slice": _slice,
    "from_dims": _from_dims,
    "take": _take,
    "scatter_add": _scatter_add,
    "scatter_nd": _scatter_nd,
    "conv": _conv,
}
