"""Turning a graph of whole signals into one of chunks, with states that carry the past from chunk to chunk.

    graph(x):                                   graph(x, state_0, state_1):
      a = conv(x, w, pads=(2, 0))                 joined = concat(state_0, x)
      y, _ = gru(a)                               y, h = gru(conv(joined, w), h0=state_1)
      return y                                    return y, joined[-2:], h

`preparing` and `indexing` remove what exporters put in the way. `following` then walks the graph and collects the
obstacles, with `rules` for the operators that work along time and `links` for the others. `timeline` keeps the
steps in line.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.core.errors import ArgumentError, DTypeError, ModelError, ShapeError
from opforge.core.graph import Graph, require_graph
from opforge.core.replay import rebuild
from opforge.core.streams import STATES_KEY, recorded_states
from opforge.core.types import TensorType, as_int, check_axis, known_shape
from opforge.transforms.streaming.following import Follower
from opforge.transforms.streaming.preparing import prepared


class Chunked(NamedTuple):
    """`output_axes` has the time axis of each old output, or None. `history` is the steps that all windows keep."""

    graph: Graph
    input_axes: dict[str, int]
    output_axes: tuple[int | None, ...]
    history: int


def streaming(graph: Graph, axes: Mapping[str, int]) -> Graph:
    """`graph` for chunks of any length. `axes` has the time axis of each input that arrives in chunks.

    States become further inputs and outputs, after the old ones, and start as zeros. `program.stream()` carries them.
    One `ModelError` names each node that looks ahead or across all of time, or is not known to be local in time.

    >>> import opforge as of
    >>> graph = of.trace(lambda x: of.ops.cumulative_sum(x), of.TensorType("int64", ("T",)))
    >>> stream = of.compile(streaming(graph, {"x": 0})).stream()
    >>> stream([1, 2]), stream([3])
    ((array([1, 3]),), (array([6]),))
    """
    return chunked(graph, axes).graph


def chunked(graph: Graph, axes: Mapping[str, int]) -> Chunked:
    axes = _checked_axes(graph, axes)
    whole, length = _with_one_length(graph, axes)
    whole = prepared(whole, length, dims.symbols_of(tuple([x.shape for x in whole.inputs if x.name in axes])))
    follower = Follower(whole, axes, length, filled=False)
    if follower.chunks.needs_a_step and not follower.obstacles:
        follower = Follower(whole, axes, length, filled=True)
    if follower.result is None:
        raise ModelError(f"streaming: the model cannot run in chunks: {'; '.join(follower.obstacles)}")
    result = follower.result
    added = zip(result.inputs[len(graph.inputs) :], result.outputs[len(graph.outputs) :], strict=True)
    states = recorded_states(graph) | {x.name: y.name for x, y in added}
    result = result.with_metadata({**graph.metadata, STATES_KEY: json.dumps(states)})
    return Chunked(result, axes, follower.output_axes, follower.chunks.history)


def _checked_axes(graph: Graph, axes: Mapping[str, int]) -> dict[str, int]:
    require_graph("streaming", graph)
    if not isinstance(axes, Mapping):
        raise DTypeError(f"streaming: axes must be a dict from inputs' names to time axes, got {type(axes).__name__}")
    inputs = {x.name: x for x in graph.inputs}
    if not axes or not axes.keys() <= inputs.keys():
        raise ArgumentError(f"streaming: axes must name one or more of the inputs {list(inputs)}, got {list(axes)}")
    checked = {}
    for name, axis in axes.items():
        rank = len(known_shape(f"streaming: input {name!r}", inputs[name]))
        checked[name] = check_axis(f"streaming: for input {name!r}, axis", as_int("streaming", "an axis", axis), rank)
    return checked


def _with_one_length(graph: Graph, axes: Mapping[str, int]) -> tuple[Graph, Size]:
    """The graph with one size for all time axes, and that size."""
    sizes = {x.name: (x.shape or ())[axes[x.name]] for x in graph.inputs if x.name in axes}
    fixed = {size for size in sizes.values() if not isinstance(size, Dim) or size.name is None}
    length = next(iter(fixed or sizes.values()))
    if len(fixed) > 1 or (isinstance(length, Dim) and length.name is None):
        raise ShapeError(f"streaming: the time axes must have one size, a number or a plain symbol, got {sizes}")
    if isinstance(length, int) and length < 2:
        remedy = "if the model has its states as inputs and outputs, program.stream(states) carries them"
        raise ShapeError(f"streaming: the time axis is fixed at {length}, so there is no signal to cut; {remedy}")
    renamed = {str(size): length for size in sizes.values() if isinstance(size, Dim)}
    for x in graph.inputs:
        for axis, size in enumerate(x.shape or ()):
            if axes.get(x.name) != axis and not renamed.keys().isdisjoint(dims.symbols_of(size)):
                remedy = "an input can have only one" if x.name in axes else "name its time axis too"
                raise ShapeError(f"streaming: axis {axis} of input {x} is as long as the signal; {remedy}")
    if all(size == length for size in sizes.values()):
        return graph, length
    return rebuild(graph, types=[TensorType(x.dtype, dims.substitute(x.shape, renamed)) for x in graph.inputs]), length
