"""The body of a `time_loop`, and what its training pass keeps of each step."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from opforge.core import dims
from opforge.core.dims import Size
from opforge.core.graph import Graph, Value
from opforge.core.subgraphs import Subgraph, descendants
from opforge.core.tracing import Trace, as_outputs
from opforge.core.types import Tensor, TensorType, known_shape

T = TypeVar("T")

# A value is saved for every step if it is at most this many times as large as what a step reads and writes anyway.
# For a state, no more than two of those count.
_SAVED_SHARE = 4
# A product over fewer terms is quicker to compute again than to save.
_SAVED_DEPTH = 32
# A large state is saved once for each chunk of steps. Chunks grow with the steps, so that their number is bounded.
_SHORTEST_CHUNK, _MOST_CHUNKS = 16, 64
# What a symbolic size counts as in an estimate.
_USUAL_SIZE = 32


class LoopBody(Subgraph):
    """One step. The graph takes the states, one step of each sequence, then the constants.

    It returns the next states, then one step of each stacked output. Values have any rank and dtype, and a symbolic
    size must be that of an input's axis. A constant is a weight or belongs to each row; analysis finds out which.
    """

    def __init__(self, graph: Graph, states: int, sequences: int) -> None:
        super().__init__(graph, states, sequences)
        self.states, self.sequences = states, sequences

    @classmethod
    def trace(
        cls,
        step: Callable[..., Sequence[Tensor]],
        states: Sequence[TensorType],
        slices: Sequence[TensorType],
        constants: Sequence[TensorType],
    ) -> "LoopBody":
        """From `step(states, slices, constants)`, which returns a flat sequence."""
        with Trace() as trace:
            groups = [
                [trace.input(f"{role}_{position}", type) for position, type in enumerate(types)]
                for role, types in (("state", states), ("x", slices), ("constant", constants))
            ]
            return cls(trace.finish(as_outputs(step(*groups))), len(states), len(slices))

    def grouped(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """Anything in the order of the inputs, as that of the states, of the sequences and of the constants."""
        first_constant = self.states + self.sequences
        return operands[: self.states], operands[self.states : first_constant], operands[first_constant:]

    @functools.cached_property
    def replays(self) -> bool:
        """Whether the state is so large that the backward pass computes each chunk's steps again."""
        largest = max([usual_bytes([x]) for x in self._streamed], default=0)
        limit = _SAVED_SHARE * min(usual_bytes(self._streamed), 2 * largest)
        return usual_bytes(self.graph.inputs[: self.states]) > limit

    @functools.cached_property
    def saved_products(self) -> tuple[Value, ...]:
        """The products with weights that the backward pass reads and does not compute again."""
        states, slices, _ = self.grouped(self.graph.inputs)
        varying = descendants(self.graph, [*states, *slices])
        limit = _SAVED_SHARE * (usual_bytes(self._streamed) + (0 if self.replays else usual_bytes(states)))
        return tuple(
            node.outputs[0]
            for node in self.graph.nodes
            if node.op == "matmul"
            and node.outputs[0] in varying
            and any(x not in varying and x.ndim == 2 for x in node.inputs)
            and usual_size(known_shape("time_loop", node.inputs[0])[-1]) >= _SAVED_DEPTH
            and usual_bytes(node.outputs) <= limit
        )

    def saved_types(self, steps: Size, sizes: dict[str, Size]) -> list[TensorType]:
        """What training keeps, with steps or chunks on the first axis: the states, then the `saved_products`."""
        chunks = dims.minimum((steps + _SHORTEST_CHUNK - 1) // _SHORTEST_CHUNK, _MOST_CHUNKS) if self.replays else steps
        counts = [chunks] * self.states + [steps] * len(self.saved_products)
        values = (*self.graph.inputs[: self.states], *self.saved_products)
        return [
            TensorType(value.dtype, (count, *dims.substitute(known_shape("time_loop", value), sizes)))
            for count, value in zip(counts, values, strict=True)
        ]

    @property
    def _streamed(self) -> list[Value]:
        return [*self.grouped(self.graph.inputs)[1], *self.graph.outputs[self.states :]]


def replayed_chunk(steps: int) -> int:
    """The steps between two saved states, for a body that `replays`."""
    return max(_SHORTEST_CHUNK, -(-steps // _MOST_CHUNKS))


def usual_size(size: Size) -> int:
    return size if isinstance(size, int) else int(dims.evaluate(size, lambda name: _USUAL_SIZE, max, max))


def usual_bytes(values: Sequence[Value]) -> int:
    return sum(value.dtype.itemsize * math.prod(map(usual_size, value.shape or ())) for value in values)
