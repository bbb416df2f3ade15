"""Running a file in its own runtime, as its users will, without the checks that our programs add.

Each function loads a model and returns what runs it, from inputs by name to outputs in order. They are called in a
`Worker`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opforge.checking.samples import Sample
from opforge.core.errors import ModelError
from opforge.core.extras import import_extra, without_usage_reports
from opforge.core.threads import get_num_threads
from opforge.core.types import Array

Runner = Callable[[Sample], Sequence[Array]]

_PADDLE_WEIGHTS = (".pdiparams", "__params__", "params")


def in_onnxruntime(model: Path | bytes) -> Runner:
    with without_usage_reports():
        runtime = import_extra("onnxruntime", "onnxruntime", "running an ONNX file")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    options.log_severity_level = 4  # Whatever it would log as an error, it also raises.
    # Else a product with dequantised weights rounds its other operand to 8 bits too, which the file does not ask for.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda sample: list(session.run(None, sample))


def in_openvino(path: Path, *, float32: bool = True) -> Runner:
    runtime = import_extra("opforge.backends.openvino.runtime", "openvino", "running an OpenVINO file")
    compiled = runtime.Compiled(runtime.compile_model(str(path), float32=float32))
    return lambda sample: list(compiled.run(list(sample.values())))


def in_paddle(program: Path, files: Collection[Path], ranks: Sequence[int | None]) -> Runner:
    """`files` make up the model. Ragged tensors are passed and returned padded, so the outputs have these `ranks`."""
    inference = import_extra("paddle.inference", "", "running a Paddle program")
    config = _paddle_config(inference.Config, program, files)
    names = inference.create_predictor(inference.Config(config)).get_input_names()

    def run(sample: Sample) -> list[Array]:
        # A predictor that has assigned by indices gives wrong results on its next run, in Paddle 2.6.2 and 3.3.1.
        predictor = inference.create_predictor(inference.Config(config))
        widths = {}
        for name in names:
            array, handle = sample[name], predictor.get_input_handle(name)
            if f"{name}_lengths" in sample and f"{name}_lengths" not in names:
                lengths = sample[f"{name}_lengths"]
                widths[tuple(lengths)] = array.shape[1]
                array = array[np.arange(array.shape[1]) < lengths[:, None]]
                handle.set_lod([[0, *np.cumsum(lengths).tolist()]])
            handle.copy_from_cpu(array)
        predictor.run()
        handles = map(predictor.get_output_handle, predictor.get_output_names())
        return [_padded(handle, rank, widths) for handle, rank in zip(handles, ranks, strict=True)]

    return run


def _paddle_config(new_config: Callable[..., Any], program: Path, files: Collection[Path]) -> Any:
    """Settings under which Paddle runs the program as it is written, without rewriting it."""
    weights = next((str(file) for file in files if (file.suffix or file.name).lower() in _PADDLE_WEIGHTS), "")
    # A Fluid folder may have a file for each parameter.
    config = new_config(str(program), weights) if weights or program.suffix else new_config(str(program.parent))
    config.disable_glog_info()
    config.switch_ir_optim(False)
    config.disable_mkldnn()
    if program.suffix.lower() == ".json":
        if not hasattr(config, "enable_new_ir"):
            raise ModelError("a .json program needs Paddle 3")
        # By default Paddle 3.3.1 folds constants, in a way that makes some loops endless.
        config.set_optimization_level(0)
    return config


def _padded(handle: Any, rank: int | None, widths: Mapping[tuple[int, ...], int]) -> Array:
    """An output. One that is ragged is padded like the input with the same lengths, or else to its longest row."""
    array: Array = handle.copy_to_cpu()
    if not handle.lod() or array.ndim == rank:
        return array
    lengths = np.diff(handle.lod()[-1]).astype(np.int64)
    steps = widths.get(tuple(lengths), lengths.max())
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
