"""Rolling unrolled steps up into a fused layer.

    h1 = cell(x[0], h0);  h2 = cell(x[1], h1);  y = stack([h1, h2])      ->      y, h2 = gru(x, h0)

Only a step's output and the last states are replaced. Whatever else of a step is read stays as it was.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opforge import ops
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import replay
from opforge.core.tracing import Trace
from opforge.core.types import Array, Tensor, TensorType, known_shape
from opforge.readers.mindir.unrolled import Step, steps_of
from opforge.transforms.prune import prune
from opforge.transforms.simplify import simplify


def with_layers(graph: Graph, weights: Mapping[str, Array]) -> Graph:
    """The graph with its layers rolled up, and with the inputs that `weights` names made constants.

    Weights are inputs until here, or else a first step's product with a state of zeros would be folded out of sight.
    """
    simple = simplify(graph)
    chains = [chain for chain in _chains(simple) if len(chain) > 1 and _has_one_shape(chain)]
    graph = _spliced(simple, chains) if chains else graph

    def rewrite(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
        return attrs["compute"](*inputs) if op is _STAND_IN else apply(op, inputs, attrs)

    with Trace() as trace:
        inputs = [
            trace.constant(weights[x.name], copy=False) if x.name in weights else trace.input(x.name, x.type)
            for x in graph.inputs
        ]
        return prune(trace.finish(replay(graph, inputs, rewrite, traced=True), [y.name for y in graph.outputs]))


def _chains(graph: Graph) -> list[list[Step]]:
    """Steps 0, 1, 2 and so on of one sequence, each of which takes the states of the one before."""
    chains: list[list[Step]] = []
    waiting: dict[tuple[Any, ...], list[Step]] = {}

    def key(step: Step, index: int, states: Sequence[Value]) -> tuple[Any, ...]:
        # Values trace `==`, so they are keyed by identity.
        return index, step.axis, *map(id, (step.kind, step.sequence, step.lengths, *step.weights.values(), *states))

    for step in steps_of(graph):
        chain = [] if step.time == 0 else waiting.pop(key(step, step.time, step.before), None)
        if chain is not None:
            chains += [] if chain else [chain]
            chain.append(step)
            waiting[key(step, step.time + 1, step.after)] = chain
    return chains


def _has_one_shape(chain: Sequence[Step]) -> bool:
    return len({y.shape for step in chain for y in (*step.after, *step.outputs)}) == 1


def _spliced(graph: Graph, chains: Sequence[Sequence[Step]]) -> Graph:
    """The graph with a stand-in node for each layer, and for each value that is taken from a layer's results."""
    replaced: dict[Value, list[Node]] = {}
    places: dict[Value, tuple[Value, int]] = {}
    for chain in chains:
        first, last = chain[0], chain[-1]
        state = last.after[0]
        y = Value(state.trace, "y", TensorType(state.dtype, (len(chain), *known_shape("a state", state))))
        finals = [Value(state.trace, "final", state.type) for _ in last.after]
        lengths = [] if first.lengths is None else [first.lengths]
        operands = (first.sequence, *first.before, *first.weights.values(), *lengths)
        layer = Node(_STAND_IN, operands, (y, *finals), {"compute": functools.partial(_layer, first, len(chain))})
        for index, step in enumerate(chain):
            for output in step.outputs:
                places[output] = y, index
                replaced[output] = [layer, _stand_in(functools.partial(ops.gather, indices=index), y, output)]
        for final, old in zip(finals, last.after, strict=True):
            replaced[old] = [layer, _stand_in(lambda final: final, final, old)]
    for y, stacked in _stacks(graph, places):
        replaced[stacked] = [_stand_in(lambda y: y, y, stacked)]
    # A layer comes just before the first value that it replaces, which already needs all of its operands.
    nodes = dict.fromkeys(new for node in graph.nodes for new in replaced.get(node.outputs[0], [node]))
    return prune(Graph(graph.inputs, graph.outputs, list(nodes), graph.conditions, graph.sources))


def _stacks(graph: Graph, places: Mapping[Value, tuple[Value, int]]) -> Iterator[tuple[Value, Value]]:
    """A layer's `y`, with a value that stacks all of its steps in order."""
    for node in graph.nodes:
        if node.op == "concat" and node.attrs["axis"] in (0, -3):
            parts = [x.producer for x in node.inputs]
            found = [places.get(part.inputs[0]) if part and part.op == "reshape" else None for part in parts]
            if found[0] is not None and (y := found[0][0]).shape == node.outputs[0].shape:
                is_in_order = all(each and each[0] is y and each[1] == index for index, each in enumerate(found))
                yield from [(y, node.outputs[0])] * is_in_order


def _layer(first: Step, steps: int, sequence: Value, *operands: Value) -> tuple[Tensor, ...]:
    """`y` and the final states. The steps broadcast their rows, and take any length outside the axis as its end."""
    states, weights = operands[: len(first.before)], operands[len(first.before) :]
    x = ops.moveaxis(sequence, first.axis, 0)
    x = x if x.shape[0] == steps else ops.slice(x, 0, steps)
    rows, hidden = known_shape("a state", first.after[0])

    def spread(tensor: Tensor, *shape: Any) -> Tensor:
        return tensor if tensor.shape == shape else ops.broadcast_to(tensor, shape)

    named = {name: ops.expand_dims(weight) for name, weight in zip(first.weights, weights, strict=False)}
    for name, state in zip(first.kind.states, states, strict=True):
        named[f"{name}0"] = ops.expand_dims(spread(state, rows, hidden))
    lengths = None if first.lengths is None else spread(ops.clip(ops.gather(operands[-1], 0, 1), 0, steps), rows)
    y, *finals = first.kind.layer(spread(x, steps, rows, x.shape[2]), lengths, **named, seq_axis=0)
    return y, *[ops.squeeze(final, 0) for final in finals]


def _stand_in(function: Any, operand: Value, result: Value) -> Node:
    return Node(_STAND_IN, (operand,), (result,), {"compute": lambda x: (function(x),)})


# Its attribute `compute` gives its results. `with_layers` replays it as that, so it needs no rules.
_STAND_IN = Operator("stand_in", infer=NotImplementedError, reference=NotImplementedError, multiple=True)
