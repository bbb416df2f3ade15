"""Any other scan, as a `time_loop`. That moves work out by itself, so only the reading of each step moves here."""

from collections.abc import Sequence

from opforge.compiler.loaded.gathers import without_coordinates
from opforge.compiler.loaded.parts import ScanParts, shape_of
from opforge.compiler.loops import require_fusable, run_loop
from opforge.core import dims
from opforge.core.dims import Dim
from opforge.core.graph import Graph, Node, Value
from opforge.core.replay import replay
from opforge.core.subgraphs import nodes_for
from opforge.core.types import Tensor, TensorType
from opforge.ops.loops import LoopBody
from opforge.transforms.refusals import MOVE_OUT, Unfusable
from opforge.transforms.simplify import simplify

# A larger constant becomes an operand, so that it is no part of the body's description.
_LARGEST_LITERAL = 64


class AsLoop(ScanParts):
    def is_better_inside(self, node: Node) -> bool:
        moving = [x for x in node.inputs if x in self.stacked]
        reads_a_step = node.op == "take" and node.inputs[0] not in self.stacked
        return any(dims.product(shape_of(x)) != 1 for x in (moving if reads_a_step else (*moving, *node.outputs)))

    def run(self, ys: Sequence[Value]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        graph, states = self.body, [self.before[position] for position in self.states]
        outputs = [*[graph.outputs[position] for position in self.states], *ys]
        if not outputs:
            return [], []
        if any(isinstance(attr, Graph) for node in graph.nodes for attr in node.attrs.values()):
            raise Unfusable("it holds a loop or a branch", MOVE_OUT)
        if isinstance(self.steps, Dim) and any(self.steps in shape_of(self.initial[i]) for i in self.states):
            raise Unfusable("a state grows with the steps, so each length needs a kernel", "return it as an output")
        nodes = nodes_for(graph, outputs, self.stacked)
        sources = [x for x, _ in graph.sources.values()]
        read = dict.fromkeys([*[x for node in nodes for x in node.inputs], *outputs, *sources])
        slices = [x for x in read if x in self.stacked]
        constants = [x for x in read if (x in self.shared and x.producer is None) or _is_large_constant(x)]
        inner = Graph([*states, *slices, *constants], outputs, nodes, (), graph.sources)

        def step(states: Sequence[Tensor], xs: Sequence[Tensor], constants: Sequence[Tensor]) -> Sequence[Tensor]:
            return replay(inner, [*states, *xs[:-1], *constants], without_coordinates, traced=True)

        # The last sequence gives the number of steps, where the body reads no other.
        types = [[x.type for x in group] for group in (states, slices, constants)]
        traced = LoopBody.trace(step, types[0], [*types[1], TensorType("int64", ())], types[2])
        body = LoopBody(simplify(traced.graph), traced.states, traced.sequences)
        require_fusable(body)
        operands = [
            *[self.initial[position] for position in self.states],
            *[self.stacked[x] for x in slices],
            self.index,
            *map(self.shared_value, constants),
        ]
        results = run_loop(body, operands, axes=[0] * (body.sequences + len(ys)), reverse=self.reverse)
        return results[len(states) :], results[: len(states)]


def _is_large_constant(x: Value) -> bool:
    return x.constant is not None and x.constant.size > _LARGEST_LITERAL
