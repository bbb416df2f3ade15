"""Work that moves before the loop because it would hide an axis inside, or would bring a whole table into each tile.

    for x in xs: { u, b = split(x);  e = table[token];  w = softmax(v) ... }
 -> us, bs = split(xs);  es = table[tokens];  w = softmax(v);  for u, b, e in ...: { ... }

Other work that needs no state stays in the body. The schedule runs it on whole chunks.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from opforge import ops
from opforge.compiler.analysis.canonical import POINTWISE
from opforge.core import dims
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import Trait
from opforge.core.replay import replay
from opforge.core.subgraphs import descendants, nodes_for, part
from opforge.core.types import Tensor
from opforge.ops.loops import LoopBody
from opforge.ops.loops.bodies import usual_bytes, usual_size

# A narrower piece of a sequence would not fill a vector anyway.
_WIDE_PIECE = 16
_LARGE_TABLE = 64 << 10
# These cost nothing in a tile, and some would make a large constant out of a small one.
_VIEWS = ("broadcast_to", "expand_dims", "full", "identity", "reshape", "squeeze", "transpose")


class Hoisted(NamedTuple):
    """`body` takes the results of `per_step` as further sequences, and those of `prelude` as further constants."""

    body: LoopBody
    source: LoopBody
    prelude: Graph
    per_step: tuple[Node, ...]

    def operands(self, operands: Sequence[Tensor], axes: Sequence[int]) -> tuple[list[Tensor], list[int]]:
        source = self.source
        states, sequences, constants = source.grouped(operands)
        timed = [ops.moveaxis(x, axis, 0) for x, axis in zip(sequences, axes, strict=False)]
        found = dict(zip(source.graph.inputs, [*states, *timed, *constants], strict=True))
        further = [y for node in self.per_step for y in _for_all_steps(node, found)]
        slices = [_Shape(x.shape[1:]) for x in timed]
        computed = replay(self.prelude, [*constants, *states, *slices]) if self.prelude.outputs else []
        all_axes = [*axes[: source.sequences], *[0] * len(further), *axes[source.sequences :]]
        return [*states, *sequences, *further, *constants, *computed], all_axes


class _Shape(NamedTuple):
    shape: Sequence[int]


def _for_all_steps(node: Node, found: dict[Value, Tensor]) -> Sequence[Tensor]:
    x, axis = found[node.inputs[0]], node.attrs["axis"] % len(node.inputs[0].shape or ())
    if node.op == "take":
        return [ops.moveaxis(ops.take(x, found[node.inputs[1]], axis), axis, 0)]
    return node.operator.unpack(apply(node.operator, [x], {**node.attrs, "axis": axis + 1}))


def _is_wide_cut(node: Node) -> bool:
    sizes = [(y.shape or ())[node.attrs["axis"]] for y in node.outputs] if node.op in ("slice", "split") else []
    return any(usual_size(size) >= _WIDE_PIECE for size in sizes)


def _suits_a_tile(node: Node) -> bool:
    """Whether work on constants costs less in each tile than as a call of its own."""
    is_cut = node.op in ("slice", "split") or (node.op == "take" and node.inputs[1].constant is not None)
    stays = node.op in POINTWISE or node.op in _VIEWS or Trait.RANDOM in node.operator.traits
    return stays or (is_cut and not _is_wide_cut(node))


@functools.lru_cache(maxsize=256)
def hoisted(body: LoopBody, may_look_up: bool) -> Hoisted | None:
    """The body with that work moved out, or None where nothing moves.

    Look-ups in tables move only with `may_look_up`, since padding may hold any index.
    """
    graph = body.graph
    states, slices, constants = body.grouped(graph.inputs)
    sequences, weights, varying = set(slices), set(constants), descendants(graph, [*states, *slices])

    def moves(node: Node) -> bool:
        if node.op == "take":
            table, indices = node.inputs
            return may_look_up and table in weights and indices in sequences and usual_bytes([table]) > _LARGE_TABLE
        return _is_wide_cut(node) and node.inputs[0] in sequences and not node.symbols

    nodes, from_weights = nodes_for(graph, graph.outputs), descendants(graph, constants)
    per_step = tuple(filter(moves, nodes))
    fixed = [
        y for node in nodes if not _suits_a_tile(node) for y in node.outputs if y in from_weights and y not in varying
    ]
    further = [y for node in per_step for y in node.outputs]
    read = {x for node in nodes_for(graph, graph.outputs, [*fixed, *further]) for x in node.inputs}
    fixed = [y for y in fixed if y in read and dims.symbols_of(y.shape) <= graph.sources.keys()]
    if not (fixed or further):
        return None
    rest = part(graph, [*further, *fixed], graph.outputs)

    def step(states: Sequence[Tensor], xs: Sequence[Tensor], others: Sequence[Tensor]) -> Sequence[Tensor]:
        own = [*states, *xs[: len(slices)], *others[: len(constants)]]
        return replay(rest, [*own, *xs[len(slices) :], *others[len(constants) :]])

    types = [[x.type for x in group] for group in (states, (*slices, *further), (*constants, *fixed))]
    prelude = Graph([*constants, *states, *slices], fixed, nodes_for(graph, fixed), (), graph.sources)
    return Hoisted(LoopBody.trace(step, *types), body, prelude, per_step)
