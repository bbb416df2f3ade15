"""From an ONNX file to a graph: its inputs, its outputs and the checks that come before any conversion."""

from collections import ChainMap
from collections.abc import Sequence
from pathlib import Path

from onnx import ModelProto

from opforge.core.conditions import Condition
from opforge.core.dims import Dim, Size
from opforge.core.errors import ModelError
from opforge.core.graph import Graph, Value
from opforge.core.tracing import Trace
from opforge.readers.files import read_program
from opforge.readers.nodes import require_supported
from opforge.readers.onnx.functions import Functions
from opforge.readers.onnx.signatures import unsupported_attributes
from opforge.readers.onnx.structure import needed, operator_name
from opforge.readers.onnx.table import OPERATORS
from opforge.readers.onnx.tensors import Storage, input_type, text
from opforge.readers.onnx.walker import Place, Scope, Walker, standard_opset
from opforge.readers.outputs import choose_outputs, finish_graph
from opforge.readers.schemas import parse

_BLOCKED = "com.microsoft.nchwc"


class _ModelTrace(Trace):
    """Notes the sizes that the model requires to be 1, which settles the rank of a `Squeeze` without axes."""

    def __init__(self) -> None:
        super().__init__()
        self.is_one: dict[Size, bool] = {}

    def add_condition(self, condition: Condition) -> None:
        super().add_condition(condition)
        if condition.exact:
            self.is_one.update({1 + condition.size: True, 1 - condition.size: True})


def read(path: Path, outputs: Sequence[str] | None) -> Graph:
    model = parse(ModelProto, read_program(path), "an ONNX model")
    if not model.HasField("graph"):
        raise ModelError("this is not an ONNX model, or it is truncated: it has no graph")
    graph, functions = model.graph, Functions(model.functions)
    known = {value.name for value in (*graph.input, *graph.initializer)}.union(*[node.output for node in graph.node])
    names = choose_outputs([text(value.name) for value in graph.output], outputs, known - {""})
    nodes = list(graph.node) if outputs is None else needed(graph.node, names)
    walker = Walker(Storage(path), functions, functions.measure(nodes).nodes)
    used = list(functions.operator_nodes(nodes))
    if any(node.domain == _BLOCKED for node in used):
        raise ModelError(
            "ONNX Runtime's optimiser laid this model out in blocks of channels (NCHWc), whose size depends on the"
            " processor and is not in the file. Use the source model, or optimise it at the level ORT_ENABLE_EXTENDED"
        )
    require_supported("ONNX", map(operator_name, used), OPERATORS, unsupported_attributes(used))
    opset = standard_opset(model.opset_import)
    if opset is None and not model.functions:
        raise ModelError("the model must name one opset of the standard operators, got none")
    with _ModelTrace() as trace:
        scope: Scope = ChainMap(walker.initializers(graph))
        # Older files list their weights among the inputs too.
        inputs = [info for info in graph.input if info.name not in scope]
        symbols: dict[str, Dim] = {}
        for info in inputs:
            scope[info.name] = trace.input(text(info.name), input_type(info, symbols))
        results = walker.run(Place(walker, nodes, names, scope, opset, is_one=trace.is_one))
        for name, result in zip(names, results, strict=True):
            if not isinstance(result, Value):
                raise ModelError(
                    f"the output {name!r} is a sequence or an optional, but a model's outputs must be tensors"
                )
        finished = finish_graph(trace, names, results, drop_unused_inputs=outputs is not None)
    return finished.with_metadata({_decoded(entry.key): _decoded(entry.value) for entry in model.metadata_props})


def _decoded(metadata: str | bytes) -> str:
    """Metadata that is not UTF-8 is no reason to refuse a model."""
    return metadata if isinstance(metadata, str) else metadata.decode(errors="replace")
