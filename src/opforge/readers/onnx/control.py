"""`If`. It folds where its condition is known, and is a `cond` otherwise.

PyTorch exports `x.squeeze(axis)` on a dynamic size as an `If` whose branches differ in rank, which would leave every
later value without one. So the nodes after such an `If` are converted once for each branch. Often they accept only
one of the two ranks: that branch is then taken, and its condition becomes a condition on the model's input sizes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opforge import ops
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.dims import Size
from opforge.core.dispatch import apply
from opforge.core.errors import ModelError
from opforge.core.folding import entries_of
from opforge.core.graph import Graph, Value
from opforge.core.tracing import Trace
from opforge.ops.control import COND
from opforge.readers.onnx.site import Converter, Finished, Site
from opforge.transforms.simplify import prune


class _Branch(NamedTuple):
    graph: Graph
    operands: list[Value]

    @property
    def ranks(self) -> list[int | None]:
        return [value.ndim for value in self.graph.outputs]


def _if(site: Site, predicate: Value) -> Any:
    graphs, around = {True: site.attrs["then_branch"], False: site.attrs["else_branch"]}, site.surroundings
    if any(len(graph.output) != len(site.wanted) for graph in graphs.values()):
        raise ModelError(f"each branch must have the node's {len(site.wanted)} output(s)")
    if predicate.constant is not None:
        return ops.cond(predicate, lambda: around.branch(graphs[True]), lambda: around.branch(graphs[False]))
    if_true, if_false = (_traced(around.branch, graph) for graph in graphs.values())
    if if_true.ranks != if_false.ranks and around.may_repeat():
        continued, failures = {}, []
        for taken, graph in graphs.items():
            try:
                continued[taken] = _traced(lambda graph: around.rest(around.branch(graph)), graph)
            except ModelError as error:
                failures.append(str(error))
        if not failures:
            return Finished(_conditional(predicate, continued[True], continued[False]))
        for taken in continued:
            if _assume(predicate, taken, failures[0]):
                return around.branch(graphs[taken])
    return _conditional(predicate, if_true, if_false)


def _traced(convert: Callable[[Any], Sequence[Value]], graph: Any) -> _Branch:
    with Trace(parent=Trace.active()) as trace:
        traced = prune(trace.finish(convert(graph)))
    return _Branch(traced, list(trace.captured))


def _conditional(predicate: Value, if_true: _Branch, if_false: _Branch) -> Sequence[Value]:
    inputs = (predicate, *if_true.operands, *if_false.operands)
    results: Sequence[Value] = apply(COND, inputs, {"if_true": if_true.graph, "if_false": if_false.graph})
    return results


def _assume(predicate: Value, outcome: bool, otherwise: str) -> bool:
    """Require that a comparison of two sizes has this outcome. False if the predicate is anything else."""
    node = predicate.producer
    while node is not None and node.op in ("logical_not", "reshape", "squeeze", "expand_dims"):
        outcome ^= node.op == "logical_not"
        node = node.inputs[0].producer
    if node is None or node.op != "equal":
        return False
    known = [entries_of(value) for value in node.inputs]
    sizes: list[Size] = [entry.item() for entry in known if entry is not None and entry.size == 1]
    if len(sizes) != 2:
        return False
    a, b = sizes
    message = f"the model needs {a} {'==' if outcome else '!='} {b}, or else it fails at {otherwise}"
    if outcome:
        require_equal(a, b, message.__str__)
    else:
        require_at_least((a - b) * (a - b), 1, message.__str__)
    return True


CONVERTERS: dict[str, Converter] = {"If": _if}
