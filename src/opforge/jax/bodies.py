"""A step's jaxpr as a `LoopBody`, with the work that JAX does before the loop."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from opforge.compiler.loops import require_fusable, run_loop
from opforge.core.graph import Graph
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType
from opforge.jax.programs import Program, avals_of, is_key
from opforge.jax.rules import keys
from opforge.jax.rules.sites import Key, held_dtype, whole
from opforge.jax.translation import Translator, inside
from opforge.ops.loops import LoopBody
from opforge.transforms.refusals import Unfusable

# XLA makes one kernel of a loop whose step has this few elements. In a larger step it calls several, each of which
# costs as much as `_CALL` elements. Elementwise operations share one.
_TINY_STEP, _CALL = 64, 300
_CALLS = {"matmul": 6, **dict.fromkeys(("sum", "max", "min", "argmax", "argmin", "concat", "take"), 1)}
# So many terms of a product count as one element.
_TERMS = 8


class Translated(NamedTuple):
    """`before` takes the step's constants and then `closed`, and gives the body's constants."""

    body: LoopBody
    before: Program
    closed: Sequence[Tensor]

    def run(
        self, states: Sequence[Tensor], xs: Sequence[Tensor], constants: Sequence[Tensor], **options: Any
    ) -> Sequence[Tensor]:
        """`run_loop`. Its results are as the body holds them."""
        operands = [*map(as_held, (*states, *xs)), *self.before(*constants, *self.closed)]
        axes = [0] * (len(xs) + len(self.body.graph.outputs) - len(states))
        return run_loop(self.body, list(map(jnp.asarray, operands)), axes=axes, **options)

    def mixes_rows(self) -> bool | None:
        """That is what keeps a step from taking lengths. None if the compiler does not take it without them either."""
        for has_lengths in (False, True):
            try:
                require_fusable(self.body, has_lengths=has_lengths)
            except Unfusable:
                return has_lengths or None
        return False


def translate(step: Program, states: int, sequences: int, trains: bool) -> Translated:
    """`step` takes the states, one step of each sequence, then the constants. Raises `Unfusable`."""
    avals, graphs = avals_of(step.inputs), []

    def before(*constants: Tensor) -> list[Tensor]:
        captured: list[Tensor] = []
        with Trace() as trace:

            def capture(array: Tensor) -> Any:
                value = _input(trace, f"constant_{len(captured)}", jax.typeof(array))
                captured.append(as_held(array))
                return value

            translator = Translator(capture, trains)
            names = [*(f"state_{k}" for k in range(states)), *(f"x_{k}" for k in range(sequences))]
            inputs = [_input(trace, name, aval) for name, aval in zip(names, avals, strict=False)]
            results = map(inside, translator.run(step, [*inputs, *map(translator.constant, constants)]))
            pairs = zip(results, avals_of(step.outputs), strict=True)
            outputs = [(keys.as_words if isinstance(y, Key) else whole)(y, aval.shape) for y, aval in pairs]
            graphs.append(trace.finish(outputs))
        return captured

    program, closed = Program.trace(before, avals[states + sequences :])
    if any(isinstance(x, jax.core.Tracer) for x in closed):
        raise Unfusable("the rule of a custom derivative closes over a traced array", "pass it as an argument")
    return Translated(LoopBody(graphs[0], states, sequences), program.pruned(), closed)


def _input(trace: Trace, name: str, aval: Any) -> Any:
    if is_key(aval):
        return keys.from_words(trace.input(name, TensorType(held_dtype(aval), (*aval.shape, 2))))
    return trace.input(name, TensorType(held_dtype(aval), aval.shape))


def as_held(x: Tensor) -> Tensor:
    aval = jax.typeof(x)
    return jax.random.key_data(x) if is_key(aval) else jnp.asarray(x, held_dtype(aval))


def from_held(y: Tensor, aval: Any) -> Tensor:
    return jax.random.wrap_key_data(y, impl="threefry2x32") if is_key(aval) else y.astype(aval.dtype)


def work_of(graph: Graph) -> int:
    """An estimate of the time that XLA takes for a step, in elements."""
    elements, calls = 0, 1
    for node in graph.nodes:
        if node.op not in ("identity", "reshape", "broadcast_to", "stop_gradient"):
            size = max(math.prod(map(int, value.shape or ())) for value in node.outputs)
            if node.op == "matmul":
                depth = int((node.inputs[0].shape or ())[-1])
                size = math.prod(map(int, node.outputs[0].shape or ())) * (1 + depth // _TERMS)
            elements, calls = elements + size, calls + _CALLS.get(node.op, 0)
    return elements if elements <= _TINY_STEP else elements + calls * _CALL
