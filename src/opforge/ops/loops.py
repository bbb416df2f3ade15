"""`scan` and `while_loop`.

Arrays whose values can be seen run as a Python loop. Otherwise the body is traced once, and the loop is one node: in a
graph, or as JAX's own loop. A node's inputs are the carry, the sequences, then what the body closes over.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge import ops
from opforge.core import dims, trees
from opforge.core.bodies import Body, fixed_type
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.dispatch import apply, constant, innermost
from opforge.core.dtypes import is_inexact
from opforge.core.errors import ArgumentError, DTypeError, ShapeError
from opforge.core.graph import Graph
from opforge.core.kinds import as_host_array, as_tensor, dtype_of, kind_of, type_of
from opforge.core.operator import Backward, Gradient, Operator, Sample, register
from opforge.core.replay import bind_sizes, replay
from opforge.core.tape import linearize
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType, as_size, known_shape
from opforge.ops.control import check_predicate, known_predicate
from opforge.ops.operands import promote, scalar
from opforge.ops.sampling import values

Tensors = Sequence[Tensor]
_NUMBERS = (bool, int, float)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any, *, reverse: bool = False, length: Any = None
) -> tuple[Any, Any]:
    """`carry, y = step(carry, x)` for each `x` along the first axis of `xs`. Returns the last carry and every `y`.

    As in `jax.lax.scan`, all three may be tuples, lists or dicts of tensors, or None; `xs=None` needs a `length`. The
    carry keeps its shapes and dtypes. `reverse` visits the steps from the last, and leaves each `y` at its step.

    >>> scan(lambda total, x: (total + x, total), 0, np.array([1, 2, 3]))
    (array(6), array([0, 1, 3]))
    """
    given: list[Tensor] = []
    xs_layout = trees.flatten(xs, given)
    sequences = [as_tensor(x) for x in given]
    state = Carried.of("scan", "carry", carry, sequences)
    count = _count(sequences, length)
    sequences = sequences or [ops.arange(count, like=next(iter(state.leaves), None))]
    ys_layout = None
    if int in map(type, trees.by_path(carry, "").values()):
        state = _with_promoted_ints(state, carry, sequences, lambda c, x: step(c, trees.unflatten(xs_layout, x))[0])

    def flat(carried: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        nonlocal ys_layout
        new, y = as_pair("scan", "(carry, y)", step(state.tree(carried), trees.unflatten(xs_layout, slices)))
        ys: list[Tensor] = []
        ys_layout = trees.flatten(y, ys)
        return state.following(carried, new), [_as_tensor(y, slices[0]) for y in ys]

    if count != 0 and not _is_traced([*state.leaves, *sequences]):
        last, stacked = run_scan(flat, state.leaves, sequences, bool(reverse))
    else:
        with Body() as trace:
            inputs = [trace.input(f"carry_{i}", fixed_type(x)) for i, x in enumerate(state.leaves)]
            slices = [trace.input(f"x_{i}", fixed_type(x, 1)) for i, x in enumerate(sequences)]
            carried, ys = flat(inputs, slices)
            body = trace.finish([*carried, *ys])
        attrs = {"body": body, "carries": len(inputs), "sequences": len(slices), "reverse": bool(reverse)}
        results = _apply(SCAN, [*state.leaves, *sequences, *trace.operands], attrs) if body.outputs else ()
        last, stacked = results[: len(inputs)], list(results[len(inputs) :])
    return state.tree(last), trees.unflatten(ys_layout, stacked)


def while_loop(condition: Callable[[Any], Tensor], body: Callable[[Any], Any], carry: Any) -> Any:
    """`carry = body(carry)` for as long as `condition(carry)`, a bool tensor of one element, is true.

    As in `jax.lax.while_loop`, the carry keeps its structure, shapes and dtypes, and a traced loop has no gradient.

    >>> while_loop(lambda x: x.sum() < 10, lambda x: x * 2, np.ones(2))
    array([8., 8.])
    """
    state = Carried.of("while_loop", "carry", carry, ())

    def test(*carried: Tensor) -> Tensor:
        predicate = as_tensor(condition(state.tree(carried)))
        check_predicate("while_loop: the condition", type_of(predicate))
        return predicate

    def advance(*carried: Tensor) -> Tensors:
        return state.following(carried, body(state.tree(carried)))

    if not _is_traced(state.leaves):
        while (known := known_predicate(predicate := test(*state.leaves))) is not None:
            if not known.item():
                return state.tree(state.leaves)
            state = state._replace(leaves=list(advance(*state.leaves)))
        # JAX is tracing something that the functions close over, so the rest is its own loop.
        state = state._replace(leaves=list(_of_one_library([predicate, *state.leaves])[1:]))
    operands, graphs = list(state.leaves), {}
    for name, function in (("condition", lambda *carried: [test(*carried)]), ("body", advance)):
        with Body() as trace:
            inputs = [trace.input(f"carry_{i}", fixed_type(x)) for i, x in enumerate(state.leaves)]
            graphs[name] = trace.finish(function(*inputs))
        operands += trace.operands
    return state.tree(_apply(WHILE_LOOP, operands, graphs))


class Carried(NamedTuple):
    """What a loop hands from step to step, as flat tensors that keep their types."""

    op: str
    root: str
    names: list[str]
    layout: Any
    leaves: list[Tensor]

    @classmethod
    def of(cls, op: str, root: str, tree: Any, beside: Tensors) -> "Carried":
        """A Python number joins the library of the arrays beside it, and the dtype of the floating-point ones."""
        leaves: list[Tensor] = []
        layout = trees.flatten(tree, leaves)
        arrays = [x for x in (*beside, *leaves) if type(x) not in _NUMBERS]
        inexact = [x for x in arrays if is_inexact(dtype_of(x))]
        like = next(iter(arrays), None)
        leaves = [
            scalar(op, x, dtype_of(inexact[0]), like) if type(x) is float and inexact else _as_tensor(x, like)
            for x in leaves
        ]
        return cls(op, root, list(trees.by_path(tree, root)), layout, leaves)

    def tree(self, leaves: Tensors) -> Any:
        return trees.unflatten(self.layout, leaves)

    def following(self, before: Tensors, tree: Any) -> list[Tensor]:
        """The tensors of what a step returned, which must have the structure and the types of those `before`."""
        found = trees.by_path(tree, self.root)
        if found.keys() != set(self.names):
            raise ShapeError(f"{self.op}: the step must return {self.names}, as it was given, got {list(found)}")
        after = []
        for name, old in zip(self.names, before, strict=True):
            new = found[name]
            after.append(scalar(self.op, new, dtype_of(old), old) if type(new) in _NUMBERS else new)
            _require_same_type(f"{self.op}: the step changes {name}", old, after[-1])
        return after


def as_pair(op: str, names: str, result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise DTypeError(f"{op}: the step must return the pair {names}, got {type(result).__name__}")
    return result[0], result[1]


def run_scan(
    step: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]], carried: Tensors, sequences: Tensors, reverse: bool
) -> tuple[Tensors, list[Tensor]]:
    """A scan of at least one step, as a Python loop."""
    slices = list(zip(*map(ops.unstack, sequences), strict=True))
    outputs: list[Tensors] = []
    for inputs in reversed(slices) if reverse else slices:
        carried, ys = step(carried, inputs)
        for first, y in zip(outputs[0] if outputs else (), ys, strict=False):
            _require_same_type("scan: y changes between steps", first, y)
        outputs.append(ys)
    return carried, [
        ops.stack(_of_one_library(parts[::-1] if reverse else parts)) for parts in zip(*outputs, strict=True)
    ]


def run_while(condition: Callable[..., Tensor], body: Callable[..., Tensors], carried: Tensors) -> Tensors:
    while as_host_array(condition(*carried)).item():
        carried = body(*carried)
    return carried


def scan_operands(operands: Tensors, carries: int, sequences: int) -> tuple[Tensors, Tensors, Tensors]:
    """A node's carry, its sequences, and what its body closes over."""
    return operands[:carries], operands[carries : carries + sequences], operands[carries + sequences :]


