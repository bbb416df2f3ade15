"""`vmap` over a kernel: as one larger call where the operator has an axis to spare, else as a loop."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from opforge.arrays.jax import host
from opforge.arrays.jax.calls import OperatorCall
from opforge.arrays.jax.linear import Tensors
from opforge.arrays.jax.per_example import gradients_by_example
from opforge.core.operator import Attrs
from opforge.core.types import Tensor, TensorType
from opforge.ops.cross import CROSS, axis_from_end
from opforge.ops.recurrent.layer import LayerOperator
from opforge.ops.recurrent.signature import MARKS, named
from opforge.ops.reverse import REVERSE
from opforge.ops.reverse_sequence import REVERSE_SEQUENCE

# Takes a call and its inputs.
Run = Callable[..., Tensors]
Axes = Sequence[int | None]


def run_mapped(call: OperatorCall, inputs: Tensors, axes: Axes, run: Run, for_weights: bool) -> tuple[Tensors, Axes]:
    """The results, and the mapped axis of each. `axes` are those of the inputs."""
    size = next(x.shape[axis] for x, axis in zip(inputs, axes, strict=True) if axis is not None)
    mapped = [axis is not None for axis in axes]
    inputs = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(inputs, axes, strict=True)]
    examples = _Examples(inputs, mapped, size)
    if isinstance(call.op, LayerOperator) and _shares_weights(call.attrs, mapped):
        return _merged_layer(call.op, call, examples, run, for_weights)
    merged = _MERGED.get(call.op)
    results = _one_by_one(call, examples, run) if merged is None else merged(call.attrs, examples, run)
    return results, [0] * len(results)


def row_axes(attrs: Attrs) -> dict[str, int]:
    """The axis of rows in each of a layer's operands that has one. The others are its weights."""
    states, rows = attrs["cell"].states if "cell" in attrs else ("h0", "c0"), 1 - attrs["seq_axis"]
    return {"x": rows, "lengths": 0, "resets": rows, **dict.fromkeys(states, 1)}


def layer_attrs(call: OperatorCall) -> Attrs:
    """The attributes that a layer's three operators share."""
    return {name: attr for name, attr in call.attrs.items() if name != "padded"}


class _Examples:
    """Inputs whose mapped axis, where they have one, is the first."""

    def __init__(self, inputs: Tensors, mapped: Sequence[bool], size: Any) -> None:
        self.inputs, self.mapped, self.size = inputs, mapped, size
        self.shapes = [jnp.shape(x)[is_mapped:] for x, is_mapped in zip(inputs, mapped, strict=True)]

    def stacked(self, position: int) -> Tensor:
        return jnp.broadcast_to(self.inputs[position], (self.size, *self.shapes[position]))

    def as_rows(self, position: int, axis: int) -> Tensor:
        """An input with the examples' rows one after another along `axis`."""
        shape = self.shapes[position]
        merged = (*shape[:axis], self.size * shape[axis], *shape[axis + 1 :])
        return jnp.moveaxis(self.stacked(position), 0, axis).reshape(merged)

    def from_rows(self, y: Tensor, axis: int, rows: Any) -> Tensor:
        """Undoes `as_rows`, but leaves the examples at `axis`."""
        return y.reshape(*y.shape[:axis], self.size, rows, *y.shape[axis + 1 :])


def _one_by_one(call: OperatorCall, examples: _Examples, run: Run) -> Tensors:
    pairs = list(zip(examples.inputs, examples.mapped, strict=True))

    def one(slices: Tensors) -> Tensors:
        found = iter(slices)
        return list(run(call, *[next(found) if is_mapped else x for x, is_mapped in pairs]))

    results: Tensors = lax.map(one, [x for x, is_mapped in pairs if is_mapped])
    return results


def _shares_weights(attrs: Attrs, mapped: Sequence[bool]) -> bool:
    rows = row_axes(attrs)
    return all(name in rows for name, is_mapped in zip(attrs["given"], mapped, strict=False) if is_mapped)


def _merged_layer(
    op: LayerOperator, call: OperatorCall, examples: _Examples, run: Run, for_weights: bool
) -> tuple[Tensors, Axes]:
    """Saved values cannot be cut into examples or joined. Given blank ones, the backward pass computes its own."""
    attrs = layer_attrs(call)
    given, axes = attrs["given"], row_axes(attrs)
    rows, dtype = examples.shapes[0][axes["x"]], examples.inputs[0].dtype
    operands = [examples.as_rows(p, axes[name]) if name in axes else examples.inputs[p] for p, name in enumerate(given)]
    results: Tensors
    result_axes: Axes
    if op.role == "backward":
        first, *others = range(len(given) + 1, len(examples.inputs))
        cotangents = [examples.as_rows(first, axes["x"]), *[examples.as_rows(position, 1) for position in others]]
        names = [name for name in given if name not in MARKS]
        if for_weights and 0 not in operands[0].shape[:2]:
            found = gradients_by_example(op.layer, named(operands, given), cotangents, attrs, examples.size)
            results = [examples.from_rows(found[n], axes[n], rows) if n in axes else found[n] for n in names]
            return results, [axes.get(name, 0) for name in names]
        # Without steps, every example's weights have the same gradient, 0.
        results = run(call, *operands, jnp.zeros(0, dtype), *cotangents)
        result_axes = [axes.get(name) for name in names]
    else:
        results = run(OperatorCall(op.layer.forward, attrs), *operands)
        result_axes = [axes["x"], *[1] * (len(results) - 1)]
    pairs = zip(results, result_axes, strict=True)
    results = [y if axis is None else examples.from_rows(y, axis, rows) for y, axis in pairs]
    if op.role != "training":
        return results, result_axes
    example = [TensorType(x.dtype, s) for s, x in zip(examples.shapes, examples.inputs, strict=True)]
    blank = jnp.zeros_like(results[0], shape=host.result_types(call, example)[-1].shape)
    return [*results, blank], [*result_axes, None]


def _reverse(attrs: Attrs, examples: _Examples, run: Run) -> Tensors:
    axes = tuple([axis % len(examples.shapes[0]) + 1 for axis in attrs["axes"]])
    return run(OperatorCall(REVERSE, {"axes": axes}), *examples.inputs)


def _reverse_sequence(attrs: Attrs, examples: _Examples, run: Run) -> Tensors:
    shape = examples.shapes[0]
    seq_axis, batch_axis = attrs["seq_axis"] % len(shape), attrs["batch_axis"] % len(shape)
    if not examples.mapped[1]:
        return run(
            OperatorCall(REVERSE_SEQUENCE, {"seq_axis": seq_axis + 1, "batch_axis": batch_axis + 1}), *examples.inputs
        )
    (y,) = run(OperatorCall(REVERSE_SEQUENCE, attrs), examples.as_rows(0, batch_axis), examples.as_rows(1, 0))
    return [jnp.moveaxis(examples.from_rows(y, batch_axis, shape[batch_axis]), batch_axis, 0)]


def _cross(attrs: Attrs, examples: _Examples, run: Run) -> Tensors:
    a, b = examples.shapes
    rank = max(len(a), len(b))
    operands = [
        jnp.expand_dims(x, range(1, 1 + rank - len(shape))) if is_mapped else x
        for x, shape, is_mapped in zip(examples.inputs, examples.shapes, examples.mapped, strict=True)
    ]
    return run(OperatorCall(CROSS, {"axis": axis_from_end(a, b, attrs["axis"])}), *operands)


_MERGED = {REVERSE: _reverse, REVERSE_SEQUENCE: _reverse_sequence, CROSS: _cross}
