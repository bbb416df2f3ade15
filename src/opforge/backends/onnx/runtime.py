"""Running a graph on ONNX Runtime's CPU provider."""

import tempfile
from pathlib import Path

from opforge.backends.common.calls import Lowered
from opforge.backends.common.foreign import ForeignProgram, Runner
from opforge.backends.onnx.rules import ONNX
from opforge.backends.onnx.writer import Writer
from opforge.core.extras import without_usage_reports
from opforge.core.graph import Graph, Value
from opforge.core.program import Program
from opforge.core.threads import get_num_threads
from opforge.transforms.simplify import simplify

with without_usage_reports():
    import onnxruntime

_FATAL_ONLY = 4
_PROVIDERS = ["CPUExecutionProvider"]


def compile_graph(graph: Graph) -> Program:
    return ForeignProgram(simplify(graph), ONNX, "ONNX Runtime", _load)


def _load(lowered: Lowered) -> Runner:
    # Names by position cannot clash, whatever the graph calls its values.
    inputs, outputs = (
        [Value(value.trace, f"{role}_{position}", value.type) for position, value in enumerate(values)]
        for role, values in (("input", lowered.inputs), ("output", lowered.outputs))
    )
    writer, options = Writer(lowered, inputs, outputs), onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    # Else a product with dequantised weights rounds its other operand to 8 bits too.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    # Its errors reach the caller as exceptions, so it need not print them too.
    options.log_severity_level = _FATAL_ONLY
    if writer.is_large:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            writer.write(path := Path(folder, "model.onnx"))
            session = onnxruntime.InferenceSession(path, options, _PROVIDERS)
    else:
        session = onnxruntime.InferenceSession(writer.serialize(), options, _PROVIDERS)
    input_names, output_names = ([value.name for value in values] for values in (inputs, outputs))
    return lambda arrays: session.run(output_names, dict(zip(input_names, arrays, strict=True)))
