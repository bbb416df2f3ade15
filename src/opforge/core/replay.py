"""Running a graph's nodes again on new tensors. Every pass is a replay, so inference always reruns."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from opforge.core import conditions, dims
from opforge.core.dims import Dim, Size
from opforge.core.dispatch import apply, constant, create, innermost
from opforge.core.graph import Graph, Value
from opforge.core.operator import Attrs, Operator
from opforge.core.tracing import Trace
from opforge.core.types import Shape, Tensor, TensorType, require_rank

# Takes the place of `apply` for each node.
Rewrite: TypeAlias = Callable[[Operator, Sequence[Tensor], Attrs], Any]


def bind_sizes(graph: Graph, shapes: Sequence[Shape | None]) -> dict[str, Size]:
    """The values of the symbols that the graph's inputs define, given the shapes of what is passed for them."""
    given = dict(zip(graph.inputs, shapes, strict=True))
    sizes = {}
    for name, (value, axis) in graph.sources.items():
        if value in given:
            sizes[name] = require_rank(value.name, TensorType(value.dtype, given[value]), value.ndim or 0)[axis]
    return sizes


def replay(graph: Graph, inputs: Sequence[Tensor], rewrite: Rewrite = apply, *, traced: bool = False) -> list[Tensor]:
    """The graph's outputs for these inputs, which may be arrays of any library or traced values.

    `traced` adds to the active trace even if the graph has no inputs to show it.
    """
    sizes = bind_sizes(graph, [x.shape for x in inputs])
    tensors: dict[Value, Tensor] = dict(zip(graph.inputs, inputs, strict=True))
    like = inputs[0] if inputs else None
    traced = traced or any(isinstance(innermost(x), Value) for x in inputs)

    def lookup(value: Value) -> Tensor:
        if value not in tensors:
            assert value.constant is not None
            tensors[value] = Trace.active().lift(value) if traced else constant(value.constant, like)
        return tensors[value]

    open_conditions = _require_bound(graph.conditions, sizes)
    trace = Trace.current() if traced else None
    outer_place = trace.place if trace else ""
    for node in graph.nodes:
        if trace:
            trace.place = node.outputs[0].place or outer_place
        op, operands = node.operator, [lookup(value) for value in node.inputs]
        attrs = {key: dims.substitute(attr, sizes) for key, attr in node.attrs.items()}
        if op.key == "identity":
            result = operands[0]
        elif traced and not operands and not node.symbols:
            # It was too large to fold, and with no traced operand `apply` would compute it here.
            result = Trace.active().record(op, (), attrs)
        else:
            result = rewrite(op, operands, attrs) if operands or traced else create(op, attrs, like)
        for value, tensor in zip(node.outputs, op.unpack(result), strict=True):
            tensors[value] = tensor
            for axis, size in enumerate(value.shape or ()):
                if isinstance(size, Dim) and str(size) in graph.sources and str(size) not in sizes:
                    sizes[str(size)] = tensor.shape[axis]
    if trace:
        trace.place = outer_place
    _require_bound(open_conditions, sizes)
    return [lookup(value) for value in graph.outputs]


def rebuild(graph: Graph, rewrite: Rewrite = apply, types: Sequence[TensorType] | None = None) -> Graph:
    """A new graph with the same metadata and input and output names, optionally with other input types."""
    with Trace() as builder:
        types = [value.type for value in graph.inputs] if types is None else types
        inputs = [builder.input(value.name, type) for value, type in zip(graph.inputs, types, strict=True)]
        # A graph that a pass has put together may return one value twice.
        names = [value.name for value in graph.outputs] if len(set(graph.outputs)) == len(graph.outputs) else None
        rebuilt = builder.finish(replay(graph, inputs, rewrite, traced=True), names)
    return rebuilt.with_metadata(graph.metadata)


def with_nested(attrs: Attrs, transform: Callable[[Graph], Graph]) -> Attrs:
    """Attributes with a pass applied to the graphs among them."""
    return {key: transform(attr) if isinstance(attr, Graph) else attr for key, attr in attrs.items()}


def _require_bound(pending: Sequence[conditions.Condition], sizes: dict[str, Size]) -> list[conditions.Condition]:
    """Carry over the conditions whose symbols all have values, even if their nodes are gone; return the others."""
    rest = []
    for condition in pending:
        if condition.size.symbols <= sizes.keys():
            conditions.require(dims.substitute(condition.size, sizes), condition.exact, condition.message)
        else:
            rest.append(condition)
    return rest
