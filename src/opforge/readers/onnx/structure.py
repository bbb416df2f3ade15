"""What can be seen in a model without converting it: the nodes within nodes, and where each name is used."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from onnx import AttributeProto, GraphProto, NodeProto

from opforge.readers import limits
from opforge.readers.onnx.tensors import text

STANDARD = ("", "ai.onnx")


def operator_name(node: NodeProto) -> str:
    return text(node.op_type) if node.domain in STANDARD else f"{node.domain}.{node.op_type}"


def nested_graphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def all_nodes(nodes: Iterable[NodeProto], depth: int = 0) -> Iterator[NodeProto]:
    limits.check_nesting(depth)
    for node in nodes:
        yield node
        for graph in nested_graphs(node):
            yield from all_nodes(graph.node, depth + 1)


def names_used(nodes: Iterable[NodeProto]) -> Iterator[str]:
    """Each use of a name by these nodes, or by the graphs within them."""
    for node in all_nodes(nodes):
        yield from node.input
        yield from (value.name for graph in nested_graphs(node) for value in graph.output)


def needed(nodes: Sequence[NodeProto], names: Sequence[str]) -> list[NodeProto]:
    """The nodes that these values depend on, so that an unsupported operator elsewhere does no harm."""
    wanted, kept = set(names), []
    for node in reversed(nodes):
        if any(name and name in wanted for name in node.output):
            kept.append(node)
            wanted.update(names_used([node]))
    return kept[::-1]


class Flow:
    """How a loop's body gets from one of its inputs to one of its outputs."""

    def __init__(self, body: GraphProto) -> None:
        self._uses = Counter([*names_used(body.node), *(value.name for value in body.output)])
        self._unchanged = {value.name: value.name for value in body.input}
        self._extended = dict(self._unchanged)
        for node in body.node:
            name, inputs = operator_name(node), [name for name in node.input if name]
            if len(node.output) != 1 or (name, len(inputs)) not in (("Identity", 1), ("SequenceInsert", 2)):
                continue
            if name == "Identity" and inputs[0] in self._unchanged:
                self._unchanged[node.output[0]] = self._unchanged[inputs[0]]
            if inputs[0] in self._extended and self._uses[inputs[0]] == 1:
                self._extended[node.output[0]] = self._extended[inputs[0]]

    def keeps(self, input: str, output: str) -> bool:
        return self._unchanged.get(output) == input

    def only_appends(self, input: str, output: str) -> bool:
        """Whether the output is this sequence with more at its end, and nothing in the body looks at it."""
        return self._extended.get(output) == input and self._uses[output] == 1
