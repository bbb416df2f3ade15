"""The ways in which a graph reaches another runtime."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import openvino

import opforge as of

PROGRAMS = ("openvino", "onnxruntime")
FILES = ("xml", "onnx", "onnx in openvino")
ROUTES = PROGRAMS + FILES

CORE = openvino.Core()


def typed(*arrays, symbolic=False):
    """The arrays' types. With `symbolic`, axes of one size share a name."""
    return [of.TensorType(x.dtype, [f"n{size}" if symbolic else size for size in x.shape]) for x in arrays]


def runner(graph, route):
    """A function from input arrays to output arrays. A saved file is run by the runtime alone."""
    if route in PROGRAMS:
        return of.compile(graph, route)
    names = [value.name for value in graph.inputs]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.xml" if route == "xml" else "model.onnx")
        of.save(graph, path)
        if route == "onnx":
            onnx.checker.check_model(path, full_check=True)
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = of.get_num_threads(), 4
            session = onnxruntime.InferenceSession(path, options)
            return lambda *arrays: session.run(None, dict(zip(names, map(np.asarray, arrays), strict=True)))
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": of.get_num_threads()}
        compiled = CORE.compile_model(CORE.read_model(path), "CPU", settings)
    kept, request = {name for port in compiled.inputs for name in port.get_names()}, compiled.create_infer_request()

    def run(*arrays):
        # As `compiled(...)` does, this shares the arrays and reuses a request. It also raises errors on one thread.
        inputs = {name: np.require(x, requirements=("C", "W")) for name, x in zip(names, arrays, strict=True)}
        request.start_async({name: x for name, x in inputs.items() if name in kept}, share_inputs=True)
        request.wait()
        return [tensor.data.copy() for tensor in request.output_tensors]

    return run