def while_operands(operands: Tensors, condition: Graph, body: Graph) -> tuple[Tensors, Tensors, Tensors]:
    """A node's carry, what its condition closes over, and what its body closes over."""
    return scan_operands(operands, len(body.outputs), len(condition.inputs) - len(body.outputs))


def scan_by_calls(
    run_body: Callable[..., Tensors], operands: Tensors, *, body: Graph, carries: int, sequences: int, reverse: bool
) -> tuple[Tensor, ...]:
    """A node's results for a known number of steps, from a function that runs its body."""
    carried, xs, closed = scan_operands(operands, carries, sequences)

    def step(carried: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        results = run_body(*carried, *slices, *closed)
        return results[:carries], results[carries:]

    if xs[0].shape[0] == 0:
        types = _scan_infer(*map(type_of, operands), body=body, carries=carries, sequences=sequences, reverse=reverse)
        ys = [ops.zeros(type.shape, dtype=type.dtype, like=xs[0]) for type in types[carries:]]
    else:
        carried, ys = run_scan(step, carried, xs, reverse)
    return *map(ops.copy, carried), *ys


def while_by_calls(
    run_condition: Callable[..., Tensors], run_body: Callable[..., Tensors], operands: Tensors, **graphs: Graph
) -> tuple[Tensor, ...]:
    carried, for_condition, for_body = while_operands(operands, **graphs)
    last = run_while(lambda *c: run_condition(*c, *for_condition)[0], lambda *c: run_body(*c, *for_body), carried)
    return tuple(map(ops.copy, last))


def scan_by_replay(*operands: Tensor, **attrs: Any) -> tuple[Tensor, ...]:
    return scan_by_calls(_replaying(attrs["body"]), operands, **attrs)


def while_by_replay(*operands: Tensor, condition: Graph, body: Graph) -> tuple[Tensor, ...]:
    return while_by_calls(_replaying(condition), _replaying(body), operands, condition=condition, body=body)


def _replaying(graph: Graph) -> Callable[..., Tensors]:
    return lambda *inputs: replay(graph, inputs)


def _with_promoted_ints(state: Carried, carry: Any, sequences: Tensors, step: Callable[..., Any]) -> Carried:
    """As in JAX, a Python int in the carry is promoted if a step makes it floating-point, as a sum from 0 does."""
    given = list(trees.by_path(carry, state.root).values())
    try:
        with Body() as trace:
            inputs = [trace.input(f"carry_{i}", fixed_type(x)) for i, x in enumerate(state.leaves)]
            slices = [trace.input(f"x_{i}", fixed_type(x, 1)) for i, x in enumerate(sequences)]
            found = trees.by_path(step(state.tree(inputs), slices), state.root)
            floats = [
                type(x) is int and is_inexact(dtype_of(found[name])) for name, x in zip(state.names, given, strict=True)
            ]
    except Exception:
        # The loop itself reports a wrong step, and runs one that cannot be traced.
        return state
    promoted = [float(x) if is_float else x for x, is_float in zip(given, floats, strict=True)]
    return Carried.of(state.op, state.root, state.tree(promoted), sequences)


def _is_traced(tensors: Tensors) -> bool:
    kinds = (kind_of(innermost(x)) for x in tensors)
    return Trace.current() is not None or any(kind is not None and kind.HAS_CONTROL_FLOW for kind in kinds)


def _apply(op: Operator, operands: Tensors, attrs: Mapping[str, Any]) -> Tensors:
    """In a trace even a loop over constants is a node, since it may take long or never end."""
    trace = Trace.current()
    if trace is not None and all(type(x) is np.ndarray for x in operands):
        operands = [trace.lift(x) for x in operands]
    results: Tensors = apply(op, operands, attrs)
    return results


def _of_one_library(tensors: Tensors) -> Tensors:
    """A carry that starts as a Python number is NumPy's until it meets what the step closes over."""
    like = next((x for x in tensors if kind_of(innermost(x)) is not None), None)
    return [
        constant(np.asarray(x), like) if like is not None and isinstance(x, np.ndarray | np.generic) else x
        for x in tensors
    ]


def _as_tensor(x: Any, like: Tensor) -> Tensor:
    return promote("scan", x, like=like)[0] if type(x) in _NUMBERS else x


def _count(sequences: Tensors, length: Any) -> dims.Size:
    if any(not known_shape("scan", x) for x in sequences):
        raise ShapeError("scan: xs must have rank 1 or more")
    counts = [x.shape[0] for x in sequences] + ([] if length is None else [as_size("scan", "length", length)])
    if not counts:
        raise ArgumentError("scan: without xs, length must be given")
    require_at_least(counts[0], 0, lambda: f"scan: length cannot be negative, got {length}")
    for other in counts[1:]:
        require_equal(counts[0], other, lambda: f"scan: xs and length must agree in the number of steps, got {counts}")
    count: dims.Size = counts[0]
    return count


def _require_same_type(problem: str, old: Tensor, new: Tensor) -> None:
    if dtype_of(old) == dtype_of(new) and old.shape is not None and new.shape == old.shape:
        return
    message = f"{problem} from {type_of(old)} to {type_of(new)}"
    if dtype_of(old) != dtype_of(new):
        raise DTypeError(message)
    before, after = known_shape(problem, old), known_shape(problem, new)
    if len(before) != len(after):
        raise ShapeError(message)
    for a, b in zip(before, after, strict=True):
        require_equal(a, b, message.__str__)


def _bound_sizes(graph: Graph, types: Sequence[TensorType]) -> dict[str, dims.Size]:
    """The values of the graph's symbols for operands of these types, which must be those of its inputs."""
    sizes = bind_sizes(graph, [type.shape for type in types])
    for value, type in zip(graph.inputs, types, strict=True):
        if value.shape is not None:
            wanted = TensorType(value.dtype, dims.substitute(value.shape, sizes))
            _require_same_type("an operand differs from what the body takes:", wanted, type)
    return sizes


def _scan_infer(*types: TensorType, body: Graph, carries: int, sequences: int, reverse: bool) -> tuple[TensorType, ...]:
    carried, xs, closed = scan_operands(types, carries, sequences)
    count = _count(xs, None)
    sizes = _bound_sizes(body, [*carried, *[TensorType(x.dtype, x.shape[1:]) for x in xs], *closed])
    stacked = []
    for y in body.outputs[carries:]:
        if y.shape is None or not dims.symbols_of(y.shape) <= sizes.keys():
            raise ShapeError(f"the rank and sizes of y cannot depend on the data, got {y.type}")
        stacked.append(TensorType(y.dtype, (count, *dims.substitute(y.shape, sizes))))
    return *carried, *stacked


def _scan_vjp(back: Backward, *, body: Graph, carries: int, sequences: int, reverse: bool) -> list[Tensor | None]:
    """One scan finds the carry of each step again, and one in the other direction passes the cotangents back."""
    carried, xs, closed = map(tuple, scan_operands(back.inputs, carries, sequences))
    wanted = [*(is_inexact(dtype_of(x)) for x in carried), *back.wanted[carries:]]
    _, history = scan(lambda c, x: (tuple(replay(body, [*c, *x, *closed])[:carries]), c), carried, xs, reverse=reverse)

    def step(totals: Any, inputs: Any) -> tuple[Any, Any]:
        (d_carried, d_closed), (c, x, d_ys) = totals, inputs
        _, pullback = linearize(_replaying(body), [*c, *x, *closed], wanted)
        d_carried, d_xs, parts = map(tuple, scan_operands(pullback([*d_carried, *d_ys]), carries, sequences))
        sums = tuple([None if part is None else total + part for total, part in zip(d_closed, parts, strict=True)])
        return (d_carried, sums), d_xs

    seeds = tuple([g if is_inexact(dtype_of(g)) else None for g in back.cotangents])
    zeros = tuple(
        [ops.zeros_like(x) if want else None for x, want in zip(closed, wanted[-len(closed) :], strict=False)]
    )
    (d_carried, d_closed), d_xs = scan(
        step, (seeds[:carries], zeros), (history, xs, seeds[carries:]), reverse=not reverse
    )
    return [*d_carried, *d_xs, *d_closed]


def _scan_samples() -> Iterator[Sample]:
    for reverse in (False, True):
        yield Sample(values(2), values(5, 2), values(2, seed=1), reverse=reverse)
    yield Sample(values(2), values(0, 2), values(2, seed=1))
    yield Sample(values(1), values(5, 2), values(2), error=ShapeError, match="the step changes carry[0] from")


def _scan_sample_call(h: Tensor, xs: Tensor, w: Tensor, reverse: bool = False) -> Any:
    def step(carry: Any, x: Tensor) -> tuple[Any, Any]:
        h, count = carry
        h = ops.tanh(ops.add(ops.multiply(h, w), x))
        return (h, ops.add(count, 1)), (ops.multiply(h, x), ops.greater(x, 0))

    return scan(step, (h, 0), xs, reverse=reverse)


def _while_infer(*types: TensorType, condition: Graph, body: Graph) -> tuple[TensorType, ...]:
    carried, for_condition, for_body = while_operands(types, condition, body)
    _bound_sizes(condition, [*carried, *for_condition])
    _bound_sizes(body, [*carried, *for_body])
    return tuple(carried)


def _while_samples() -> Iterator[Sample]:
    for limit in (20, -1):
        yield Sample(values(3, low=0.5), np.array(limit, np.float32))
    yield Sample(values(3), values(2), error=ShapeError, match="must have one element")


def _while_sample_call(x: Tensor, limit: Tensor) -> Any:
    def grow(carry: Any) -> Any:
        return ops.add(carry[0], x), ops.add(carry[1], 1)

    return while_loop(
        lambda carry: ops.less(ops.add(ops.sum(carry[0]), ops.astype(carry[1], "float32")), limit), grow, (x, 0)
    )


SCAN = register(
    Operator(
        "scan",
        _scan_infer,
        scan_by_replay,
        gradient=Gradient(_scan_vjp, outputs=()),
        samples=_scan_samples,
        function=_scan_sample_call,
        multiple=True,
        costly=True,
    )
)
WHILE_LOOP = register(
    Operator(
        "while_loop",
        _while_infer,
        while_by_replay,
        samples=_while_samples,
        function=_while_sample_call,
        multiple=True,
        costly=True,
    )
)
