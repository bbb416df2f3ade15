"""Small ONNX files from text, and ONNX Runtime as the oracle for them."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import opforge as of
from opforge.testing import assert_matches

BACKENDS = ("native", "onnxruntime", "openvino")


def parsed(text, opset=20, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "custom": 1]> graph {text}')
    for name, data in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(data), name))
    return model


def saved(folder, model):
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def load(folder, text, opset=20, **initializers):
    return of.load(saved(folder, parsed(text, opset, **initializers)))


def by_onnx_runtime(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(path), options)
    return session.run(None, {info.name: x for info, x in zip(session.get_inputs(), inputs, strict=True)})


def assert_runs_like_onnx_runtime(path, *cases, backends=("native",)):
    """Each case is a list of inputs. Returns the graph."""
    graph, expected = of.load(path), [by_onnx_runtime(path, inputs) for inputs in cases]
    for backend in backends:
        program = of.compile(graph, backend)
        for inputs, outputs in zip(cases, expected, strict=True):
            assert_matches(program(*inputs), outputs)
    return graph
