"""`If`, and `Squeeze`, whose rank may depend on sizes. An `If` folds where its condition is known, or is a `cond`.

PyTorch exports `x.squeeze(axis)` on a dynamic size as an `If` whose branches differ in rank, which would leave every
later value without one. So the nodes after such an `If` are converted once for each branch. Often they accept only
one of the two ranks: that branch is then taken, and its condition becomes a condition on the model's input sizes.
A `Squeeze` without axes is such a choice for each size that may be 1.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from opforge import ops
from opforge.core import dims
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.dims import Dim, Size
from opforge.core.dispatch import apply
from opforge.core.errors import ModelError
from opforge.core.folding import entries_of
from opforge.core.graph import Graph, Value
from opforge.core.replay import replay
from opforge.core.tracing import Trace
from opforge.core.types import known_shape
from opforge.ops.control import COND, check_predicate
from opforge.readers.onnx.sequence import Form, Item, forms_of, joined_forms, pack, unpack
from opforge.readers.onnx.site import Converter, Finished, Site, axes_of
from opforge.transforms.prune import prune

_Conversion: TypeAlias = Callable[[], Sequence[Item]]


class _Branch(NamedTuple):
    graph: Graph
    operands: list[Value]
    forms: Sequence[Form | None]

    @property
    def ranks(self) -> list[int | None]:
        return [item.ndim if isinstance(item, Value) else None for item in unpack(self.graph.outputs, self.forms)]

    def inline(self) -> list[Item]:
        return unpack(replay(self.graph, self.operands, traced=True), self.forms)


def _if(site: Site, predicate: Value) -> Any:
    graphs, around = {True: site.attrs["then_branch"], False: site.attrs["else_branch"]}, site.surroundings
    if any(len(graph.output) != len(site.wanted) for graph in graphs.values()):
        raise ModelError(f"each branch must have the node's {len(site.wanted)} output(s)")
    check_predicate("the condition", predicate.type)
    if predicate.constant is not None:
        return around.branch(graphs[bool(predicate.constant.item())])
    if_true, if_false = (_traced(partial(around.branch, graph)) for graph in graphs.values())
    if if_true.ranks != if_false.ranks and around.may_repeat():
        continued, failures = _attempts(lambda taken: around.rest(around.branch(graphs[taken])))
        if not failures:
            return Finished(_conditional(predicate, continued[True], continued[False]))
        for taken in continued:
            if _assume(predicate, taken, str(failures[0])):
                return around.branch(graphs[taken])
    return _conditional(predicate, if_true, if_false)


def _squeeze(site: Site, x: Value, axes_input: Value | None = None) -> Any:
    axes, around = axes_of(site, axes_input), site.surroundings
    # As in ONNX Runtime, an empty list names no axes, where ONNX's reference would remove none.
    if axes:
        return ops.squeeze(x, axes)
    shape = known_shape("squeeze", x)
    doubtful = [size for size in shape if isinstance(size, Dim) and dims.bounds(size)[0] <= 1]

    def squeezed(is_one: Mapping[Size, bool]) -> Any:
        return ops.squeeze(x, [axis for axis, size in enumerate(shape) if is_one.get(size, size == 1)])

    def finish(is_one: Mapping[Size, bool]) -> Sequence[Item]:
        size = next((size for size in doubtful if size not in is_one), None)
        if size is None:
            return around.rest([squeezed(is_one)], is_one)
        if not around.may_repeat():
            raise ModelError(f"too many ranks depend on whether a size is 1; name the axes to remove from {x.type}")
        continued, failures = _attempts(lambda outcome: finish({**is_one, size: outcome}))
        if not failures:
            return _conditional(Trace.active().lift(ops.equal(ops.from_dims(size), 1)), *continued.values())
        if not continued:
            raise failures[-1]
        ((outcome, branch),) = continued.items()
        _require_outcome(size, 1, outcome, str(failures[0]))
        return branch.inline()

    settled = all(size in around.is_one for size in doubtful)
    return squeezed(around.is_one) if settled else Finished(finish(around.is_one))


def _attempts(convert: Callable[[bool], Sequence[Item]]) -> tuple[Mapping[bool, _Branch], list[ModelError]]:
    continued, failures = {}, []
    for taken in (True, False):
        try:
            continued[taken] = _traced(partial(convert, taken))
        except ModelError as error:
            failures.append(error)
    return continued, failures


def _traced(convert: _Conversion, forms: Sequence[Form | None] | None = None) -> _Branch:
    with Trace(parent=Trace.active()) as trace:
        items = convert()
        forms = forms_of(items) if forms is None else forms
        traced = prune(trace.finish(pack(items, forms)))
    return _Branch(traced, list(trace.captured), forms)


def _conditional(predicate: Value, *branches: _Branch) -> list[Item]:
    forms = joined_forms(branches[0].forms, branches[1].forms, Trace.active())
    if_true, if_false = (branch if branch.forms == forms else _traced(branch.inline, forms) for branch in branches)
    inputs = (predicate, *if_true.operands, *if_false.operands)
    attrs = {"if_true": if_true.graph, "if_false": if_false.graph}
    return unpack(apply(COND, inputs, attrs) if if_true.graph.outputs else (), forms)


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
    if len(sizes) == 2:
        _require_outcome(sizes[0], sizes[1], outcome, otherwise)
    return len(sizes) == 2


def _require_outcome(a: Size, b: Size, equal: bool, otherwise: str) -> None:
    message = f"the model needs {a} {'==' if equal else '!='} {b}, or else it fails at {otherwise}"
    if equal:
        require_equal(a, b, message)
    else:
        require_at_least((a - b) * (a - b), 1, message)


CONVERTERS: dict[str, Converter] = {"If": _if, "Squeeze": _squeeze}
