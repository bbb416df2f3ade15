"""Single-node ONNX models, and the peers that run them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import opforge as of
from benchmarks.problems import ONNX_GATES, Problem, time_major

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


def layer_model(problem: Problem, state: Any = None) -> tuple[bytes, Arrays, Callable[[Any], Any]]:
    """One recurrent node, its inputs, and a function from its results to a batch-major `y`."""
    order, states = ONNX_GATES[problem.cell], 2 if problem.cell == "lstm" else 1
    w, r, *biases = (np.concatenate([np.split(w, len(order), 1)[gate] for gate in order], 1) for w in problem.weights)
    feed = {"x": time_major(problem.x)}
    feed |= {} if problem.is_full else {"lengths": problem.lengths.astype(np.int32)}
    feed |= {} if state is None else dict.fromkeys(["h0", "c0"][:states], state)
    outputs = ["y", "h", "c"][: 1 + states]
    node = onnx.helper.make_node(
        problem.cell.upper(),
        ["x", "w", "r", "b", *(name if name in feed else "" for name in ["lengths", "h0", "c0"][: 1 + states])],
        outputs,
        hidden_size=problem.hidden,
        direction="bidirectional" if problem.directions == 2 else "forward",
        **({"linear_before_reset": 1} if problem.cell == "gru" else {}),
    )
    model = onnx_model([node], feed, outputs, {"w": w, "r": r, "b": np.concatenate(biases, 1)})

    def as_ours(results: Any) -> Any:
        return results[0].transpose(2, 0, 1, 3).reshape(problem.dy.shape)

    return model, feed, as_ours


def onnx_session(model: bytes | Path, threads: int | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or of.get_num_threads(), 3
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def on_onnxruntime(model: bytes, inputs: Arrays, threads: int | None = None) -> Callable[[], Any]:
    session = onnx_session(model, threads)
    names = [output.name for output in session.get_outputs()]
    return lambda: session.run(names, inputs)


def on_openvino(model: bytes, inputs: Arrays) -> Callable[[], Any]:
    """Inputs are shared, and results are written straight into new arrays."""
    # The scaling suite also runs where only ONNX Runtime is installed.
    import openvino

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
