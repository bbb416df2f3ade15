"""Where our rules knowingly give another result than the source's runtime does."""

from opforge.checking import flow
from opforge.core.graph import Graph, Value, nested_graphs
from opforge.ops.recurrent.layer import LayerOperator
from opforge.readers.formats import ONNX, PADDLE, Model

_STATES = ("h0", "c0", "state_")


def departures(model: Model) -> list[str]:
    """Those that can show in this model's results for finite, valid inputs."""
    graph, found = model.graph, []
    if model.format is ONNX and any(map(lengths_of_kept_states, _graphs(graph))):
        found.append("a row of length 0 keeps its initial state, where ONNX Runtime gives the source's as zeros")
    if model.format is PADDLE and any(node.op == "log_softmax" for node in graph.walk()):
        found.append("log_softmax is exact, where Paddle clips a score that is more than 64 below the largest")
    return found


def lengths_of_kept_states(graph: Graph) -> list[Value]:
    """The lengths of the recurrent layers whose initial state may be other than 0, and whose final state is used."""
    readers, returned = flow.readers_of(graph), set(graph.outputs)
    found = {}
    for node in graph.nodes:
        if isinstance(node.operator, LayerOperator) and any(readers[x] or x in returned for x in node.outputs[1:]):
            given = dict(zip(node.attrs["given"], node.inputs, strict=False))
            if "lengths" in given and not all(_is_zero(x) for name, x in given.items() if name.startswith(_STATES)):
                found[given["lengths"]] = True
    return list(found)


def _graphs(graph: Graph) -> list[Graph]:
    return [graph, *nested_graphs(graph)]


def _is_zero(value: Value) -> bool:
    value = flow.origin(value)
    if value.producer is not None and value.producer.op == "full":
        value = value.producer.inputs[0]
    return value.constant is not None and not value.constant.any()
