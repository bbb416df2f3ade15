"""Running graphs on OpenVINO, and writing them as its IR. Only those two steps import `openvino`."""

import os

from opforge.backends.common import lowering
from opforge.backends.openvino.rules import OPENVINO
from opforge.core.extras import import_extra
from opforge.core.graph import Graph
from opforge.core.operator import Operator
from opforge.core.program import Program


def compile_graph(graph: Graph) -> Program:
    runtime = import_extra("opforge.backends.openvino.runtime", "openvino", "the openvino backend")
    program: Program = runtime.compile_graph(graph)
    return program


def save_graph(
    graph: Graph, path: str | os.PathLike[str], *, half_weights: bool = False, runtime_precision: bool = False
) -> None:
    writer = import_extra("opforge.backends.openvino.model", "openvino", "writing .xml files")
    writer.save_graph(graph, path, half_weights, runtime_precision)


def unsupported(graph: Graph) -> list[str]:
    """What stops a graph from running on OpenVINO, with reasons."""
    return lowering.problems(graph, OPENVINO)


def support(op: str | Operator) -> str:
    """How an operator is lowered: "direct", "decomposed" or "no"."""
    return lowering.support_of(op, OPENVINO)
