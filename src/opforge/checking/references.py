"""What a written file is held to: its source in the source's own runtime, or else our native program.

A reference also has a *shaken* form, whose weights are moved by a few roundings. The change in its outputs shows how
large a difference rounding alone can explain. For an ONNX source, that measure does not depend on our reader.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opforge import api
from opforge.checking import runtimes
from opforge.checking.differences import resolution
from opforge.checking.requests import Request
from opforge.checking.runtimes import Runner
from opforge.core import dtypes
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Value
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import rebuild, with_nested
from opforge.core.types import Array
from opforge.ops.recurrent.quantized import INT8_LAYER
from opforge.readers.formats import MINDIR, ONNX, PADDLE, Model
from opforge.transforms.decompose import decompose_where
from opforge.transforms.prune import prune

# Smaller constants are mostly settings, such as an exponent or the scales of a resize, and not weights.
_LEAST_WEIGHTS = 9


class Reference(NamedTuple):
    """`runtime` is None for the native program. `load_shaken` takes the share by which to move the weights."""

    runtime: str | None
    load: Callable[[], Runner]
    load_shaken: Callable[[float], Runner]

    @property
    def label(self) -> str:
        return "the native program" if self.runtime is None else f"the source in {self.runtime}"


def native_reference(request: Request, *, int8: bool = False) -> Reference:
    load = functools.partial(_native, request, int8)
    return Reference(None, functools.partial(load, 0), load)


def source_reference(request: Request, model: Model) -> Reference | None:
    """None where the source's runtime is not installed, or cannot return the values that were selected."""
    native = native_reference(request)
    if model.format is ONNX and find_spec("onnxruntime"):
        load = functools.partial(_onnx, model.path, request.outputs, [value.name for value in model.graph.inputs])
        return Reference("ONNX Runtime", functools.partial(load, 0), load)
    if model.format is PADDLE and not request.outputs and find_spec("paddle"):
        ranks = [value.ndim for value in model.graph.outputs]
        load = functools.partial(runtimes.in_paddle, model.path, model.files, ranks)
        return native._replace(runtime="Paddle", load=load)
    if model.format is MINDIR and not request.outputs and find_spec("mindspore"):
        return native._replace(runtime="MindSpore", load=functools.partial(runtimes.in_mindspore, model.path))
    return None


def watching(request: Request, choose: Callable[[Graph], Sequence[Value]]) -> Runner:
    """Runs the native program for the inner values that `choose` picks, which must all differ."""
    graph = request.load().graph
    program = api.compile(rebuild(prune(graph, choose(graph))), stored_int8=False, interpret=True)
    return lambda sample: program(*sample.values())


def shaken(array: Array, share: float, random: np.random.Generator) -> Array:
    """Each number moved by up to `share` of itself, or two roundings. Whole ones stay, as they may be ids or counts."""
    if not dtypes.is_inexact(array.dtype):
        return array
    share = max(share, 2 * resolution(dtypes.name_of(array.dtype)))
    with np.errstate(all="ignore"):
        moved = (array * random.uniform(1 - share, 1 + share, array.shape)).astype(array.dtype)
        return np.where(np.isfinite(moved) & (array != np.rint(array)), moved, array)


def _native(request: Request, int8: bool, share: float) -> Runner:
    graph = request.load().graph
    if int8:
        # As in a library, only the weights are rounded.
        graph = decompose_where(api.compile(graph, int8=True).graph, lambda op, inputs, attrs: op is INT8_LAYER)
    program = api.compile(
        _shaken_graph(graph, share, np.random.default_rng(0)) if share else graph, stored_int8=False, interpret=True
    )
    return lambda sample: program(*sample.values())


def _shaken_graph(graph: Graph, share: float, random: np.random.Generator) -> Graph:
    def moved(x: Value) -> Any:
        if x.constant is None or x.constant.size < _LEAST_WEIGHTS:
            return x
        return x.trace.constant(shaken(x.constant, share, random), copy=False)

    def rewrite(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
        nested = with_nested(attrs, lambda body: _shaken_graph(body, share, random))
        return apply(op, [moved(x) for x in inputs], nested)

    return rebuild(graph, rewrite)


def _onnx(path: Path, selected: Sequence[str] | None, inputs: Sequence[str], share: float) -> Runner:
    if not selected and not share:
        return runtimes.in_onnxruntime(path)
    import onnx

    from opforge.readers.onnx.structure import needed

    model, random = onnx.load(path), np.random.default_rng(0)
    graph = model.graph
    if selected:
        nodes, kept = needed(graph.node, selected), [info for info in graph.input if info.name in inputs]
        outputs = [onnx.ValueInfoProto(name=name) for name in selected]
        graph.CopyFrom(onnx.helper.make_graph(nodes, "selected", kept, outputs, graph.initializer))
    for tensor in _tensors(graph) if share else ():
        array = onnx.numpy_helper.to_array(tensor)
        if array.size >= _LEAST_WEIGHTS:
            tensor.CopyFrom(onnx.numpy_helper.from_array(shaken(array, share, random), tensor.name))
    return runtimes.in_onnxruntime(model.SerializeToString())


def _tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from _tensors(attribute.g)
