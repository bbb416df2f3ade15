"""The model of `build` and `warmup`: one whose inputs have known shapes, and whose states stay with it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge.checking.requests import Request
from opforge.cli.models import open_model, time_axes
from opforge.core import dims
from opforge.core.errors import ArgumentError
from opforge.core.graph import Graph, Value
from opforge.core.streams import recorded_states, state_pairs, with_zero_states
from opforge.readers.formats import Model
from opforge.transforms.streaming import Chunked, chunked

# A checked signal has so many chunks, and so many steps beyond what the windows keep.
_LEAST_CHUNKS, _LEAST_STEPS = 3, 24


class Framed(NamedTuple):
    """`graph` takes one chunk of `model`'s signals. `shapes` are those of the inputs that are no states."""

    request: Request
    model: Model
    graph: Graph
    states: dict[str, str]
    shapes: dict[str, Any]
    chunks: Chunked | None

    @property
    def open_inputs(self) -> list[Value]:
        shapes = [(x, self.shapes[x.name]) for x in self.graph.inputs if x.name in self.shapes]
        return [x for x, shape in shapes if shape is None or dims.symbols_of(shape)]

    @property
    def length(self) -> int:
        """Of a chunk."""
        assert self.chunks is not None
        name, axis = next(iter(self.chunks.input_axes.items()))
        return int(self.shapes[name][axis])

    def all_shapes(self) -> list[tuple[int, ...]]:
        graph = self.graph
        given = [
            np.broadcast_to(np.zeros((), x.dtype), self.shapes[x.name]) if x.name in self.shapes else None
            for x in graph.inputs
        ]
        return [x.shape for x in with_zero_states(graph, state_pairs(graph, self.states), given)]

    def whole(self, *, of_any_length: bool) -> Request:
        """The source with all shapes fixed, for signals of several chunks."""
        shapes: dict[str, list[Any]] = {
            x.name: list(shape) for x, shape in zip(self.model.graph.inputs, self.all_shapes(), strict=False)
        }
        if self.chunks is not None:
            count = max(math.ceil((self.chunks.history + _LEAST_STEPS) / self.length), _LEAST_CHUNKS)
            for x in self.model.graph.inputs:
                if (axis := self.chunks.input_axes.get(x.name)) is not None:
                    is_kept = of_any_length or isinstance((x.shape or ())[axis], int)
                    shapes[x.name][axis] = "_" if is_kept else count * self.length
        return self.request._replace(shapes=[f"{name}={','.join(map(str, shape))}" for name, shape in shapes.items()])


def framed(request: Request, streaming: Sequence[str], states: Sequence[str]) -> Framed:
    """With `streaming`, what `--shape` gives for the time axis is the length of a chunk. That is 1 if it is open."""
    model = open_model(request)
    shapes = {x.name: x.shape for x in model.graph.inputs}
    graph, chunks = model.graph, None
    if streaming:
        request = request._replace(shapes=None)
        model = open_model(request)
        chunks = chunked(model.graph, time_axes(request, model.graph, streaming))
        graph, sizes = chunks.graph, [(shapes[name] or ())[axis] for name, axis in chunks.input_axes.items()]
        lengths = {size for size in sizes if isinstance(size, int)} or {1}
        if len(lengths) > 1 or 0 in lengths:
            raise ArgumentError(
                f"--shape: the inputs that stream need one length, of at least 1, got {sorted(lengths)}"
            )
        (length,) = lengths
        fixed = dict.fromkeys(dims.symbols_of(tuple(sizes)), length)
        shapes = {name: dims.substitute(shape, fixed) for name, shape in shapes.items()}
    pairs = recorded_states(graph)
    for option in states:
        name, output = _state_option(graph, option)
        if name in pairs or output in pairs.values():
            raise ArgumentError(f"--state {option}: an input or an output can be part of only one state")
        pairs[name] = output
    state_pairs(graph, pairs)
    return Framed(
        request, model, graph, pairs, {name: own for name, own in shapes.items() if name not in pairs}, chunks
    )


def _state_option(graph: Graph, option: str) -> tuple[str, str]:
    """Either name may hold an equals sign."""
    for x in graph.inputs:
        if (output := option.removeprefix(f"{x.name}=")) != option and output in [y.name for y in graph.outputs]:
            return x.name, output
    names = [[x.name for x in values] for values in (graph.inputs, graph.outputs)]
    raise ArgumentError(
        f"--state {option}: write INPUT=OUTPUT, where the inputs are {names[0]} and the outputs {names[1]}"
    )
