"""Running a program chunk by chunk, with some of its outputs fed back as inputs."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.core.errors import ArgumentError, DTypeError, ModelError, OpforgeError, ShapeError
from opforge.core.graph import Graph, Value, nested_graphs
from opforge.core.inputs import as_input, require_input_rank
from opforge.core.operator import Trait
from opforge.core.types import Array

if TYPE_CHECKING:
    from opforge.core.program import Program

# The entry of a graph's metadata that maps each state's input to its output, as JSON.
STATES_KEY = "opforge.states"


class Stream:
    """A program with its states. Call it with the other inputs, in the graph's order; it returns the other outputs.

    It holds only the states, so a program can have many streams, each on a thread of its own. A call that fails leaves
    the states as they were.
    """

    def __init__(
        self, program: Program, states: Mapping[str, str] | None, shapes: Mapping[str, Sequence[int]] | None
    ) -> None:
        graph = program.graph
        self._program, self._pairs = program, state_pairs(graph, states)
        inputs, outputs = ({x: position for position, x in enumerate(xs)} for xs in (graph.inputs, graph.outputs))
        self._feeds = [(inputs[x], outputs[y]) for x, y in self._pairs.items()]
        self._given = [position for x, position in inputs.items() if x not in self._pairs]
        self._shown = [position for y, position in outputs.items() if y not in set(self._pairs.values())]
        # For each of the graph's inputs, its state or None.
        self._held: list[Any] = [None] * len(inputs)
        self._is_new = True
        # The zeros that it was prepared with. They spare a first call of the same shapes the solving for sizes.
        self._zeros: list[Array] = []
        self._start(shapes)

    def __call__(self, *inputs: Any) -> tuple[Array, ...]:
        if len(inputs) != len(self._given):
            names = [self._program.graph.inputs[position].name for position in self._given]
            raise ArgumentError(f"the stream takes {len(names)} inputs {names}, got {len(inputs)}")
        arrays = self._held.copy()
        for position, x in zip(self._given, inputs, strict=False):
            arrays[position] = x
        if self._is_new:
            arrays = self._with_first_states(arrays)
        results, held = self._run(arrays), self._held.copy()
        for position, source in self._feeds:
            held[position] = results[source]
        self._held, self._is_new = held, False
        return tuple([results[position] for position in self._shown])

    def reset(self, initial: Mapping[str, Any] | None = None) -> None:
        """Start another signal, which may have another batch size. States start as zeros, or as `initial` has them."""
        graph, initial = self._program.graph, {} if initial is None else initial
        names = [x.name for x in self._pairs]
        if not isinstance(initial, Mapping):
            raise DTypeError(
                f"reset: initial must be a dict from states' names to arrays, got {type(initial).__name__}"
            )
        if unknown := [name for name in initial if name not in names]:
            raise ArgumentError(f"reset: the stream's states are {names}, got {unknown}")
        self._held = [as_input(x, initial[x.name]).copy() if x.name in initial else None for x in graph.inputs]
        self._is_new = True

    def _with_first_states(self, arrays: list[Any]) -> list[Array]:
        pairs = list(zip(arrays, self._zeros, strict=False))
        is_alike = [getattr(x, "shape", None) == zeros.shape for x, zeros in pairs]
        if pairs and all(is_alike[at] or (x is None and at not in self._given) for at, x in enumerate(arrays)):
            return [zeros if x is None else x for x, zeros in pairs]
        return with_zero_states(self._program.graph, self._pairs, arrays)

    def _start(self, shapes: Mapping[str, Sequence[int]] | None) -> None:
        if (silence := self._silence(shapes)) is not None:
            self._prepare(silence)

    def _run(self, arrays: Sequence[Any]) -> Sequence[Array]:
        return self._program(*arrays)

    def _silence(self, shapes: Mapping[str, Sequence[int]] | None) -> list[Array] | None:
        """Zeros for all the program's inputs, if their shapes are settled."""
        graph, arrays = self._program.graph, self._held.copy()
        given = {graph.inputs[position].name: position for position in self._given}
        if shapes is not None and not (isinstance(shapes, Mapping) and shapes.keys() <= given.keys()):
            raise ArgumentError(f"stream: shapes must be a dict with some of the keys {list(given)}, got {shapes!r}")
        for name, position in given.items():
            shape = (shapes or {}).get(name, (x := graph.inputs[position]).shape)
            if shape is None or dims.symbols_of(x.shape if shape is x.shape else ()):
                if shapes is None:
                    return None
                raise ShapeError(f"stream: shapes must also give that of the input {x}")
            if not (isinstance(shape, tuple | list) and all(isinstance(n, int | np.integer) and n >= 0 for n in shape)):
                raise ShapeError(f"stream: the shape of {name!r} must be a tuple of sizes, got {shape!r}")
            arrays[position] = np.zeros(shape, x.dtype)
        try:
            arrays = with_zero_states(self._program.graph, self._pairs, arrays)
            self._program.check_shapes([x.shape for x in arrays])
        except ShapeError:
            if shapes is not None:
                raise
            return None
        return arrays

    def _prepare(self, silence: list[Array]) -> None:
        """One call loads all that the next needs. It must draw no numbers, and zeros must not keep a loop going."""
        nodes, self._zeros = self._program.graph.walk(), silence
        if not any(Trait.RANDOM in node.operator.traits or node.op in ("loop", "while_loop") for node in nodes):
            with contextlib.suppress(OpforgeError):
                self._program(*silence)


