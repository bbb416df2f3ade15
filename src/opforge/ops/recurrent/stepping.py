"""A recurrence as a scan, with our rules for lengths and resets.

It runs on any array library and is differentiable to any order.
"""

from collections.abc import Callable, Sequence
from typing import Any

from opforge import ops
from opforge.core.dims import Size
from opforge.core.kinds import dtype_of
from opforge.core.replay import replay
from opforge.core.types import Tensor, known_shape
from opforge.ops.gathering import beside
from opforge.ops.lengths import bounded_lengths, spoiled_with_gradient, unchecked_bad_rows
from opforge.ops.operands import scalar
from opforge.ops.recurrent.cell import Cell, States
from opforge.ops.recurrent.signature import Named, direction_count

# `step(inputs, states)` gives `y` and the next states. `inputs` holds one step of each sequence.
FlatStep = Callable[[Sequence[Tensor], States], tuple[Tensor, Sequence[Tensor]]]
# As `ops.loops.run_scan`.
Loop = Callable[[Any, Sequence[Tensor], Sequence[Tensor], bool], tuple[Sequence[Tensor], Sequence[Tensor]]]


class Batch:
    """A padded batch, time-major, whose padding has been replaced.

    A step runs on padded rows too, and its result is dropped. A NaN made there would still reach the weights'
    gradients. Zeros are harmless in the built-in cells, but another may divide by them: with `borrowing`, padded rows
    compute on copies of the longest row.
    """

    def __init__(self, op: str, operands: Named, seq_axis: int, *, borrowing: bool) -> None:
        x, self.seq_axis = ops.moveaxis(operands["x"], seq_axis, 0), seq_axis
        self.steps, self.rows = known_shape(op, x)[:2]
        self.real = self.lender = self.resets = self.bad = None
        if "lengths" in operands:
            lengths = bounded_lengths(op, operands["lengths"], self.steps, x)
            self.bad = unchecked_bad_rows(operands["lengths"], self.steps)
            self.real = ops.less(ops.expand_dims(ops.arange(self.steps, like=x), 1), lengths)
            if borrowing:
                self.lender = ops.logical_and(is_longest(lengths, self.rows, x), ops.greater(lengths, 0))
        if "resets" in operands:
            self.resets = ops.moveaxis(beside(operands["resets"], x), seq_axis, 0)
            self.resets = self.resets if self.real is None else ops.logical_and(self.resets, self.real)
        self.x = self.filled(x)

    def filled(self, x: Tensor) -> Tensor:
        """A time-major sequence with its padding replaced."""
        if self.real is None:
            return x
        first = ops.sum(ops.slice(x, 0, 1), 0, dtype=dtype_of(x)) if self._borrows(x) else None
        return select(self.real, x, self._filler(first))

    def run(
        self, step: FlatStep, sequences: Sequence[Tensor], states: States, backwards: bool, loop: Loop | None = None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """`y`, in the caller's layout, and the final states. `loop` takes the place of `ops.scan`."""

        def with_one_output(inputs: Sequence[Tensor], states: States) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            y, new = step(inputs, states)
            return [y], new

        (y,), finals = self.run_many(with_one_output, sequences, states, backwards, loop)
        return y, finals

    def run_many(
        self, step: FlatStep, sequences: Sequence[Tensor], states: States, backwards: bool, loop: Loop | None = None
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """`run` for a step that gives a sequence of outputs."""
        marks = self.resets
        if marks is not None and backwards:
            marks = ops.slice(ops.pad(marks, [(0, 1), (0, 0)]), 1, None)
        masks = [mask for mask in (self.real, marks) if mask is not None]
        inputs = [*sequences, *masks]

        def masked(states: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[States, list[Tensor]]:
            real, given = inputs[len(sequences)] if self.real is not None else None, tuple(states)
            if marks is not None:
                given = tuple([select(ops.logical_not(inputs[-1]), state, None) for state in given])
            if real is not None:
                given = tuple([select(real, state, self._filler(state)) for state in given])
            ys, new = step(inputs[: len(sequences)], given)
            if real is None:
                return tuple(new), list(ys)
            kept = tuple([select(real, a, b) for a, b in zip(new, states, strict=True)])
            return kept, [select(real, y, None) for y in ys]

        # Without rows, one step shows the types and keeps the results attached to their gradients.
        no_rows = type(self.rows) is int and type(self.steps) is int and self.rows == 0 < self.steps
        inputs = [ops.slice(sequence, 0, 1) for sequence in inputs] if no_rows else inputs
        if loop is not None and self.steps != 0:
            finals, ys = loop(masked, states, inputs, backwards)
        else:
            finals, ys = ops.scan(masked, states, inputs, reverse=backwards)
        ys = [ops.reshape(y, (self.steps, *y.shape[1:]), allowzero=True) if no_rows else y for y in ys]
        finals = [spoiled_with_gradient(final, self.bad, 0) for final in finals]
        return [ops.moveaxis(spoiled_with_gradient(y, self.bad, 1), 0, self.seq_axis) for y in ys], finals

    def _borrows(self, x: Tensor) -> bool:
        return self.lender is not None and dtype_of(x).kind != "b"

    def _filler(self, rows: Tensor | None) -> Tensor | None:
        """The lender's row. It is found by a sum, since there may be no row to take."""
        if rows is None or not self._borrows(rows):
            return None
        return ops.sum(select(self.lender, rows, None), 0, keepdims=True, dtype=dtype_of(rows))


def by_steps(op: str, cell: Cell, operands: Named, *, seq_axis: int, reverse: bool, borrowing: bool) -> States:
    """The results of a layer: `y`, then the final states."""
    batch, (before_loop, rest) = Batch(op, operands, seq_axis % 3, borrowing=borrowing), cell.halves
    x, results = batch.x, []
    for d in range(direction_count(op, operands[cell.weights[0] if cell.weights else cell.states[0]])):
        weights = [ops.gather(operands[name], d) for name in cell.weights]
        states = tuple([ops.gather(operands[name], d) for name in cell.states])
        flat = ops.reshape(x, (batch.steps * batch.rows, x.shape[2]), allowzero=True)
        products = [
            ops.reshape(product, (batch.steps, batch.rows, *product.shape[1:]), allowzero=True)
            for product in replay(before_loop, [flat, *states, *weights])
        ]

        def step(inputs: Sequence[Tensor], states: States, weights: Any = weights) -> tuple[Tensor, Sequence[Tensor]]:
            y, *new = replay(rest, [inputs[0], *states, *weights, *inputs[1:]])
            return y, new

        y, finals = batch.run(step, [x, *products], states, reverse or d == 1)
        results.append([y, *finals])
    outputs, *finals = zip(*results, strict=True)
    return ops.concat(outputs, -1), *map(ops.stack, finals)


def is_longest(lengths: Tensor, rows: Size, like: Tensor) -> Tensor:
    """Marks the first of the longest rows. There may be no rows."""
    return ops.equal(ops.arange(rows, like=like), ops.argmax(ops.pad(lengths, [(0, 1)]), 0))


def select(mask: Tensor, chosen: Tensor, other: Tensor | None) -> Tensor:
    """`where` for a mask over the leading axes. None stands for zeros."""
    trailing = range(len(mask.shape), len(known_shape("recurrent", chosen)))
    other = scalar("recurrent", 0, dtype_of(chosen), chosen) if other is None else other
    return ops.where(ops.expand_dims(mask, trailing) if trailing else mask, chosen, other)
