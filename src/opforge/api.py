"""Entry points that choose a reader or a backend, and import it on first use."""

import importlib
import os
from collections.abc import Sequence

from opforge.core.errors import ArgumentError
from opforge.core.extras import import_extra
from opforge.core.graph import Graph, require_graph
from opforge.core.program import Program

# Each backend's module, which has `compile_graph`, and the extra that it needs.
BACKENDS = {
    "native": ("opforge.backends.native", ""),
    "openvino": ("opforge.backends.openvino", "openvino"),
    "onnxruntime": ("opforge.backends.onnx.runtime", "onnxruntime"),
}
# Each file extension's module, which has `save_graph`, and the extra that it needs.
WRITERS = {".onnx": ("opforge.backends.onnx", "onnx"), ".xml": ("opforge.backends.openvino", "openvino")}


def compile(graph: Graph, backend: str = "native") -> Program:
    """A reusable, thread-safe program that runs `graph` on "native", "openvino" or "onnxruntime".

    >>> import opforge as of
    >>> program = compile(of.trace(lambda x: of.reverse(x, 0) + 1, of.TensorType("int64", ("N",))))
    >>> program([1, 2, 3])
    (array([4, 3, 2]),)
    """
    require_graph("compile", graph)
    if backend not in BACKENDS:
        raise ArgumentError(f"compile: backend must be one of {', '.join(map(repr, BACKENDS))}, got {backend!r}")
    program: Program = import_extra(*BACKENDS[backend], f"the {backend} backend").compile_graph(graph)
    return program


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write `graph` as ONNX (`.onnx`) or OpenVINO IR (`.xml`, with a `.bin` beside it), whole or not at all."""
    require_graph("save", graph)
    extension = os.path.splitext(path)[1].lower()
    if extension not in WRITERS:
        raise ArgumentError(f"save: the path must end in {' or '.join(WRITERS)}, got {os.fspath(path)!r}")
    import_extra(*WRITERS[extension], f"writing {extension} files").save_graph(graph, path)


def load(path: str | os.PathLike[str], *, outputs: Sequence[str] | None = None) -> Graph:
    """Read a Paddle, ONNX or MindIR model from a file, or from the folder that holds it.

    `outputs` names the values to return in place of the model's own outputs.
    """
    graph: Graph = importlib.import_module("opforge.readers.formats").load_graph(path, outputs)
    return graph
