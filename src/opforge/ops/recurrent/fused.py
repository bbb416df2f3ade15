"""Our rules for a recurrent layer, around a runtime's fused node that keeps few of them.

OpenVINO ignores lengths on dynamic shapes, both runtimes zero the state of an empty row, and ONNX Runtime aborts the
process on an empty batch. So a node only ever runs forwards over a batch that is not empty, with the padding last.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.dims import Dim
from opforge.core.errors import ShapeError
from opforge.core.kinds import dtype_of
from opforge.core.types import Tensor, known_shape
from opforge.ops.lengths import bounded_lengths, spoiled_with_gradient, unchecked_bad_rows
from opforge.ops.recurrent.cells import BuiltIn
from opforge.ops.recurrent.signature import Operands, direction_count

# `fused(operands, direction)` takes x of [T, B, I], and gives y of [T, D, B, H] and the final states. `direction` is
# "forward", "reverse" or "bidirectional". It may ignore the lengths, which are at least 1.
Fused: TypeAlias = Callable[[Operands, str], Sequence[Tensor]]
Emptiness: TypeAlias = Callable[[Any], bool] | None
# Far beyond any real pre-activation, and within the dtype's range, so that it saturates a gate exactly.
SATURATING, SATURATING_FLOAT16 = 1e20, 3e4


def around_fused(
    cell: BuiltIn,
    operands: Operands,
    fused: Fused,
    *,
    seq_axis: int,
    reverse: bool,
    may_be_empty: Emptiness = None,
    bounded: bool = False,
) -> tuple[Tensor, ...]:
    """A layer's results. `may_be_empty` can rule out 0 for a symbolic size, which saves padding that axis.

    `bounded` says that the lengths come from `bounded_lengths`, and need no second check.
    """
    for operand in operands.present:
        known_shape(cell.name, operand)

    def shortfall(size: Any) -> Any:
        """What an axis lacks to hold one element. PyTorch's symbolic sizes are positive, as PyTorch assumes."""
        if not isinstance(size, int | Dim) or (may_be_empty is not None and not may_be_empty(size)):
            return 0
        return dims.maximum(1 - size, 0)

    seq_axis %= 3
    more_steps, more_rows = shortfall(operands.x.shape[seq_axis]), shortfall(operands.x.shape[1 - seq_axis])
    if operands.lengths is not None and not bounded:
        steps = operands.x.shape[seq_axis]
        operands = operands._replace(lengths=bounded_lengths(cell.name, operands.lengths, steps, operands.x))
    run = _full_rows if operands.lengths is None else _ragged_rows
    return run(cell, operands, fused, seq_axis, reverse, more_steps, more_rows)


def from_one_way_layers(
    cell: BuiltIn, operands: Operands, one_way: Callable[[Operands], Sequence[Tensor]], *, seq_axis: int, reverse: bool
) -> tuple[Tensor, ...]:
    """`around_fused` for a layer that runs only forwards, on full rows, and gives `y` of [T, B, H]."""

    def fused(layer: Operands, direction: str) -> Sequence[Tensor]:
        results = []
        for d, backwards in enumerate((False, True) if direction == "bidirectional" else (direction == "reverse",)):
            y, *finals = one_way(_direction(layer, d)._replace(x=ops.reverse(layer.x, 0) if backwards else layer.x))
            results.append([ops.reverse(y, 0) if backwards else y, *finals])
        outputs, *states = zip(*results, strict=True)
        return ops.stack(outputs, 1), *map(ops.concat, states)

    y, *finals = around_fused(cell, operands, fused, seq_axis=seq_axis, reverse=reverse)
    bad = None if operands.lengths is None else unchecked_bad_rows(operands.lengths, y.shape[seq_axis % 3])
    return spoiled_with_gradient(y, bad, 1 - seq_axis % 3), *[spoiled_with_gradient(final, bad, 1) for final in finals]


