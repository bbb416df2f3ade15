"""Recurrent layers built from other operators, for backends and libraries that lack ours."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core.dims import Dim
from opforge.core.dispatch import constant
from opforge.core.errors import ShapeError
from opforge.core.kinds import dtype_of
from opforge.core.types import Tensor, known_shape
from opforge.ops.lengths import bounded_lengths
from opforge.ops.recurrent.cells import Cell, affine
from opforge.ops.recurrent.signature import Operands, direction_count

# Far beyond any real pre-activation, and far below float32's limit, so that it saturates a gate exactly.
_SATURATING = 1e20


def from_one_way_layers(
    cell: Cell, operands: Operands, one_way: Callable[[Operands], Sequence[Tensor]], *, seq_axis: int, reverse: bool
) -> tuple[Tensor, ...]:
    """A layer from forward, single-direction layers, `reverse_sequence` and a mask.

    `one_way` is given operands with D = 1 and finite padding. It may use or ignore their lengths: only its outputs at
    real steps, and the cell state of non-empty rows, are read.
    """
    x, lengths = operands.x, operands.lengths
    seq_axis %= 3
    real = None
    if lengths is not None:
        lengths = bounded_lengths(cell.name, lengths, known_shape(cell.name, x)[seq_axis], x)
        real = _real_steps(x, lengths, seq_axis)
        x = ops.where(real, x, 0)

    def flipped(sequence: Tensor) -> Tensor:
        if lengths is None:
            return ops.reverse(sequence, seq_axis)
        return ops.reverse_sequence(sequence, lengths, seq_axis=seq_axis, batch_axis=1 - seq_axis)

    results = []
    for d in range(direction_count(cell.name, operands.w_hh)):
        backwards = reverse or d == 1
        own = [None if operand is None else ops.slice(operand, d, d + 1) for operand in operands[2:]]
        layer = Operands(flipped(x) if backwards else x, lengths, *own)
        y, *states = one_way(layer) if real is None else _with_lengths(cell, layer, real, one_way, seq_axis)
        results.append([flipped(y) if backwards else y, *states])
    y, *states = (
        parts[0] if len(parts) == 1 else ops.concat(parts, 0 if position else -1)
        for position, parts in enumerate(zip(*results, strict=True))
    )
    return (y if real is None else ops.where(real, y, 0)), *states


def with_freezing_column(w_ih: Tensor) -> Tensor:
    """An LSTM's input weights for one more feature, which is 1 at padded steps and 0 at real ones.

    A layer that ignores lengths returns the cell state only for step T. This feature shuts the input gate and opens the
    forget gate, which freezes that state at the row's end.
    """
    directions, width, _ = w_ih.shape
    gates = constant(np.array([[-_SATURATING], [_SATURATING], [0], [0]], dtype_of(w_ih)), w_ih)
    column = ops.reshape(ops.broadcast_to(gates, (directions, 4, width // 4)), (directions, width, 1), allowzero=True)
    return ops.concat([w_ih, column], -1)


def _real_steps(x: Tensor, lengths: Tensor, seq_axis: int) -> Tensor:
    """A mask that broadcasts against `x`."""
    step = ops.expand_dims(ops.arange(x.shape[seq_axis], like=x), (1 - seq_axis, 2))
    return step < ops.expand_dims(lengths, (seq_axis, 2))


def _with_lengths(
    cell: Cell, layer: Operands, real: Tensor, one_way: Callable[[Operands], Sequence[Tensor]], seq_axis: int
) -> list[Tensor]:
    x, lengths, dtype = layer.x, layer.lengths, dtype_of(layer.x)
    rows, steps, hidden = x.shape[1 - seq_axis], x.shape[seq_axis], layer.w_hh.shape[2]
    filled = ops.expand_dims(lengths > 0, (0, 2))
    initial = {name: getattr(layer, name) for name in cell.states}
    # The state of an empty row is padding too: NaN in it must not reach the weights' gradients.
    layer = layer._replace(**{name: ops.where(filled, s, 0) for name, s in initial.items() if s is not None})
    if len(cell.states) > 1:
        padding = ops.astype(ops.logical_not(real), dtype)
        layer = layer._replace(x=ops.concat([x, padding], -1), w_ih=with_freezing_column(layer.w_ih))
    y, _, *others = one_way(layer)
    row, last = ops.arange(rows, like=x), ops.maximum(lengths - 1, 0)
    flat = ops.reshape(y, (rows * steps, hidden), allowzero=True)
    position = row * steps + last if seq_axis else last * rows + row
    if isinstance(steps, Dim) or steps == 0:
        flat = ops.pad(flat, ((0, 1), (0, 0)))
        position = ops.where(lengths > 0, position, 0)
    finals = [ops.expand_dims(ops.take(flat, position, axis=0), 0), *others]
    return [y, *(ops.where(filled, f, 0 if s is None else s) for f, s in zip(finals, initial.values(), strict=True))]


def _python_loop(
    step: Callable[..., Any], states: Any, sequences: Sequence[Tensor], backwards: bool
) -> tuple[Any, Any]:
    if isinstance(sequences[0].shape[0], Dim):
        raise ShapeError("a recurrent layer can be unrolled only over a known number of steps")
    slices = list(zip(*(ops.unstack(sequence) for sequence in sequences), strict=True))
    outputs = []
    for inputs in reversed(slices) if backwards else slices:
        states, output = step(states, inputs)
        outputs.append(output)
    if not outputs:
        return states, ops.zeros((0, *states[0].shape), dtype=dtype_of(states[0]), like=states[0])
    return states, ops.stack(outputs[::-1] if backwards else outputs)


def step_by_step(
    cell: Cell,
    operands: Operands,
    *,
    seq_axis: int,
    reverse: bool,
    scan: Callable[..., tuple[Any, Any]] = _python_loop,
    **options: bool,
) -> tuple[Tensor, ...]:
    """A layer from primitives alone, so it runs on any array library and is differentiable to any order.

    `scan(step, states, sequences, backwards)` has the meaning of `jax.lax.scan`.
    """
    x = ops.moveaxis(operands.x, seq_axis, 0)
    (steps, rows, _), hidden = x.shape, operands.w_hh.shape[2]
    masks = []
    if operands.lengths is not None:
        masks.append(_real_steps(x, bounded_lengths(cell.name, operands.lengths, steps, x), 0))
        x = ops.where(masks[0], x, 0)
    results = []
    for d in range(direction_count(cell.name, operands.w_hh)):
        own = Operands(x, None, *(None if operand is None else ops.gather(operand, d) for operand in operands[2:]))

        def step(states: Sequence[Tensor], inputs: Sequence[Tensor], own: Operands = own) -> tuple[Any, Tensor]:
            if len(inputs) == 1:
                new = cell.step(inputs[0], states, own.w_hh, own.b_hh, **options)
                return new, new[0]
            projected, real = inputs
            new = cell.step(projected, [ops.where(real, state, 0) for state in states], own.w_hh, own.b_hh, **options)
            return tuple([ops.where(real, a, b) for a, b in zip(new, states, strict=True)]), ops.where(real, new[0], 0)

        zeros = ops.zeros((rows, hidden), dtype=dtype_of(x), like=x)
        initial = tuple([zeros if getattr(own, name) is None else getattr(own, name) for name in cell.states])
        states, y = scan(step, initial, (affine(x, own.w_ih, own.b_ih), *masks), reverse or d == 1)
        results.append([y, *states])
    outputs, *finals = zip(*results, strict=True)
    return ops.moveaxis(ops.concat(outputs, -1), 0, seq_axis), *(ops.stack(parts) for parts in finals)
