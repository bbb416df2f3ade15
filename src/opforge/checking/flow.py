"""Following numbers through a graph: where a value comes from, and which values a node affects."""

from collections.abc import Callable, Collection

from opforge.core.graph import Graph, Node, Value, nested_nodes

# Operators whose result holds the same numbers as their first input.
CARRIERS = frozenset(
    {"astype", "broadcast_to", "expand_dims", "identity", "reshape", "reshape_dynamic", "slice", "split", "squeeze"}
    | {"transpose"}
)
# Operators that read only the shape of their first input.
_MEASURES = frozenset({"fill_like", "shape_of"})


def origin(value: Value) -> Value:
    """The value that holds these numbers first, however they were cast or rearranged since."""
    while value.producer is not None and value.producer.op in CARRIERS:
        value = value.producer.inputs[0]
    return value


def affected_by(graph: Graph, matches: Callable[[Node], bool], barriers: Collection[Node] = ()) -> set[Value]:
    """The results of the nodes that match, or hold one that does, and all that is computed from them."""
    starts = {value for node in graph.nodes if any(map(matches, (node, *nested_nodes(node)))) for value in node.outputs}
    return computed_from(graph, starts, barriers)


def computed_from(graph: Graph, starts: Collection[Value], barriers: Collection[Node] = ()) -> set[Value]:
    """`starts`, and the values that depend on their numbers other than through `barriers`."""
    found = set(starts)
    for node in graph.nodes:
        sizes = [source for name in node.symbols if (source := graph.sources[name][0]).producer is not None]
        if node not in barriers and not found.isdisjoint([*node.inputs[node.op in _MEASURES :], *sizes]):
            found.update(node.outputs)
    return found


def readers_of(graph: Graph) -> dict[Value, list[Node]]:
    """For each value, the nodes that take it."""
    readers: dict[Value, list[Node]] = {value: [] for value in graph.inputs}
    for node in graph.nodes:
        readers |= {value: [] for value in node.outputs}
        for value in dict.fromkeys(node.inputs):
            readers.setdefault(value, []).append(node)
    return readers