def _direction(layer: Operands, d: int) -> Operands:
    return Operands(
        layer.x, None, *[None if operand is None else ops.slice(operand, d, d + 1) for operand in layer[2:]]
    )


def _with_freezing_column(w_ih: Tensor, signs: Sequence[int]) -> Tensor:
    """Input weights for one more feature, which is 1 at padded steps and 0 at real ones.

    A node that ignores lengths returns a state that `y` does not show only for step T. This feature freezes that state
    at the row's end: in an LSTM it shuts the input gate and opens the forget gate.
    """
    directions, width, _ = w_ih.shape
    level = SATURATING_FLOAT16 if dtype_of(w_ih) == np.float16 else SATURATING
    gates = ops.expand_dims(
        ops.stack([ops.full((), sign * level, dtype=dtype_of(w_ih), like=w_ih) for sign in signs]), 1
    )
    column = ops.broadcast_to(gates, (directions, len(signs), width // len(signs)))
    return ops.concat([w_ih, ops.reshape(column, (directions, width, 1), allowzero=True)], -1)


def _extended(x: Tensor | None, *extra: Any) -> Tensor:
    return x if x is None or all(size == 0 for size in extra) else ops.pad(x, [(0, size) for size in extra])


def _cut(x: Tensor, axis: int, size: Any, extra: Any) -> Tensor:
    return x if extra == 0 else ops.slice(x, 0, size, axis=axis)


def _or_initial(cell: BuiltIn, operands: Operands, ran: Tensor, finals: Sequence[Tensor]) -> list[Tensor]:
    initial = [getattr(operands, name) for name in cell.states]
    return [ops.where(ran, new, 0 if old is None else old) for new, old in zip(finals, initial, strict=True)]


def _full_rows(
    cell: BuiltIn, operands: Operands, fused: Fused, seq_axis: int, reverse: bool, more_steps: Any, more_rows: Any
) -> tuple[Tensor, ...]:
    """Padding comes first and cutting last, so that a runtime can merge these transposes with those of its node."""
    x, hidden, directions = operands.x, operands.w_hh.shape[2], direction_count(cell.name, operands.w_hh)
    steps, rows = x.shape[seq_axis], x.shape[1 - seq_axis]
    padded = _extended(x, *((more_rows, more_steps) if seq_axis else (more_steps, more_rows)), 0)
    states = {name: _extended(getattr(operands, name), 0, more_rows, 0) for name in cell.states}
    direction = "bidirectional" if directions == 2 else "reverse" if reverse else "forward"
    y, *finals = fused(operands._replace(x=ops.moveaxis(padded, seq_axis, 0), **states), direction)
    y = ops.transpose(y, (2, 0, 1, 3) if seq_axis else (0, 2, 1, 3))
    y = ops.reshape(y, (*padded.shape[:2], directions * hidden), allowzero=True)
    finals = [_cut(final, 1, rows, more_rows) for final in finals]
    if more_steps != 0:
        finals = _or_initial(cell, operands, ops.from_dims(steps, like=x) > 0, finals)
    return _cut(_cut(y, seq_axis, steps, more_steps), 1 - seq_axis, rows, more_rows), *finals


def _ragged_rows(
    cell: BuiltIn, operands: Operands, fused: Fused, seq_axis: int, reverse: bool, more_steps: Any, more_rows: Any
) -> tuple[Tensor, ...]:
    """Each step is a row of a table whose row 0 is padding, so that one gather transposes, reverses and masks."""
    x, dtype = operands.x, dtype_of(operands.x)
    rows, steps, features = x.shape[1 - seq_axis], x.shape[seq_axis], x.shape[2]
    hidden, directions = operands.w_hh.shape[2], direction_count(cell.name, operands.w_hh)
    all_steps, all_rows = steps + more_steps, rows + more_rows
    lengths = _extended(operands.lengths, more_rows)

    def per_direction(*entries: int) -> Tensor:
        """Made from fills: copying an array to a card would wait for it, which a CUDA graph forbids."""
        return ops.expand_dims(ops.stack([ops.full((), entry, like=x) for entry in entries[:directions]]), (1, 2))

    step, row = ops.expand_dims(ops.arange(all_steps, like=x), 1), ops.arange(all_rows, like=x)
    # An integer mask, because OpenVINO selects through float32, which would round large positions.
    real = ops.clip(lengths - step, 0, 1)  # [T, B]
    last = lengths - 1
    # A reversal is its own inverse, so this maps a node's steps to ours and ours to the node's.
    source = step * per_direction(-1 if reverse else 1, -1) + last * per_direction(int(reverse), 1)  # [D, T, B]
    read = (source + (row * steps + 1) if seq_axis else source * rows + (row + 1)) * real

    table = ops.reshape(x, (rows * steps, features), allowzero=True)
    padding = ops.zeros((1, features), dtype=dtype, like=x)
    # The state of an empty row is padding too: NaN in it must not reach the weights' gradients.
    filled = ops.expand_dims(operands.lengths > 0, 1)
    states = {name: ops.where(filled, s, 0) for name in cell.states if (s := getattr(operands, name)) is not None}
    layer = operands._replace(
        lengths=ops.maximum(lengths, 1), **{name: _extended(state, 0, more_rows, 0) for name, state in states.items()}
    )
    if cell.freezing is not None:
        table, padding = _extended(table, 0, 1), ops.pad(padding, ((0, 0), (0, 1)), value=1)
        layer = layer._replace(w_ih=_with_freezing_column(layer.w_ih, cell.freezing))
    table = ops.concat([padding, table])
    results = []
    for d in range(directions):
        own = _direction(layer, d)._replace(x=ops.take(table, ops.gather(read, d), axis=0), lengths=layer.lengths)
        results.append(fused(own, "forward"))
    outputs, _, *cells = zip(*results, strict=True)

    flat = [ops.reshape(output, (all_steps * all_rows, hidden), allowzero=True) for output in outputs]
    table = ops.concat([ops.zeros((1, hidden), dtype=dtype, like=x), *flat])
    first = per_direction(0, 1) * all_steps  # The steps of the directions before this one.
    write = ((source + first) * all_rows + (row + 1)) * real
    # Transposed before it is cut, because OpenVINO mistranslates some transposes of an empty tensor.
    write = ops.transpose(write, (2, 1, 0) if seq_axis else (1, 2, 0))
    y = ops.take(table, _cut(_cut(write, seq_axis, steps, more_steps), 1 - seq_axis, rows, more_rows), axis=0)
    ends = ops.squeeze((ops.maximum(last, 0) + first) * all_rows + (row + 1), 1)
    finals = [ops.take(table, ends, axis=0), *map(ops.concat, cells)]
    finals = [_cut(final, 1, rows, more_rows) for final in finals]
    y = ops.reshape(y, (*x.shape[:2], directions * hidden), allowzero=True)
    return y, *_or_initial(cell, operands, filled, finals)


def hidden_size(operands: Operands) -> int:
    if isinstance(operands.w_hh.shape[2], Dim):
        raise ShapeError(f"the hidden size must be known, got {operands.w_hh.shape[2]}")
    return int(operands.w_hh.shape[2])


def reorder_gates(weights: Tensor, order: Sequence[int]) -> Tensor:
    """Weights or biases with their blocks along axis 1 in another order."""
    hidden = weights.shape[1] // len(order)
    return ops.concat([ops.slice(weights, gate * hidden, (gate + 1) * hidden, axis=1) for gate in order], 1)


def biases(operands: Operands) -> list[Tensor]:
    """`b_ih` and `b_hh`, with zeros for an absent one."""
    w_hh = operands.w_hh
    return [
        ops.zeros(tuple(w_hh.shape[:2]), dtype=dtype_of(w_hh), like=w_hh) if bias is None else bias
        for bias in (operands.b_ih, operands.b_hh)
    ]
