"""A graph for inputs of known shapes, down to its branches and the bodies of its loops.

    cond(rate == 16000, wide(x), narrow(x))      ->      required(wide(x), rate == 16000)

A branch that cannot take those shapes is gone, and choosing it is an error.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.dims import Size
from opforge.core.dispatch import apply
from opforge.core.dtypes import DType
from opforge.core.errors import ArgumentError, ShapeError
from opforge.core.graph import Graph, Value
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import Rewrite, rebuild, replay
from opforge.core.tracing import Trace
from opforge.core.types import Array, Tensor, TensorType
from opforge.ops.control import COND, branch_operands
from opforge.ops.loops import LOOP, SCAN
from opforge.ops.loops.carrying import scan_operands
from opforge.ops.loops.counting import most_steps
from opforge.ops.loops.scanning import scan
from opforge.transforms.prune import prune

_UNFIT = "the inputs choose a branch of the model that cannot take their shapes"
# Each step after a loop's end still copies its carry.
_MOST_IDLE_STEPS = 1 << 16


def _check(x: Array, holds: Array, *, problem: str) -> None:
    if not holds.all():
        raise ArgumentError(problem)


# `checked` for any dtype.
REQUIRED = Operator(
    "required", lambda x, holds, problem: x, lambda x, holds, problem: x.copy(), check_values=_check, costly=True
)


def with_shapes(graph: Graph, shapes: Sequence[tuple[int, ...]], *, bounds_loops: bool = False) -> Graph:
    """With `bounds_loops`, a loop that the data may end early becomes a scan whose last steps then do nothing."""
    types = [TensorType(x.dtype, shape) for x, shape in zip(graph.inputs, shapes, strict=True)]
    return prune(rebuild(graph, functools.partial(_rewrite, bounds_loops), types))


def _rewrite(bounds_loops: bool, op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
    if op.key == "reshape_dynamic" and inputs[1].constant is not None:
        return ops.reshape(*inputs, allowzero=attrs["allowzero"])
    if op.key == "from_dims" and (count := _counted(**attrs)) is not None:
        return count
    rewrite = functools.partial(_rewrite, bounds_loops)
    if bounds_loops and op is LOOP and (results := _as_scan(inputs, rewrite, **attrs)) is not None:
        return results
    if op in (COND, SCAN):
        return nested(op, inputs, attrs, rewrite)
    return op.pack(list(map(_constant_if_empty, op.unpack(apply(op, list(map(_constant_if_empty, inputs)), attrs)))))


def _constant_if_empty(x: Tensor) -> Tensor:
    """What is computed from it alone is then folded, and does not stand in a frame's way."""
    is_empty = isinstance(x, Value) and x.shape is not None and 0 in x.shape and not dims.symbols_of(x.shape)
    return Trace.active().constant(np.zeros(x.shape, x.dtype)) if is_empty else x


def _as_scan(inputs: Sequence[Value], rewrite: Rewrite, *, body: Graph, carries: int) -> Sequence[Value] | None:
    """None where the loop has no known limit, or where the data decides the shapes of its results."""
    proceed, carried, closed = inputs[0], inputs[1 : 1 + carries], inputs[1 + carries :]
    types = [x.type for x in carried]
    body, captured = _traced(body, types, closed, rewrite)
    count = most_steps([*carried, *captured], body, carries)
    if count is None or count > _MOST_IDLE_STEPS or [y.type for y in body.outputs[1:]] != types:
        return None

    def step(state: Sequence[Tensor], _: None) -> tuple[Sequence[Tensor], None]:
        def advance() -> list[Tensor]:
            more, *following = replay(body, [*state[1:], *captured], traced=True)
            return [ops.reshape(more, ()), *following]

        return ops.cond(state[0], advance, lambda: state), None

    return scan(step, (ops.reshape(proceed, ()), *carried), None, length=count)[0][1:]  # type: ignore[no-any-return]


def _counted(sizes: Sequence[Size], shape: Sequence[int], dtype: DType) -> Tensor | None:
    """PyTorch exports a count of the elements that are not 0 as the size of their coordinates."""
    nodes = {name: Trace.active().source_of(name).producer for name in dims.symbols_of(tuple(sizes))}
    if len(sizes) != 1 or not nodes or any(node is None or node.op != "nonzero" for node in nodes.values()):
        return None
    counts = {name: ops.sum(ops.astype(node.inputs[0], "bool"), dtype="int64") for name, node in nodes.items() if node}
    size = dims.evaluate(sizes[0], counts.__getitem__, ops.maximum, lambda a, b: ops.where(ops.equal(a, 1), b, a))
    return ops.reshape(ops.astype(size, dtype), shape)


def nested(op: Operator, inputs: Sequence[Value], attrs: Attrs, rewrite: Rewrite) -> Sequence[Value]:
    """A `cond` or a `scan` whose graphs are traced again, for these operands and through `rewrite`."""
    return _cond(inputs, rewrite, **attrs) if op is COND else _scan(inputs, rewrite, **attrs)


def _traced(
    graph: Graph, types: Sequence[TensorType], closed: Sequence[Value], rewrite: Rewrite
) -> tuple[Graph, list[Value]]:
    """The graph, which holds the constants among `closed`, and the others, which it takes last."""
    with Trace(parent=Trace.active()) as trace:
        own = [trace.input(f"input_{position}", type) for position, type in enumerate(types)]
        results = replay(graph, [*own, *map(trace.lift, closed)], rewrite, traced=True)
        return trace.finish(results), list(trace.captured)


def _cond(inputs: Sequence[Value], rewrite: Rewrite, *, if_true: Graph, if_false: Graph) -> Sequence[Value]:
    predicate, given = inputs[0], dict(zip((True, False), branch_operands(inputs[1:], if_true), strict=True))
    graphs, branches = {True: if_true, False: if_false}, {}
    if predicate.constant is not None:
        return replay(graphs[side := bool(predicate.constant.item())], given[side], rewrite, traced=True)
    for side, graph in graphs.items():
        try:
            branches[side] = _traced(graph, (), given[side], rewrite)
        except ShapeError:
            if not (side or branches):
                raise
    if len(branches) == 2:
        attrs = {"if_true": branches[True][0], "if_false": branches[False][0]}
        return Trace.active().record(COND, (predicate, *branches[True][1], *branches[False][1]), attrs)  # type: ignore[no-any-return]
    (side,) = branches
    holds = predicate if side else ops.logical_not(predicate)
    return [REQUIRED(y, holds, problem=_UNFIT) for y in replay(graphs[side], given[side], rewrite, traced=True)]


def _scan(inputs: Sequence[Value], rewrite: Rewrite, *, body: Graph, **attrs: Any) -> Sequence[Value]:
    carried, sequences, closed = scan_operands(inputs, attrs["carries"], attrs["sequences"])
    if any(x.shape is None for x in sequences):
        return apply(SCAN, inputs, {"body": body, **attrs})  # type: ignore[no-any-return]
    if sequences[0].shape[0] == 1:
        results = replay(
            body,
            [*carried, *[ops.reshape(x, x.shape[1:], allowzero=True) for x in sequences], *closed],
            rewrite,
            traced=True,
        )
        return [
            *results[: len(carried)],
            *[ops.reshape(y, (1, *y.shape), allowzero=True) for y in results[len(carried) :]],
        ]
    types = [*[x.type for x in carried], *[TensorType(x.dtype, x.shape[1:]) for x in sequences]]
    body, captured = _traced(body, types, closed, rewrite)
    return Trace.active().record(SCAN, (*carried, *sequences, *captured), {"body": body, **attrs})  # type: ignore[no-any-return]
