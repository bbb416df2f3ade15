"""Running a graph on OpenVINO's CPU plugin."""

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.backends.common.calls import Lowered
from opforge.backends.common.foreign import ForeignProgram
from opforge.backends.openvino import integers
from opforge.backends.openvino.model import build_model
from opforge.backends.openvino.recurrent import is_sequence_node
from opforge.backends.openvino.rules import OPENVINO
from opforge.core.extras import without_usage_reports
from opforge.core.graph import Graph
from opforge.core.program import Program
from opforge.core.threads import get_num_threads
from opforge.core.types import Array
from opforge.transforms.simplify import simplify

with without_usage_reports():
    import openvino as ov

# The plugin generates code for each new shape and keeps it: about 3 MB for a recurrent node, far less for others.
_LEAST_RECURRENT_KERNELS, _LEAST_KERNELS, _MOST_KERNELS = 112, 512, 5000
_SHAPES_PER_LAYER = 64
# oneDNN keeps another 1024 for the whole process, unless this variable says otherwise when it starts.
_SHARED_CACHE, _SHARED_KERNELS = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", 64


def compile_graph(graph: Graph) -> Program:
    return ForeignProgram(simplify(graph), OPENVINO, "OpenVINO", _Session)


@functools.cache
def _core() -> Any:
    core = ov.Core()
    if _SHARED_CACHE not in os.environ:
        # Only while a first convolution starts OpenVINO's copy of oneDNN: PyTorch has its own, which reads it too.
        os.environ[_SHARED_CACHE] = str(_SHARED_KERNELS)
        try:
            x = ov.op.Parameter(ov.Type.f32, ov.Shape([1, 2, 2]))
            y = ov.opset1.convolution(x, np.ones((2, 2, 2), np.float32), [1], [0], [0], [1])
            core.compile_model(ov.Model([y], [x]), "CPU", {"INFERENCE_NUM_THREADS": 1})
        finally:
            os.environ.pop(_SHARED_CACHE, None)
    return core


def compile_model(model: Any, *, float32: bool = True, **settings: Any) -> Any:
    """`float32` overrides the default precision, which is less on processors with bfloat16 or float16 arithmetic."""
    precision = {"INFERENCE_PRECISION_HINT": "f32"} if float32 else {}
    return _core().compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": get_num_threads()} | precision | settings)


def _kernels_to_keep(lowered: Lowered) -> int:
    """The size of the plugin's cache for each kind of kernel. Layers of one shape share an entry."""
    calls = list(lowered.walk())
    is_recurrent = any(map(is_sequence_node, calls))
    layers = {
        (call.op_type, *[x.shape for x in call.inputs if x is not None])
        for call in calls
        if "Convolution" in call.op_type or (call.op_type == "MatMul" and not is_recurrent)
    }
    least = _LEAST_RECURRENT_KERNELS if is_recurrent else _LEAST_KERNELS
    return min(max(_SHAPES_PER_LAYER * len(layers), least), _MOST_KERNELS)


class Compiled:
    """A compiled model, which must not be called again once a call has failed."""

    def __init__(self, model: Any) -> None:
        self._model = model
        # The buffer of an output that optimisation has turned into an input would be the array of an earlier call.
        sources = [result.input_value(0).get_node() for result in model.get_runtime_model().get_results()]
        self._shares = all(node.get_type_name() != "Parameter" for node in sources)
        # On a stream of one thread, OpenVINO 2026.5's `infer` swallows every error, then returns old results or
        # crashes. The plugin can choose such a stream by itself, where it finds only one core.
        self._waits = model.get_property("INFERENCE_NUM_THREADS") == 1
        # A request serves one call at a time, and a signal handler can start a second.
        self._idle: list[Any] = []

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        request = self._idle.pop() if self._idle else self._model.create_infer_request()
        # OpenVINO shares only writable arrays. Others it copies into the last call's, which belong to that caller.
        arrays = [x if x.flags.writeable else x.copy() for x in arrays]
        if self._waits:
            request.start_async(arrays, share_inputs=self._shares)
            request.wait()
            results = [tensor.data.copy() for tensor in request.output_tensors]
        else:
            outputs = request.infer(arrays, share_inputs=self._shares)
            results = [outputs[position] for position in range(len(request.model_outputs))]
        self._idle.append(request)
        return results


class _Session:
    """Runs a lowered model, and compiles it again after a call that fails.

    In OpenVINO 2026.5 a node that has refused its arguments remembers them as checked. Given them again it keeps its
    previous shape, and the nodes after it may write out of bounds. All the requests of a model share that state.
    """

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self._narrowed = [
            (i, value.name) for i, value in enumerate(lowered.inputs) if integers.is_narrowed(value.dtype)
        ]
        self._settings: dict[str, Any] = {
            "INFERENCE_NUM_THREADS": get_num_threads(),
            "CPU_RUNTIME_CACHE_CAPACITY": _kernels_to_keep(lowered),
        }
        if get_num_threads() == 1:
            # Without a stream, `infer` computes on the caller's thread alone, and raises its errors.
            self._settings["NUM_STREAMS"] = 0
        # The plugin runs a model's calls one after another in any case.
        self._turn = threading.RLock()
        self._compiled: Compiled | None = self._compile()

    def _compile(self) -> Compiled:
        return Compiled(compile_model(build_model(self._lowered), **self._settings))

    def __call__(self, arrays: list[Array]) -> Sequence[Array]:
        for position, name in self._narrowed:
            if (value := integers.misfit(arrays[position])) is not None:
                raise OverflowError(f"input {name!r} holds {value}, which it would cut to 32 bits")
        with self._turn:
            compiled = self._compiled = self._compiled or self._compile()
            try:
                return compiled.run(arrays)
            except RuntimeError:
                self._compiled = None
                raise
