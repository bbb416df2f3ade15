"""Computing in float32 what a graph computes in float64, or in other floats.

astype(astype(x, float64) * 0.1, float32)    becomes    x * float32(0.1)
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core.dispatch import apply
from opforge.core.dtypes import DType, name_of
from opforge.core.graph import Graph, Value
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import replay
from opforge.core.subgraphs import Subgraph
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType

_LARGEST = np.finfo(np.float32).max


def has_float64(graph: Graph) -> bool:
    return computes_in(graph, ("float64",))


def computes_in(graph: Graph, names: Collection[str]) -> bool:
    return any(name_of(x.dtype) in names for x in _values(graph))


def narrowed(dtype: DType, replaced: Collection[str] = ("float64",)) -> DType:
    return np.dtype(np.float32) if name_of(dtype) in replaced else dtype


def in_float32(graph: Graph, replaced: Collection[str] = ("float64",)) -> Graph:
    """Inputs and outputs change too. A finite constant stays finite."""
    if not computes_in(graph, replaced):
        return graph
    with Trace() as trace:
        inputs = [trace.input(x.name, TensorType(narrowed(x.dtype, replaced), x.shape)) for x in graph.inputs]
        outputs = replay(graph, inputs, functools.partial(_rewrite, replaced), traced=True)
        names = [y.name for y in graph.outputs] if len(set(graph.outputs)) == len(graph.outputs) else None
        return trace.finish([_operand(y, replaced) for y in outputs], names).with_metadata(graph.metadata)


def _values(graph: Graph) -> Iterator[Value]:
    yield from graph.inputs
    for node in graph.nodes:
        yield from (*node.inputs, *node.outputs)
        for attr in node.attrs.values():
            if isinstance(attr, Graph | Subgraph):
                yield from _values(attr if isinstance(attr, Graph) else attr.graph)


def _rewrite(replaced: Collection[str], op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
    operands = [_operand(x, replaced) for x in inputs]
    attrs = {name: _attribute(attr, replaced) for name, attr in attrs.items()}
    if op.key == "astype":
        return ops.astype(operands[0], attrs["dtype"])
    return apply(op, operands, attrs) if operands else Trace.active().record(op, (), attrs)


def _operand(x: Value, replaced: Collection[str]) -> Tensor:
    if (data := x.constant) is None or name_of(x.dtype) not in replaced:
        return x
    if x.dtype == np.float64:
        data = np.where(np.isinf(data), data, np.clip(data, -_LARGEST, _LARGEST))
    return Trace.active().constant(data.astype(np.float32))


def _attribute(attr: Any, replaced: Collection[str]) -> Any:
    if isinstance(attr, Graph):
        return in_float32(attr, replaced)
    if isinstance(attr, Subgraph) and computes_in(attr.graph, replaced):
        return type(attr)(in_float32(attr.graph, replaced), *attr.roles)
    return narrowed(attr, replaced) if isinstance(attr, np.dtype) else attr
