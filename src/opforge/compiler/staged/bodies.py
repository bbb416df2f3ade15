"""A loop's body as a cell, where its values are flat rows. Its sequences, side by side, are the layer's `x`."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from opforge import ops
from opforge.compiler.staged.hoisting import Hoisted, hoist
from opforge.compiler.staged.program import is_unwieldy
from opforge.core.graph import Value
from opforge.core.replay import replay
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType, known_shape
from opforge.ops.loops import LoopBody
from opforge.ops.recurrent.custom import run_cell
from opforge.transforms.refusals import Unfusable


class Staged(NamedTuple):
    body: LoopBody
    hoisted: Hoisted

    def run(
        self, operands: Sequence[Tensor], axes: Sequence[int], reverse: bool, lengths: Tensor, resets: Tensor
    ) -> list[Tensor]:
        """As `run_loop`."""
        body, cell = self.body, self.hoisted.cell
        states, sequences, constants = body.grouped(operands)
        # Each axis of the layer's results is then where the caller wants it, with no copy.
        seq_axis = int(axes[-1] % 3 == 1)
        xs = [ops.moveaxis(x, axis, seq_axis) for x, axis in zip(sequences, axes, strict=False)]
        x, *weights = self.hoisted.operands(ops.concat(xs, 2) if len(xs) > 1 else xs[0], constants, seq_axis)
        marks = {"lengths": lengths, "resets": None if resets is None else ops.moveaxis(resets, 0, seq_axis)}
        named = {name: mark for name, mark in marks.items() if mark is not None}
        named |= zip((*cell.states, *cell.weights), map(ops.expand_dims, (*states, *weights)), strict=True)
        y, *finals = run_cell(cell, {"x": x, **named}, seq_axis=seq_axis, reverse=reverse)
        widths = list(map(_width, body.graph.outputs[body.states :]))
        ys = ops.split(y, widths, 2) if len(widths) > 1 else [y][: len(widths)]
        ys = [ops.moveaxis(own, seq_axis, axis) for own, axis in zip(ys, axes[body.sequences :], strict=True)]
        return [
            *[ops.copy(ops.squeeze(final, 0)) for final in finals],
            *[own if own is y else ops.copy(own) for own in ys],
        ]


@functools.lru_cache(maxsize=256)
def staged(body: LoopBody) -> Staged | None:
    """None for a body that is no cell."""
    graph = body.graph
    states, slices, constants = body.grouped(graph.inputs)
    flat = [*states, *slices, *graph.outputs]
    if not states or any(x.ndim != 2 or not isinstance(_width(x), int) for x in flat):
        return None
    if len({(x.dtype, known_shape("scan", x)[0]) for x in flat}) > 1 or states[0].dtype.kind != "f":
        return None
    with Trace() as trace:
        widths, (rows, _) = list(map(_width, slices)), known_shape("scan", states[0])
        x = trace.input("x", TensorType(states[0].dtype, (rows, sum(widths))))
        given, weights = (
            [trace.input(f"{own.name} of a body", own.type) for own in group] for group in (states, constants)
        )
        results = replay(graph, [*given, *(ops.split(x, widths, 1) if len(widths) > 1 else [x]), *weights])
        ys = results[len(states) :] or results[:1]
        step = trace.finish([ops.concat(ys, 1) if len(ys) > 1 else ys[0], *results[: len(states)]])
    try:
        hoisted = hoist(step, len(states))
    except Unfusable:
        return None
    return None if is_unwieldy(hoisted.cell) else Staged(body, hoisted)


def _width(value: Value) -> int:
    return known_shape("scan", value)[1]  # type: ignore[return-value]
