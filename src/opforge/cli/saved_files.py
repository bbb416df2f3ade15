"""Running a written file in its own runtime, as its users will, without the checks that our programs add."""

from collections.abc import Callable, Sequence
from pathlib import Path

from opforge.core.extras import import_extra
from opforge.core.types import Array

Runner = Callable[[Sequence[Array]], Sequence[Array]]


def in_onnxruntime(path: Path) -> Runner:
    runtime = import_extra("onnxruntime", "onnxruntime", "running an ONNX file")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Whatever it would log as an error, it also raises.
    session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda arrays: list(session.run(None, dict(zip(names, arrays, strict=True))))


def in_openvino(path: Path) -> Runner:
    runtime = import_extra("opforge.backends.openvino.runtime", "openvino", "running an OpenVINO file")
    run: Runner = runtime.Compiled(runtime.compile_model(str(path))).run
    return run
