"""Keeping padded rows out of a step's statistics over the batch, where the step cannot simply be given fewer rows.

mean(h, axis=0)    becomes    sum(where(live, h, 0), axis=0) / sum(live)
"""

import math
from collections.abc import Sequence
from typing import Any

from opforge import ops
from opforge.compiler.staged.hoisting import expanded
from opforge.core import dims
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Node, Value
from opforge.core.kinds import dtype_of
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import replay
from opforge.core.subgraphs import descendants
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType

# What a padded row counts as.
_NEUTRAL = {"max": -math.inf, "mean": 0.0, "sum": 0.0}
# These name axes, but keep rows apart.
_MOVES = ("concat", "expand_dims", "squeeze", "transpose")


def crossings(graph: Graph, carries: int) -> list[Node]:
    """The nodes through which one row may affect another. The graph takes `x`, the states, then anything else."""
    rows, varying = _rows_of(graph), descendants(graph, graph.inputs[: 1 + carries])

    def row_axes(value: Value) -> list[int]:
        shape = value.shape or ()
        if isinstance(rows, int):
            return [0] * (shape[:1] == (rows,))
        return [axis for axis, size in enumerate(shape) if not rows.symbols.isdisjoint(dims.symbols_of(size))]

    def crosses(node: Node) -> bool:
        first = next((value for value in node.inputs if value in varying and row_axes(value)), None)
        if first is None:
            # The number of rows, as data.
            return node.op == "from_dims" and not isinstance(rows, int) and not rows.symbols.isdisjoint(node.symbols)
        named = () if node.op in _MOVES else node.attrs.get("axes", (node.attrs.get("axis"),)) or ()
        is_along = any(isinstance(axis, int) and axis % len(first.shape or (0,)) in row_axes(first) for axis in named)
        return is_along or any(len(row_axes(value)) != 1 for value in node.outputs)

    return list(filter(crosses, graph.nodes))


def over_live_rows(graph: Graph, carries: int) -> Graph | None:
    """The step with a last input, bool[rows], that marks the live rows. None unless rows meet only in reductions."""
    graph, rows = expanded(graph), _rows_of(graph)
    nodes = crossings(graph, carries)
    for node in nodes:
        if node.op not in _NEUTRAL or node.inputs[0].dtype.kind != "f" or (node.inputs[0].shape or ())[:1] != (rows,):
            return None
    # A replay visits the nodes in order, and passes over identities.
    marks = iter(
        [any(node is other for other in nodes) for node in graph.nodes if node.inputs and node.op != "identity"]
    )

    def rewrite(op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> Any:
        if not inputs or not next(marks):
            return apply(op, inputs, attrs)
        (x,), dtype = inputs, dtype_of(inputs[0])
        mask = ops.expand_dims(live, tuple(range(1, x.ndim))) if x.ndim > 1 else live
        result = apply(op, [ops.where(mask, x, _NEUTRAL[op.key])], attrs)
        return result / ops.mean(ops.astype(live, dtype)) if op.key == "mean" else result

    with Trace() as trace:
        inputs = [trace.input(value.name, value.type) for value in graph.inputs]
        live = trace.input("live rows", TensorType("bool", (rows,)))
        return trace.finish(replay(graph, inputs, rewrite, traced=True))


def _rows_of(graph: Graph) -> Any:
    return (graph.inputs[0].shape or ())[0]
