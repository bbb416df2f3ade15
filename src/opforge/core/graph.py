"""The graph: typed values, and nodes in dependency order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from opforge.core import dims
from opforge.core.conditions import Condition
from opforge.core.errors import DTypeError
from opforge.core.operator import Attrs, Operator
from opforge.core.recipes import Recipe
from opforge.core.tracer import Tracer
from opforge.core.types import Array, Tensor, TensorType, printable

if TYPE_CHECKING:
    from opforge.core.tracing import Trace


class Value(Tracer):
    """A tensor in a graph: an input, a constant, or a node's output.

    `constant` is the read-only data of a constant. `entries` is an object array of dims, for a small integer tensor
    whose contents are known in terms of symbols. `==` traces a comparison, so look values up in sets and dicts, or
    with `is`. `recipe` may say how a constant was folded, and `place` which node of a file a value comes from.
    """

    __slots__ = ("constant", "entries", "name", "place", "producer", "recipe", "trace", "type")
    level = 0

    def __init__(self, trace: Trace, name: str, type: TensorType, constant: Array | None = None) -> None:
        self.trace, self.name, self.type, self.constant = trace, name, type, constant
        self.entries: Array | None = None
        self.producer: Node | None = None
        self.recipe: Recipe | None = None
        self.place = ""

    def handle(self, op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> Any:
        return self.trace.active().record(op, inputs, attrs)

    def __repr__(self) -> str:
        return f"{printable(self.name)}: {self.type}"


class Node(NamedTuple):
    """One application of an operator. `op` is its name and `operator` its record."""

    operator: Operator
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attrs: Attrs

    @property
    def op(self) -> str:
        return self.operator.key

    @property
    def symbols(self) -> frozenset[str]:
        """The symbols that its attributes use."""
        return dims.symbols_of(tuple(self.attrs.values()))

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        arguments = [_operand(value) for value in self.inputs]
        for key, value in self.attrs.items():
            arguments.append(f"{key}={'<graph>' if isinstance(value, Graph) else printable(repr(value))}")
        return f"{', '.join(map(repr, self.outputs))} = {self.op}({', '.join(arguments)})"


class Graph:
    """A traced or loaded computation. It is immutable; printing it gives a typed listing.

    `conditions` are the size rules that tracing could not decide. `sources` gives, for each symbol, the value and axis
    whose size defines it: an input, or a node's output where a size depends on data. `metadata` is the text
    that a model carries beside its computation, such as a licence or an alphabet; passes and saved files keep it.
    """

    def __init__(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        nodes: Sequence[Node],
        conditions: Sequence[Condition],
        sources: Mapping[str, tuple[Value, int]],
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self._inputs, self._outputs, self._nodes = tuple(inputs), tuple(outputs), tuple(nodes)
        self.conditions = tuple(conditions)
        self.sources: Mapping[str, tuple[Value, int]] = MappingProxyType(dict(sources))
        self.metadata: Mapping[str, str] = MappingProxyType(dict(metadata or {}))

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self._outputs

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self._nodes

    def with_metadata(self, metadata: Mapping[str, str]) -> Graph:
        """The same computation, with `metadata` in place of its own.

        >>> import opforge as of
        >>> graph = of.trace(lambda x: x + 1, of.TensorType("float32", ("N",))).with_metadata({"licence": "MIT"})
        >>> of.decompose(graph).metadata["licence"]
        'MIT'
        """
        if not isinstance(metadata, Mapping) or not all(isinstance(x, str) for item in metadata.items() for x in item):
            raise DTypeError("with_metadata: needs a mapping from strings to strings")
        return Graph(self.inputs, self.outputs, self.nodes, self.conditions, self.sources, metadata)

    def walk(self) -> Iterator[Node]:
        """Every node, those of nested graphs included."""
        for node in self.nodes:
            yield node
            for attr in node.attrs.values():
                if isinstance(attr, Graph):
                    yield from attr.walk()

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        return self

    def __getstate__(self) -> NoReturn:
        raise DTypeError("a graph or a program cannot be pickled; write the graph with of.save, or trace it again")

    def __repr__(self) -> str:
        lines = [f"graph({', '.join(map(repr, self.inputs))}):"]
        lines += [f"  require {printable(str(c.size))} {'==' if c.exact else '>='} 0" for c in self.conditions]
        for node in self.nodes:
            lines.append(f"  {node!r}")
            for key, attr in node.attrs.items():
                if isinstance(attr, Graph):
                    lines += [f"    {line}" for line in f"{key} = {attr!r}".splitlines()]
        lines.append(f"  return {', '.join(printable(value.name) for value in self.outputs)}")
        return "\n".join(lines)


def nested_nodes(node: Node) -> list[Node]:
    """The nodes of its branches and bodies, at any depth."""
    return [inner for attr in node.attrs.values() if isinstance(attr, Graph) for inner in attr.walk()]


def nested_graphs(graph: Graph) -> list[Graph]:
    """Its branches and bodies, at any depth."""
    return [attr for node in graph.walk() for attr in node.attrs.values() if isinstance(attr, Graph)]


def require_graph(function: str, graph: object) -> None:
    if not isinstance(graph, Graph):
        raise DTypeError(f"{function}: needs a graph from of.trace or of.load, got {type(graph).__name__}")


def _operand(value: Value) -> str:
    if value.constant is None:
        return printable(value.name)
    return str(value.constant.tolist()) if value.constant.size <= 4 else f"<constant {value.type}>"


def before_identity(y: Value) -> Value:
    """The value that `y` copies, if it comes from an `identity`, as many of a graph's outputs do. Otherwise `y`."""
    return y.producer.inputs[0] if y.producer is not None and y.producer.op == "identity" else y
