"""Small ONNX files from text, and ONNX Runtime as the oracle for them."""

from typing import NamedTuple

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


class Stored(NamedTuple):
    """An operand that the file holds, where others are inputs of the model."""

    array: np.ndarray


def one_node(folder, name, operands, outputs=1, version=20, free=1, **attributes):
    """The path of a model of one node, and its inputs. The first `free` sizes of each are symbols of their own."""
    make, (domain, _, op_type) = onnx.helper, name.rpartition(".")
    names = ["" if x is None else f"x{position}" for position, x in enumerate(operands)]
    given = {name: x for name, x in zip(names, operands, strict=True) if isinstance(x, np.ndarray)}
    inputs = [
        make.make_tensor_value_info(
            name, make.np_dtype_to_tensor_dtype(x.dtype), [None if i < free else n for i, n in enumerate(x.shape)]
        )
        for name, x in given.items()
    ]
    stored = [
        onnx.numpy_helper.from_array(np.asarray(x.array), name)
        for name, x in zip(names, operands, strict=True)
        if isinstance(x, Stored)
    ]
    results = [f"y{position}" for position in range(outputs)]
    node = make.make_node(op_type, names, results, domain=domain, **attributes)
    graph = make.make_graph([node], "one", inputs, list(map(make.make_empty_tensor_value_info, results)), stored)
    imports = [make.make_opsetid("", version), make.make_opsetid("com.microsoft", 1)]
    return saved(folder, make.make_model(graph, opset_imports=imports, ir_version=10)), list(given.values())
