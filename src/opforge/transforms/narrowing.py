"""Computing in float32 what a graph computes in float64.

astype(astype(x, float64) * 0.1, float32)    becomes    x * float32(0.1)
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core.dispatch import apply
from opforge.core.dtypes import DType
from opforge.core.graph import Graph, Value
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import replay
from opforge.core.subgraphs import Subgraph
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType

_LARGEST = np.finfo(np.float32).max


def has_float64(graph: Graph) -> bool:
    return any(x.dtype == np.float64 for x in _values(graph))


def narrowed(dtype: DType) -> DType:
    return np.dtype(np.float32) if dtype == np.float64 else dtype


def in_float32(graph: Graph) -> Graph:
    """Inputs and outputs change too. A finite constant stays finite."""
    if not has_float64(graph):
        return graph
    with Trace() as trace:
        inputs = [trace.input(x.name, TensorType(narrowed(x.dtype), x.shape)) for x in graph.inputs]
        outputs = list(map(_operand, replay(graph, inputs, _rewrite, traced=True)))
        names = [y.name for y in graph.outputs] if len(set(graph.outputs)) == len(graph.outputs) else None
        return trace.finish(outputs, names).with_metadata(graph.metadata)


def _values(graph: Graph) -> Iterator[Value]:
    yield from graph.inputs
    for node in graph.nodes:
        yield from (*node.inputs, *node.outputs)
        for attr in node.attrs.values():
            if isinstance(attr, Graph | Subgraph):
                yield from _values(attr if isinstance(attr, Graph) else attr.graph)


def _rewrite(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
    operands, attrs = list(map(_operand, inputs)), {name: _attribute(attr) for name, attr in attrs.items()}
    if op.key == "astype":
        return ops.astype(operands[0], attrs["dtype"])
    return apply(op, operands, attrs) if operands else Trace.active().record(op, (), attrs)


def _operand(x: Value) -> Tensor:
    if x.constant is None or x.dtype != np.float64:
        return x
    data = np.where(np.isinf(x.constant), x.constant, np.clip(x.constant, -_LARGEST, _LARGEST))
    return Trace.active().constant(data.astype(np.float32))


def _attribute(attr: Any) -> Any:
    if isinstance(attr, Graph):
        return in_float32(attr)
    if isinstance(attr, Subgraph) and has_float64(attr.graph):
        return type(attr)(in_float32(attr.graph), *attr.roles)
    return narrowed(attr) if isinstance(attr, np.dtype) else attr
