"""The outline of a MindIR file."""

from pathlib import Path
from typing import Any

from opforge.core.errors import ModelError, OpforgeError
from opforge.readers import files, limits
from opforge.readers.mindir import schema
from opforge.readers.mindir.operators import OPERATORS
from opforge.readers.outlines import Outline, Port, Step
from opforge.readers.schemas import parse


def outline(path: Path) -> Outline:
    model = parse(schema.MESSAGES["Model"], files.read_program(path), "an unencrypted MindIR model")
    graph = model.graph
    if not graph.outputs:
        raise ModelError("it has no graph")
    limits.check_node_count(sum(len(each.nodes) for each in (graph, *model.functions)))
    primitives = {f"REF::{primitive.name}": primitive.op for primitive in model.primitives}

    def short(name: str) -> str:
        return name.removeprefix(f"{graph.name}:")

    def operator(node: Any) -> str:
        return str(primitives.get(node.op_type, "call" if node.op_type.startswith("REF::") else node.op_type))

    def port(info: Any) -> Port:
        try:
            return Port(short(info.name), schema.input_type(info))
        except OpforgeError:
            return Port(short(info.name))

    steps = [Step([operator(node)], [*map(short, node.inputs)], [*map(short, node.outputs)]) for node in graph.nodes]
    # The nodes of branches are counted, but their values cannot be selected.
    if inner := [operator(node) for function in model.functions for node in function.nodes]:
        steps.insert(0, Step(inner, (), ()))
    unsupported = frozenset(name for step in steps for name in step.operators) - {"Constant", "call", *OPERATORS}
    return Outline([*map(port, graph.inputs)], [*map(port, graph.outputs)], steps, unsupported)
