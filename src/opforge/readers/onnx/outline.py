"""The outline of an ONNX file."""

from pathlib import Path

from onnx import ModelProto, NodeProto, ValueInfoProto

from opforge.core.errors import ModelError, OpforgeError
from opforge.readers.files import read_program
from opforge.readers.onnx.functions import Functions
from opforge.readers.onnx.structure import all_nodes, names_used, operator_name
from opforge.readers.onnx.table import OPERATORS
from opforge.readers.onnx.tensors import input_type, text
from opforge.readers.outlines import Outline, Port, Step
from opforge.readers.schemas import parse


def outline(path: Path) -> Outline:
    model = parse(ModelProto, read_program(path), "an ONNX model")
    if not model.HasField("graph"):
        raise ModelError("it has no graph")
    graph, functions = model.graph, Functions(model.functions)
    functions.measure(graph.node)
    supported: dict[str, bool] = {}

    def is_supported(node: NodeProto) -> bool:
        name, function = operator_name(node), functions.called_by(node)
        if name not in supported:
            supported[name] = name in OPERATORS
            if function is not None:
                supported[name] = all(map(is_supported, all_nodes(function.node)))
        return supported[name]

    unsupported = frozenset(operator_name(node) for node in all_nodes(graph.node) if not is_supported(node))
    steps = [
        Step(
            [operator_name(inner) for inner in all_nodes([node])],
            [*filter(None, names_used([node]))],
            [*map(text, node.output)],
        )
        for node in graph.node
    ]
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [_port(info) for info in graph.input if info.name not in weights]
    return Outline(inputs, [_port(info) for info in graph.output], steps, unsupported)


def _port(info: ValueInfoProto) -> Port:
    try:
        return Port(text(info.name), input_type(info, {}))
    except OpforgeError:
        return Port(text(info.name))
