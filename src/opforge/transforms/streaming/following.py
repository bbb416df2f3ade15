"""The walk over a whole signal's graph. It goes on after an obstacle, so that one error can name them all."""

import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from opforge.core import conditions, dims
from opforge.core.dims import Dim, Size
from opforge.core.graph import Graph, Node, Value, nested_nodes
from opforge.core.operator import Trait
from opforge.core.tracing import Trace
from opforge.core.types import Shape, TensorType, printable, replace_axis
from opforge.transforms.simplify import simplify
from opforge.transforms.streaming.calls import ChunkCall
from opforge.transforms.streaming.recurrences import Final, Late
from opforge.transforms.streaming.rules import results_of
from opforge.transforms.streaming.sizes import as_line, eventually
from opforge.transforms.streaming.timeline import Chunks, Obstacle, Timed

_EARLY_END = "depends on a final state that is taken past or short of the signal's end"


class Follower:
    """`result` is the graph for chunks, unless there are `obstacles`.

    Each value of `graph` is found to be `Timed`, a `Final`, or a tensor that is the same for all chunks. After an
    obstacle it is a stand-in, or None where its time axis is lost.
    """

    def __init__(self, graph: Graph, axes: Mapping[str, int], length: Size, *, filled: bool) -> None:
        self._graph, self._length = graph, length
        self._given = {name for name, (value, _) in graph.sources.items() if value.producer is None}
        self._found: dict[Value, Any] = {}
        # For each value that is known late, the nodes that look ahead, and by how many steps.
        self._blamed: dict[Value, dict[Node, int]] = {}
        self._obstacles: dict[Any, str] = {}
        # The new trace's names for sizes that depend on data.
        self._sizes: dict[str, Size] = {}
        self._stand_ins = (f"%stand_in_{number}" for number in itertools.count())
        self.result: Graph | None = None
        with Trace() as self._trace:
            names = {value.name for value in (*graph.inputs, *graph.outputs)}
            self.chunks = Chunks(self._trace, _chunk_symbol(graph, length), names, filled)
            self._enter(axes)
            for node in graph.nodes:
                self._visit(node)
            outputs = list(map(self._leave, graph.outputs))
            self.output_axes = tuple([getattr(self._found[y], "axis", None) for y in graph.outputs])
            if not self._obstacles:
                states = self.chunks.outputs()
                traced = self._trace.finish([*outputs, *states.values()], [*[y.name for y in graph.outputs], *states])
        self.result = None if self._obstacles else simplify(traced)

    @property
    def obstacles(self) -> list[str]:
        order = {node: position for position, node in enumerate(self._graph.nodes)}
        found = sorted(self._obstacles.items(), key=lambda item: order.get(item[0], len(order)))
        return list(dict.fromkeys(text for _, text in found))

    def _enter(self, axes: Mapping[str, int]) -> None:
        for x in self._graph.inputs:
            shape = replace_axis(x.shape or (), axes[x.name], self.chunks.given) if x.name in axes else x.shape
            self._found[x] = self._trace.input(x.name, TensorType(x.dtype, shape))
        for x in self._graph.inputs:
            if x.name in axes:
                self._found[x] = self.chunks.enter(self._found[x], axes[x.name])
        for condition in self._graph.conditions:
            if condition.size.symbols <= self._given - {str(self._length)}:
                conditions.require(*condition)

    def _visit(self, node: Node) -> None:
        self._trace.place = node.outputs[0].place
        operands = [self._found[x] if x.constant is None else self._trace.lift(x) for x in node.inputs]
        results: Sequence[Any] | None = None
        is_lost = any(x is None for x in operands) or not node.symbols <= self._given | self._sizes.keys()
        try:
            results = None if is_lost else self._results(node, operands)
        except Obstacle as obstacle:
            self._obstacles[node] = f"{_name(node)} {obstacle}"
        except Late:
            pass
        if results is None:
            self._blame(node.inputs)
            results = [self._stand_in(y, node, operands) for y in node.outputs]
        self._found.update(zip(node.outputs, results, strict=True))
        late = max(map(_lateness, operands), default=0)
        for y, result in zip(node.outputs, results, strict=True):
            if own := _lateness(result):
                self._blamed[y] = {key: steps for x in node.inputs for key, steps in self._blamed.get(x, {}).items()}
                self._blamed[y] |= {node: math.ceil(own - late)} if own > late else {}
            self._note_sizes(y, result)

    def _results(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        if any(Trait.RANDOM in each.operator.traits for each in (node, *nested_nodes(node))):
            raise Obstacle("draws random numbers")
        finals = [x for x in operands if isinstance(x, Final)]
        if finals and any(isinstance(x, Timed) for x in operands):
            raise Obstacle("gives each step a state from the end of the signal")
        if any(final.value is None for final in finals):
            raise Obstacle(_EARLY_END)
        attrs = {name: self._long(attr) for name, attr in node.attrs.items()}
        given = [x.value if isinstance(x, Final) else x for x in operands]
        shapes = [self._long(y.shape) for y in node.outputs]
        results = results_of(ChunkCall(node, given, attrs, shapes, self._length, self.chunks))
        if finals and any(isinstance(y, Timed) for y in results):
            raise Obstacle("gives each step a state from the end of the signal")
        return list(map(Final, results)) if finals else results

    def _leave(self, y: Value) -> Any:
        found, problem = self._found[y], ""
        if isinstance(found, Final):
            found, problem = found.value, _EARLY_END if found.value is None else ""
        elif isinstance(found, Timed):
            extra = found.lead + found.trail
            if found.lead < 0:
                self._blame([y])
            elif found.outer != 1:
                problem = "has time merged into an earlier axis, so its chunks could not be joined"
            elif not extra:
                found = self.chunks.leave(found)
            elif not any(isinstance(key, Node) for key in self._obstacles):
                # An obstacle may be the cause of this too.
                problem = f"is {'longer' if extra > 0 else 'shorter'} by {abs(extra)} than its chunks would be together"
        if problem:
            self._obstacles[y] = f"output '{printable(y.name)}' {problem}"
        return found

    def _blame(self, values: Sequence[Value]) -> None:
        for x in values:
            for node, steps in self._blamed.get(x, {}).items():
                self._obstacles[node] = f"{_name(node)} looks {steps} step{'s' * (steps > 1)} ahead"

    def _stand_in(self, y: Value, node: Node, operands: Sequence[Any]) -> Any:
        """What `y` would be if its node were local in time, as far as its shape tells."""
        shape: Shape | None = self._long(y.shape)
        if shape is None or not dims.symbols_of(shape) <= self._given:
            return None
        pairs = [(x, found) for x, found in zip(node.inputs, operands, strict=True) if isinstance(found, Timed)]
        layouts = {self._long((x.shape or ())[found.axis]): found for x, found in pairs}
        axes = [
            axis
            for axis, size in enumerate(shape)
            if (str(self._length) in dims.symbols_of(size) if isinstance(self._length, Dim) else size in layouts)
        ]
        if not axes and (isinstance(self._length, Dim) or all(x is not None for x in operands)):
            return self._trace.input(next(self._stand_ins), TensorType(y.dtype, shape))
        if len(axes) != 1:
            return None
        (axis,), like = axes, layouts.get(shape[axes[0]])
        if like is not None:
            like = Timed(None, axis, like.rate, like.outer, max(like.lead, 0), like.trail + min(like.lead, 0))
        elif (line := as_line(shape[axis], self._length)) is not None and line[0] == 1:
            like = Timed(None, axis, line[1], lead=max(line[2], 0), trail=min(line[2], 0))
        else:
            return None
        body, head = (
            self._trace.input(next(self._stand_ins), TensorType(y.dtype, replace_axis(shape, axis, like.outer * count)))
            for count in (like.rate * self.chunks.steps, like.lead)
        )
        return like._replace(body=body, head=head if like.lead else None)

    def _long(self, item: Any) -> Any:
        return eventually(dims.substitute(item, self._sizes), self._length)

    def _note_sizes(self, y: Value, result: Any) -> None:
        tensor = result.body if isinstance(result, Timed) else result.value if isinstance(result, Final) else result
        for axis, size in enumerate(y.shape or () if tensor is not None else ()):
            if isinstance(size, Dim) and self._graph.sources.get(str(size), (None,))[0] is y:
                self._sizes[str(size)] = tensor.shape[axis]


def _chunk_symbol(graph: Graph, length: Size) -> Dim:
    if isinstance(length, Dim) and not dims.is_anonymous(str(length)):
        return length
    names = (f"steps{number or ''}" for number in itertools.count())
    return dims.symbol(next(name for name in names if name not in graph.sources))


def _lateness(x: Any) -> Fraction:
    """The steps by which an entry is known after its own."""
    return Fraction(-x.lead, int(x.rate)) if isinstance(x, Timed) and x.lead < 0 else Fraction(0)


def _name(node: Node) -> str:
    y = node.outputs[0]
    return printable(y.place or f"{node.operator.label} {y.name!r}")
