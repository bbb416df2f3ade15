"""Work across the rows that feeds no row's state moves into a second loop, so that the first can be cut into rows.

   for x in xs: { h = f(h, x);  loss = loss + mean(h * h) }
-> for x in xs: { h = f(h, x);  part = mean(h * h, 1) };   for part in parts: { loss = loss + mean(part) }
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from opforge.compiler.analysis.axes import quotient
from opforge.core.dispatch import apply
from opforge.core.graph import Node, Value
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import rebuild, replay
from opforge.core.subgraphs import descendants, nodes_for, part
from opforge.core.types import Tensor
from opforge.ops.loops import LoopBody, time_loop
from opforge.ops.loops.bodies import usual_bytes
from opforge.ops.reshape import with_shape

_REDUCTIONS = ("max", "mean", "min", "prod", "sum")
# For these, reducing one axis after another gives the same gradient as reducing all at once, even at ties.
_SEPARABLE = ("mean", "sum")


class Sunk(NamedTuple):
    """The two loops. Each takes all operands, and passes the other's states through unchanged.

    `late` marks the results that come from the second loop. The first loop's last outputs are further sequences of the
    second.
    """

    first: LoopBody
    second: LoopBody
    late: tuple[bool, ...]

    def run(self, operands: Sequence[Tensor], axes: Sequence[int], reverse: bool) -> list[Tensor]:
        first, passed = self.first, self.second.sequences - self.first.sequences
        states, sequences, constants = first.grouped(operands)
        own, late = axes[: first.sequences], self.late[first.states :]
        early_axes, late_axes = (
            [a for a, f in zip(axes[len(own) :], late, strict=True) if f is k] for k in (False, True)
        )
        early = time_loop(first, operands, axes=[*own, *early_axes, *[0] * passed], reverse=reverse)
        later = time_loop(
            self.second,
            [*states, *sequences, *early[len(early) - passed :], *constants],
            axes=[*own, *[0] * passed, *late_axes],
            reverse=reverse,
        )
        finals = [b if is_late else a for a, b, is_late in zip(early[: first.states], later, self.late, strict=False)]
        ys = iter(early[first.states :]), iter(later[first.states :])
        return [*finals, *[next(ys[is_late]) for is_late in late]]


@functools.lru_cache(maxsize=256)
def sunk(body: LoopBody) -> Sunk | None:
    """The body as two loops, or None where no reduction crosses the rows, or one feeds the largest state."""
    largest = max(range(body.states), key=lambda i: usual_bytes([body.graph.inputs[i]]), default=None)
    if largest is None or not (shape := body.graph.inputs[largest].shape) or shape[0] == 1:
        return None

    def crosses(op: Operator, x: Value, attrs: Attrs) -> bool:
        if op.key not in _REDUCTIONS or not x.shape or quotient(x.shape[0], shape[0]) is None:
            return False
        return attrs["axes"] is None or 0 in [axis % len(x.shape) for axis in attrs["axes"]]

    def rows_last(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
        if op.key not in _SEPARABLE or not crosses(op, x := inputs[0], attrs):
            return apply(op, inputs, attrs)
        rank = len(x.shape or ())
        others = tuple([axis for axis in attrs["axes"] or range(rank) if axis % rank])
        total = op(op(x, axes=others, keepdims=True) if others else x, axes=(0,), keepdims=True)
        return with_shape(total, op.output_types([x.type], attrs)[0].shape or ())

    def is_crossing(node: Node) -> bool:
        return bool(node.inputs) and crosses(node.operator, node.inputs[0], node.attrs)

    if not any(map(is_crossing, body.graph.nodes)):
        return None
    graph = rebuild(body.graph, rows_last)
    states, slices, _ = body.grouped(graph.inputs)
    varying, count = descendants(graph, [*states, *slices]), -1
    late = {node.outputs[0] for node in graph.nodes if is_crossing(node) and node.outputs[0] in varying}
    while count < (count := len(late)):
        late = descendants(graph, [*late, *[x for x, y in zip(states, graph.outputs, strict=False) if y in late]])
    if not late or states[largest] in late:
        return None

    flags, sequences = tuple([y in late for y in graph.outputs]), set(slices)
    read = [x for node in nodes_for(graph, graph.outputs) if node.outputs[0] in late for x in node.inputs]
    passed = list(dict.fromkeys(x for x in read if x in varying and x not in late and x not in sequences))

    def loop(is_late: bool, given: Sequence[Value], further: Sequence[Value]) -> LoopBody:
        own = part(
            graph, given, [*[y for y, flag in zip(graph.outputs, flags, strict=True) if flag is is_late], *further]
        )

        def step(states: Sequence[Tensor], xs: Sequence[Tensor], constants: Sequence[Tensor]) -> list[Tensor]:
            results = iter(replay(own, [*states, *xs[: len(slices)], *constants, *xs[len(slices) :]]))
            return [
                *[next(results) if flag is is_late else x for x, flag in zip(states, flags, strict=False)],
                *results,
            ]

        types = [[x.type for x in group] for group in body.grouped(graph.inputs)]
        return LoopBody.trace(step, types[0], [*types[1], *[x.type for x in given]], types[2])

    return Sunk(loop(False, (), passed), loop(True, passed, ()), flags)
