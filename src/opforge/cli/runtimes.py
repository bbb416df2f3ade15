"""Running a file in its own runtime, as its users will, without the checks that our programs add.

Each function loads a model and returns what runs it, from inputs by name to outputs in order. They are called in a
`Worker`.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opforge.cli.array_files import Sample
from opforge.core.extras import import_extra
from opforge.core.threads import get_num_threads
from opforge.core.types import Array

Runner = Callable[[Sample], Sequence[Array]]


def in_onnxruntime(model: Path | bytes) -> Runner:
    runtime = import_extra("onnxruntime", "onnxruntime", "running an ONNX file")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    options.log_severity_level = 4  # Whatever it would log as an error, it also raises.
    # Else a product with dequantised weights rounds its other operand to 8 bits too, which the file does not ask for.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda sample: list(session.run(None, sample))


def in_openvino(path: Path) -> Runner:
    runtime = import_extra("opforge.backends.openvino.runtime", "openvino", "running an OpenVINO file")
    compiled = runtime.Compiled(runtime.compile_model(str(path)))
    return lambda sample: list(compiled.run(list(sample.values())))


def in_paddle(program: Path, weights: Path | None) -> Runner:
    """`weights` is None where each parameter has a file of its own. Ragged tensors are passed and returned padded."""
    inference = import_extra("paddle.inference", "", "running a Paddle program")
    config = inference.Config(str(program.parent)) if weights is None else inference.Config(str(program), str(weights))
    config.disable_glog_info()
    # The reference is the program as it is written, without the predictor's rewrites.
    config.switch_ir_optim(False)
    config.disable_mkldnn()
    predictor = inference.create_predictor(config)
    names = predictor.get_input_names()

    def run(sample: Sample) -> list[Array]:
        steps = 0
        for name in names:
            array, handle = sample[name], predictor.get_input_handle(name)
            if f"{name}_lengths" in sample and f"{name}_lengths" not in names:
                lengths, steps = sample[f"{name}_lengths"], max(steps, array.shape[1])
                array = array[np.arange(array.shape[1]) < lengths[:, None]]
                handle.set_lod([[0, *np.cumsum(lengths).tolist()]])
            handle.copy_from_cpu(array)
        predictor.run()
        return [_padded(predictor.get_output_handle(name), steps) for name in predictor.get_output_names()]

    return run


def _padded(handle: Any, steps: int) -> Array:
    array: Array = handle.copy_to_cpu()
    if not steps or not handle.lod():
        return array
    lengths = np.diff(handle.lod()[-1]).astype(np.int64)
    padded = np.zeros((len(lengths), steps, *array.shape[1:]), array.dtype)
    padded[np.arange(steps) < lengths[:, None]] = array
    return padded


def in_mindspore(path: Path) -> Runner:
    runtime = import_extra("mindspore", "", "running a MindIR file")
    runtime.set_context(mode=runtime.GRAPH_MODE)
    cell = runtime.nn.GraphCell(runtime.load(str(path)))

    def flat(result: Any) -> list[Array]:
        if isinstance(result, tuple | list):
            return [array for part in result for array in flat(part)]
        return [np.asarray(result.asnumpy() if hasattr(result, "asnumpy") else result)]

    return lambda sample: flat(cell(*map(runtime.Tensor, sample.values())))
