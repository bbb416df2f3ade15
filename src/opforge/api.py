"""Entry points that choose a reader or a backend, and import it on first use."""

import importlib
import os
from collections.abc import Sequence

from opforge.core.errors import ArgumentError
from opforge.core.extras import import_extra
from opforge.core.graph import Graph, require_graph
from opforge.core.program import Program
from opforge.core.types import as_int
from opforge.transforms.narrowing import in_float32

# Each backend's module, which has `compile_graph`, and the extra that it needs.
BACKENDS = {
    "native": ("opforge.backends.native", ""),
    "openvino": ("opforge.backends.openvino", "openvino"),
    "onnxruntime": ("opforge.backends.onnx.runtime", "onnxruntime"),
}
# Each file extension's module, which has `save_graph`, and the extra that it needs.
WRITERS = {".onnx": ("opforge.backends.onnx", "onnx"), ".xml": ("opforge.backends.openvino", "openvino")}


def compile(
    graph: Graph, backend: str = "native", *, int8: bool = False, stored_int8: bool = True, interpret: bool = False
) -> Program:
    """A reusable, thread-safe program that runs `graph` on "native", "openvino" or "onnxruntime".

    On "native", recurrent layers whose weights a model stores in int8 run on the int8 kernels. `int8=True` rounds the
    other layers' weights too, for faster inference, and `stored_int8=False` computes every layer in floats.
    A small graph becomes one function for its shapes. With `interpret` it runs node by node, and starts sooner.

    >>> import opforge as of
    >>> program = compile(of.trace(lambda x: of.reverse(x, 0) + 1, of.TensorType("int64", ("N",))))
    >>> program([1, 2, 3])
    (array([4, 3, 2]),)
    """
    require_graph("compile", graph)
    if backend not in BACKENDS:
        raise ArgumentError(f"compile: backend must be one of {', '.join(map(repr, BACKENDS))}, got {backend!r}")
    options = ({"int8": True} if int8 else {}) | ({} if stored_int8 else {"stored_int8": False})
    options |= {"interpret": True} if interpret else {}
    given = " and ".join(f"{name}={value}" for name, value in options.items())
    if int8 and not stored_int8:
        raise ArgumentError(f"compile: {given} contradict each other")
    if options and backend != "native":
        raise ArgumentError(f"compile: {given} needs the 'native' backend, got {backend!r}")
    program: Program = import_extra(*BACKENDS[backend], f"the {backend} backend").compile_graph(graph, **options)
    return program


def save(
    graph: Graph,
    path: str | os.PathLike[str],
    *,
    opset: int | None = None,
    half_weights: bool = False,
    runtime_precision: bool = False,
    float32: bool = False,
) -> None:
    """Write `graph` as ONNX (`.onnx`) or OpenVINO IR (`.xml`, with a `.bin` beside it), whole or not at all.

    `opset` is ONNX's version, from 17 up; the default is 19. `half_weights` stores float32 weights as float16, which
    the file widens again before it computes. IR asks for float32 arithmetic, unless `runtime_precision` leaves the
    choice to OpenVINO, which takes bfloat16 or float16 on processors that have them. `float32` replaces float64, which
    OpenVINO lacks, in the whole graph, its inputs and outputs included.
    """
    require_graph("save", graph)
    extension = os.path.splitext(path)[1].lower()
    if extension not in WRITERS:
        raise ArgumentError(f"save: the path must end in {' or '.join(WRITERS)}, got {os.fspath(path)!r}")
    if opset is not None and extension != ".onnx":
        raise ArgumentError(f"save: opset applies only to .onnx files, got {os.fspath(path)!r}")
    if runtime_precision and extension != ".xml":
        raise ArgumentError(f"save: runtime_precision applies only to .xml files, got {os.fspath(path)!r}")
    options = {} if opset is None else {"opset": as_int("save", "opset", opset)}
    options |= {"runtime_precision": True} if runtime_precision else {}
    writer = import_extra(*WRITERS[extension], f"writing {extension} files")
    writer.save_graph(in_float32(graph) if float32 else graph, path, half_weights=bool(half_weights), **options)


def load(path: str | os.PathLike[str], *, outputs: Sequence[str] | None = None) -> Graph:
    """Read a Paddle, ONNX or MindIR model from a file, or from the folder that holds it.

    `outputs` names the values to return in place of the model's own outputs.
    """
    graph: Graph = importlib.import_module("opforge.readers.formats").load_graph(path, outputs)
    return graph
