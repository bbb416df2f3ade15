"""A cell: one step of a recurrence, as a graph that works on each row by itself."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import exact_key
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType

States: TypeAlias = tuple[Tensor, ...]
# `step(x, states, weights)` gives `y` and the next states.
Step: TypeAlias = Callable[[Tensor, States, Mapping[str, Tensor]], tuple[Tensor, States]]
# A graph as nested tuples of operators, dtypes, dims, numbers and strings: its inputs, nodes and outputs.
Description: TypeAlias = tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]
Recipe: TypeAlias = tuple[str, Mapping[str, Any]]

# Users' files hold descriptions, and so the names and attributes of the operators in them. Raise this on any change
# to the layout, or to the name, attributes or meaning of such an operator, and convert older ones on reading.
DESCRIPTION_VERSION = 1


class Cell:
    """The graph takes `x`, then `carries` states, then the weights, and returns `y`, then the next states.

    `x`, `y` and the states are [rows, width]. A weight is read as it is, or through slices and transposes; anything
    else that depends on weights alone has been computed beforehand. Cells with one description are equal.
    """

    # For a cell from an ONNX node: its operator, and its attributes for one direction. It is written back as that node.
    recipe: Recipe | None = None

    def __init__(self, graph: Graph, carries: int) -> None:
        self.graph, self.carries = graph, carries
        names = tuple([value.name for value in graph.inputs])
        self.states, self.weights = names[1 : 1 + carries], names[1 + carries :]
        self.description = describe(graph)
        self._fingerprint = carries, exact_key(self.description)
        self._hash = hash(self._fingerprint)

    @classmethod
    def trace(
        cls, step: Step, x: TensorType, states: Mapping[str, TensorType], weights: Mapping[str, TensorType]
    ) -> Self:
        with Trace() as trace:
            x_t, *before = (trace.input(name, type) for name, type in {"x": x, **states}.items())
            y, after = step(x_t, tuple(before), {name: trace.input(name, type) for name, type in weights.items()})
            return cls(trace.finish([y, *after]), len(before))

    @classmethod
    def described(cls, description: Description, carries: int) -> Self:
        """The cell with this description. Inference checks each node again."""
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
            return cls(trace.finish([operand(reference) for reference in outputs]), carries)

    @functools.cached_property
    def halves(self) -> tuple[Graph, Graph]:
        """A graph of the products that need no state, and one of the rest, which takes those as further inputs."""
        graph = self.graph
        stateful = descendants(graph, graph.inputs[1 : 1 + self.carries])
        products = [n.outputs[0] for n in graph.nodes if n.op == "matmul" and n.outputs[0] not in stateful]
        return _part(graph, (), products), _part(graph, products, graph.outputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cell) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"<cell of {len(self.graph.nodes)} operations>"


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


def descendants(graph: Graph, roots: Sequence[Value]) -> set[Value]:
    """These values, and all that depend on them."""
    found = set(roots)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _part(graph: Graph, given: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    needed, known = set(outputs), set(given)
    nodes: list[Node] = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) and known.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(node.inputs)
    return Graph([*graph.inputs, *given], outputs, nodes[::-1], (), graph.sources)