def with_zero_states(graph: Graph, pairs: Mapping[Value, Value], arrays: Sequence[Any]) -> list[Array]:
    """The graph's inputs, with zeros for each state that is None. Their sizes follow from the other inputs."""
    missing = {x for x, array in zip(graph.inputs, arrays, strict=True) if array is None and x in pairs}
    found = {x: as_input(x, a) for x, a in zip(graph.inputs, arrays, strict=True) if x not in missing}
    sizes: dict[str, int] = {}
    for x, array in found.items():
        require_input_rank(x, array.shape)
        axes = zip(x.shape or (), array.shape, strict=False)
        sizes = {str(size): actual for size, actual in axes if isinstance(size, Dim) and size.name} | sizes
    equations = list(_equations(graph, pairs))
    while solved := dict(filter(None, (_solved(size, sizes) for size in equations))):
        sizes |= solved
    for x in missing:
        shape = dims.substitute(x.shape, sizes)
        if shape is None or dims.symbols_of(shape):
            remedy = f"give its first value with stream.reset({{{x.name!r}: array}})"
            raise ShapeError(f"the other inputs do not settle the shape of the state {x}; {remedy}")
        found[x] = np.zeros(shape, x.dtype)
    return [found[x] for x in graph.inputs]


def recorded_states(graph: Graph) -> dict[str, str]:
    try:
        states = json.loads(graph.metadata.get(STATES_KEY, "{}"))
    except (ValueError, RecursionError):
        states = None
    if not isinstance(states, dict) or not all(isinstance(name, str) for name in states.values()):
        raise ModelError(f"the metadata entry {STATES_KEY!r} must map inputs' names to outputs' names, as JSON")
    return states


def state_pairs(graph: Graph, states: Mapping[str, str] | None) -> dict[Value, Value]:
    if states is not None and not isinstance(states, Mapping):
        raise DTypeError(f"stream: states must be a dict from inputs' names to outputs', got {type(states).__name__}")
    if states is None and STATES_KEY not in graph.metadata:
        raise ArgumentError("stream: the graph has no known states; pass states={input: output}, or use of.streaming")
    inputs, outputs = ({x.name: x for x in values} for values in (graph.inputs, graph.outputs))
    pairs = {}
    for taken, given in {**recorded_states(graph), **(states or {})}.items():
        for role, name, known in (("inputs", taken, inputs), ("outputs", given, outputs)):
            if not isinstance(name, str) or name not in known:
                raise ArgumentError(f"stream: {name!r} is none of the {role}, {list(known)}")
        x, y = inputs[taken], outputs[given]
        problem = f"stream: the output {y} cannot feed the input {x}"
        if x.dtype != y.dtype:
            raise DTypeError(problem)
        if x.shape is not None and y.shape is not None:
            fixed = [(a, b) for a, b in zip(x.shape, y.shape, strict=False) if not dims.symbols_of((a, b))]
            if x.ndim != y.ndim or any(a != b for a, b in fixed):
                raise ShapeError(problem)
        pairs[x] = y
    return pairs


def _equations(graph: Graph, pairs: Mapping[Value, Value]) -> Iterator[Size]:
    """Sizes that should be 0. A file often has one name for the batch of its signal, and another for a state's."""
    branches = nested_graphs(graph)
    yield from (condition.size for each in (*branches, graph) for condition in each.conditions if condition.exact)
    for x, y in pairs.items():
        for before, after in zip(x.shape or (), y.shape or (), strict=False):
            # A state that is broadcast against the signal may as well start at its size.
            yield (
                before - dims.substitute(after, dict.fromkeys(dims.symbols_of(before), 1))
                if _is_spread(after)
                else before - after
            )


def _is_spread(size: Size) -> bool:
    return isinstance(size, Dim) and [atom.kind for atoms in size.terms for atom in atoms] == ["broadcast"]


def _solved(size: Size, sizes: Mapping[str, int]) -> tuple[str, int] | None:
    """The one unknown symbol of a linear equation, and its value."""
    rest = dims.substitute(size, sizes)
    if not isinstance(rest, Dim) or len(rest.symbols) != 1:
        return None
    (name,) = rest.symbols
    offset = dims.substitute(rest, {name: 0})
    slope = dims.substitute(rest, {name: 1}) - offset
    is_linear = slope != 0 and rest == slope * dims.symbol(name) + offset
    return (name, -offset // slope) if is_linear and offset % slope == 0 and -offset // slope >= 0 else None
