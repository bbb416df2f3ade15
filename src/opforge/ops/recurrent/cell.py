"""A cell: one step of a recurrence, as a graph that works on each row by itself."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias

from opforge.core.graph import Graph
from opforge.core.subgraphs import Subgraph, descendants, part
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType

States: TypeAlias = tuple[Tensor, ...]
# `step(x, states, weights)` gives `y` and the next states.
Step: TypeAlias = Callable[[Tensor, States, Mapping[str, Tensor]], tuple[Tensor, States]]
Recipe: TypeAlias = tuple[str, Mapping[str, Any]]

# Users' files hold descriptions, and so the names and attributes of the operators in them. Raise this on any change
# to the layout, or to the name, attributes or meaning of such an operator, and convert older ones on reading.
DESCRIPTION_VERSION = 1


class Cell(Subgraph):
    """The graph takes `x`, then `carries` states, then the weights, and returns `y`, then the next states.

    `x`, `y` and the states are [rows, width]. A weight is read as it is, or through slices and transposes; anything
    else that depends on weights alone has been computed beforehand. Cells with one description are equal.
    """

    # For a cell from an ONNX node: its operator, and its attributes for one direction. It is written back as that node.
    recipe: Recipe | None = None

    def __init__(self, graph: Graph, carries: int) -> None:
        super().__init__(graph, carries)
        self.carries = carries
        names = tuple([value.name for value in graph.inputs])
        self.states, self.weights = names[1 : 1 + carries], names[1 + carries :]

    @classmethod
    def trace(
        cls, step: Step, x: TensorType, states: Mapping[str, TensorType], weights: Mapping[str, TensorType]
    ) -> Self:
        with Trace() as trace:
            x_t, *before = (trace.input(name, type) for name, type in {"x": x, **states}.items())
            y, after = step(x_t, tuple(before), {name: trace.input(name, type) for name, type in weights.items()})
            return cls(trace.finish([y, *after]), len(before))

    @functools.cached_property
    def halves(self) -> tuple[Graph, Graph]:
        """A graph of the products that need no state, and one of the rest, which takes those as further inputs."""
        graph = self.graph
        stateful = descendants(graph, graph.inputs[1 : 1 + self.carries])
        products = [n.outputs[0] for n in graph.nodes if n.op == "matmul" and n.outputs[0] not in stateful]
        return part(graph, (), products), part(graph, products, graph.outputs)

    def __repr__(self) -> str:
        return f"<cell of {len(self.graph.nodes)} operations>"
