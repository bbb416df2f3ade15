"""Single-node ONNX models, and the peers that run them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import openvino

import opforge as of

Arrays = Mapping[str, Any]


def onnx_model(nodes: Sequence[Any], inputs: Arrays, outputs: Sequence[str], constants: Arrays | None = None) -> bytes:
    """A model with static shapes: both runtimes optimise those best, and OpenVINO ignores lengths otherwise."""
    helper = onnx.helper
    typed = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in inputs.items()
    ]
    initializers = [onnx.numpy_helper.from_array(x, name) for name, x in (constants or {}).items()]
    graph = helper.make_graph(
        nodes, "row", typed, [helper.make_empty_tensor_value_info(name) for name in outputs], initializers
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return onnx.shape_inference.infer_shapes(model).SerializeToString()


def onnx_session(model: bytes | Path, threads: int | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or of.get_num_threads(), 3
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def on_onnxruntime(model: bytes, inputs: Arrays) -> Callable[[], Any]:
    session = onnx_session(model)
    names = [output.name for output in session.get_outputs()]
    return lambda: session.run(names, inputs)


def on_openvino(model: bytes, inputs: Arrays) -> Callable[[], Any]:
    """Inputs are shared, and results are written straight into new arrays."""
    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": of.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
    }
    compiled = core.compile_model(core.read_model(model), "CPU", settings)
    request = compiled.create_infer_request()
    types = [(tuple(output.shape), output.element_type.to_dtype()) for output in compiled.outputs]

    def run() -> Any:
        results = [np.empty(*type) for type in types]
        for position, result in enumerate(results):
            request.set_output_tensor(position, openvino.Tensor(result, shared_memory=True))
        request.infer(inputs, share_inputs=True, share_outputs=True)
        return results

    return run
