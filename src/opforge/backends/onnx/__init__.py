"""Writing graphs as ONNX. Only writing a file imports `onnx`."""

import os

from opforge.backends.common import lowering
from opforge.backends.onnx.rules import ONNX
from opforge.core.extras import import_extra
from opforge.core.graph import Graph
from opforge.core.operator import Operator


def save_graph(
    graph: Graph, path: str | os.PathLike[str], *, opset: int = ONNX.opset, half_weights: bool = False
) -> None:
    writer = import_extra("opforge.backends.onnx.writer", "onnx", "writing .onnx files")
    writer.save_graph(graph, path, opset, half_weights)


def unsupported(graph: Graph) -> list[str]:
    """What stops a graph from being written as ONNX and run by ONNX Runtime, with reasons."""
    return lowering.problems(graph, ONNX)


def support(op: str | Operator) -> str:
    """How an operator is lowered: "direct", "decomposed" or "no"."""
    return lowering.support_of(op, ONNX)
