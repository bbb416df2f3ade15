"""Operators as JAX's own operations: the array API's table, with what JAX does better or adds."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from opforge.arrays.places import Place
from opforge.arrays.primitives import PRIMITIVES, Primitive
from opforge.core.kinds import type_of
from opforge.core.operator import Attrs
from opforge.core.types import Tensor, replace_axis
from opforge.ops.recurrent.composed import step_by_step
from opforge.ops.recurrent.layers import GRU, LSTM, Given, Layer
from opforge.ops.recurrent.signature import Operands


def _take(place: Place, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    if not x.shape[axis]:
        # JAX 0.10 drops all but one axis of the indices here.
        return jnp.zeros_like(x, shape=replace_axis(x.shape, axis, *indices.shape))
    return jnp.take(x, _wide(indices), axis)


def _scatter_add(place: Place, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int) -> Tensor:
    return x.at[(*[slice(None)] * (axis % x.ndim), _wide(indices))].add(updates)


def _wide(indices: Tensor) -> Tensor:
    """JAX adds the axis's size to a negative index in the index's own type."""
    return indices if indices.dtype.itemsize >= 4 else indices.astype(jnp.int32)


def _conv(place: Place, x: Tensor, w: Tensor, bias: Tensor = None, **attrs: Any) -> Tensor:
    y = lax.conv_general_dilated(
        x, w, attrs["strides"], attrs["pads"], rhs_dilation=attrs["dilations"], feature_group_count=attrs["groups"]
    )
    return y if bias is None else y + jnp.expand_dims(bias, (0, *range(2, y.ndim)))


def _scan(step: Callable[..., Any], states: Any, sequences: Sequence[Tensor], backwards: bool) -> tuple[Any, Any]:
    # Under `shard_map` the carry must vary over the same mesh axes going in as coming out, and zeros vary over none.
    one_step = [lax.full_like(sequence, 0, shape=sequence.shape[1:]) for sequence in sequences]
    states = tuple(map(jnp.add, states, map(jnp.zeros_like, step(states, one_step)[0])))
    return lax.scan(step, states, sequences, reverse=backwards)


def _recurrent(layer: Layer) -> dict[str, Primitive]:
    def forward(place: Place, *inputs: Tensor, given: Given, **attrs: Any) -> tuple[Tensor, ...]:
        return step_by_step(layer.cell, Operands.of(inputs, given), scan=_scan, **attrs)

    def training(place: Place, *inputs: Tensor, padded: bool = False, **attrs: Any) -> tuple[Tensor, ...]:
        """Only the CPU kernels fill a reserve; `backward` below does without."""
        size = _reserve_size(layer, inputs, attrs) if padded else 0
        return *forward(place, *inputs, **attrs), jnp.zeros(size, inputs[0].dtype)

    def backward(place: Place, *inputs: Tensor, given: Given, **attrs: Any) -> tuple[Tensor, ...]:
        _, pullback = jax.vjp(lambda *operands: forward(place, *operands, given=given, **attrs), *inputs[: len(given)])
        gradients = pullback(inputs[len(given) + 1 :])
        return tuple([gradient for name, gradient in zip(given, gradients, strict=True) if name != "lengths"])

    return {layer.forward.name: forward, layer.training.name: training, layer.backward.name: backward}


def _reserve_size(layer: Layer, inputs: Sequence[Tensor], attrs: Attrs) -> Any:
    return layer.training.output_types([type_of(x) for x in inputs], {**attrs, "padded": True})[-1].shape


TABLE: dict[str, Primitive] = {
    **PRIMITIVES,
    **_recurrent(GRU),
    **_recurrent(LSTM),
    "identity": lambda place, x: jnp.copy(x),
    "reverse": lambda place, x, axes: jnp.flip(x, axes),
    "pad": lambda place, x, value, widths: lax.pad(x, value, [(before, after, 0) for before, after in widths]),
    "sigmoid": lambda place, x: lax.logistic(x),
    "erf": lambda place, x: lax.erf(x),
    "take": _take,
    "scatter_add": _scatter_add,
    "conv": _conv,
}
