"""Running a graph on OpenVINO's CPU plugin."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import openvino as ov

from opforge.backends.foreign import ForeignProgram, Runner
from opforge.backends.lowering import Lowered
from opforge.backends.openvino import integers
from opforge.backends.openvino.model import build_model
from opforge.backends.openvino.rules import OPENVINO
from opforge.core.graph import Graph
from opforge.core.program import Program
from opforge.core.threads import get_num_threads
from opforge.core.types import Array
from opforge.transforms.simplify import simplify

_IDLE_REQUESTS = 8


def compile_graph(graph: Graph) -> Program:
    return ForeignProgram(simplify(graph), OPENVINO, "OpenVINO", _load)


@functools.cache
def _core() -> Any:
    return ov.Core()


def compile_model(model: Any) -> Any:
    """In float32, which is not the default on processors that have bfloat16 or float16 arithmetic."""
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": get_num_threads()}
    return _core().compile_model(model, "CPU", settings)


def _returns_an_input(compiled: Any) -> bool:
    """Whether optimisation left an output that is an input. Its buffer would be the array of an earlier call."""
    sources = [result.input_value(0).get_node() for result in compiled.get_runtime_model().get_results()]
    return any(node.get_type_name() == "Parameter" for node in sources)


def _load(lowered: Lowered) -> Runner:
    compiled = compile_model(build_model(lowered))
    narrowed = [(i, value.name) for i, value in enumerate(lowered.inputs) if integers.is_narrowed(value.dtype)]
    results = range(len(lowered.outputs))
    share = not _returns_an_input(compiled)
    # A request serves one call at a time.
    idle: collections.deque[Any] = collections.deque(maxlen=_IDLE_REQUESTS)

    def run(arrays: list[Array]) -> Sequence[Array]:
        for position, name in narrowed:
            if (value := integers.misfit(arrays[position])) is not None:
                raise OverflowError(f"input {name!r} holds {value}, which it would cut to 32 bits")
        try:
            request = idle.pop()
        except IndexError:
            request = compiled.create_infer_request()
        # OpenVINO shares only writable arrays. Others it copies into the last call's, which belong to that caller.
        outputs = request.infer([x if x.flags.writeable else x.copy() for x in arrays], share_inputs=share)
        idle.append(request)
        return [outputs[position] for position in results]

    return run
