"""Graphs as values: parts of a graph, and a description by which equal graphs are equal attributes."""

from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import exact_key
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType

# A graph as nested tuples of operators, dtypes, dims, numbers and strings: its inputs, nodes and outputs.
Description: TypeAlias = tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]


class Subgraph:
    """A graph as an attribute that can be compared and stored. Unlike a plain graph, no pass looks inside it."""

    def __init__(self, graph: Graph, *roles: int) -> None:
        self.graph, self.roles, self.description = graph, roles, describe(graph)
        self._fingerprint = roles, exact_key(self.description)
        self._hash = hash(self._fingerprint)

    @classmethod
    def described(cls, description: Description, *roles: int) -> Self:
        return cls(graph_from(description), *roles)

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is type(self) and self._fingerprint == other._fingerprint)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"<graph of {len(self.graph.nodes)} operations>"


def describe(graph: Graph) -> Description:
    numbers = {value: number for number, value in enumerate(graph.inputs)}

    def reference(value: Value) -> Any:
        data = value.constant
        return numbers[value] if data is None else (data.dtype, data.shape, data.tobytes().hex())

    def attribute(attr: Any) -> Any:
        return describe(attr) if isinstance(attr, Graph) else attr

    nodes = []
    for node in graph.nodes:
        attrs = tuple([(name, attribute(attr)) for name, attr in node.attrs.items()])
        nodes.append((node.operator, tuple(map(reference, node.inputs)), attrs))
        for value in node.outputs:
            numbers[value] = len(numbers)
    inputs = tuple([(value.name, value.dtype, value.shape) for value in graph.inputs])
    return inputs, tuple(nodes), tuple(map(reference, graph.outputs))


def graph_from(description: Description) -> Graph:
    """The graph with this description. Inference checks each node again."""
    inputs, nodes, outputs = description
    with Trace() as trace:
        values = [trace.input(name, TensorType(dtype, shape)) for name, dtype, shape in inputs]

        def operand(reference: Any) -> Tensor:
            if isinstance(reference, int):
                return values[reference]
            dtype, shape, data = reference
            return np.frombuffer(bytes.fromhex(data), dtype).reshape(shape)

        for op, operands, attrs in nodes:
            values += op.unpack(trace.record(op, [operand(reference) for reference in operands], dict(attrs)))
        return trace.finish([operand(reference) for reference in outputs])


def descendants(graph: Graph, roots: Iterable[Value]) -> set[Value]:
    """These values, and all that depend on them."""
    found = set(roots)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def nodes_for(graph: Graph, outputs: Iterable[Value], given: Iterable[Value] = ()) -> list[Node]:
    """The nodes that compute `outputs`, in order, where the values in `given` are known."""
    needed, known = set(outputs), set(given)
    nodes: list[Node] = []
    for node in reversed(graph.nodes):
        if any(y in needed and y not in known for y in node.outputs):
            nodes.append(node)
            needed.update(node.inputs)
    return nodes[::-1]


def part(graph: Graph, given: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """A graph of `outputs` that takes `given` as further inputs. It shares its values with `graph`."""
    return Graph([*graph.inputs, *given], outputs, nodes_for(graph, outputs, given), (), graph.sources)
