"""`scan`: a loop over the first axis of its sequences."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims, trees
from opforge.core.bodies import Body, fixed_type
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.dtypes import is_inexact
from opforge.core.errors import ArgumentError, ShapeError
from opforge.core.graph import Graph
from opforge.core.kinds import as_tensor, dtype_of, type_of
from opforge.core.operator import Backward, Gradient, Operator, Sample, register
from opforge.core.replay import replay
from opforge.core.tape import linearize
from opforge.core.types import Tensor, TensorType, as_size, known_shape
from opforge.ops.loops.carrying import (
    Carried,
    Tensors,
    apply_loop,
    as_pair,
    bound_sizes,
    is_traced,
    of_one_library,
    replaying,
    require_same_type,
    scan_operands,
    tensor_beside,
)
from opforge.ops.sampling import values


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
        return state.following(carried, new), [tensor_beside(y, slices[0]) for y in ys]

    if count != 0 and not is_traced([*state.leaves, *sequences]):
        last, stacked = run_scan(flat, state.leaves, sequences, bool(reverse))
    else:
        with Body(beside=[*state.leaves, *sequences]) as trace:
            inputs, slices = _step_inputs(trace, state.leaves, sequences)
            carried, ys = flat(inputs, slices)
            body = trace.finish([*carried, *ys])
        attrs = {"body": body, "carries": len(inputs), "sequences": len(slices), "reverse": bool(reverse)}
        results = apply_loop(SCAN, [*state.leaves, *sequences, *trace.operands], attrs) if body.outputs else ()
        last, stacked = results[: len(inputs)], list(results[len(inputs) :])
    return state.tree(last), trees.unflatten(ys_layout, stacked)


def run_scan(
    step: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]], carried: Tensors, sequences: Tensors, reverse: bool
) -> tuple[Tensors, list[Tensor]]:
    """A scan of at least one step, as a Python loop."""
    outputs: list[Tensors] = []
    for inputs in zip(*[steps_of(x, reverse) for x in sequences], strict=True):
        carried, ys = step(carried, inputs)
        for first, y in zip(outputs[0] if outputs else (), ys, strict=False):
            require_same_type("scan: y changes between steps", first, y)
        if ys:
            outputs.append(ys)
    return carried, [
        ops.stack(of_one_library(parts[::-1] if reverse else parts)) for parts in zip(*outputs, strict=True)
    ]


def steps_of(x: Tensor, reverse: bool) -> Iterable[Tensor]:
    """The steps of `x`. NumPy's are made as needed, to save memory; `unstack` gives the others one gradient."""
    if type(x) is np.ndarray:
        return (x[step, ...] for step in range(len(x))[:: -1 if reverse else 1])
    return ops.unstack(x)[:: -1 if reverse else 1]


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


def scan_by_replay(*operands: Tensor, **attrs: Any) -> tuple[Tensor, ...]:
    return scan_by_calls(replaying(attrs["body"]), operands, **attrs)


def _step_inputs(trace: Body, carried: Tensors, sequences: Tensors) -> tuple[Tensors, Tensors]:
    """A body's inputs: the carry, and one step of each sequence."""
    inputs = [trace.input(f"carry_{i}", fixed_type(x)) for i, x in enumerate(carried)]
    return inputs, [trace.input(f"x_{i}", fixed_type(x, 1)) for i, x in enumerate(sequences)]


def _with_promoted_ints(state: Carried, carry: Any, sequences: Tensors, step: Callable[..., Any]) -> Carried:
    """As in JAX, a Python int in the carry is promoted if a step makes it floating-point, as a sum from 0 does."""
    given = list(trees.by_path(carry, state.root).values())
    try:
        with Body() as trace:
            inputs, slices = _step_inputs(trace, state.leaves, sequences)
            found = trees.by_path(step(state.tree(inputs), slices), state.root)
            floats = [
                type(x) is int and is_inexact(dtype_of(found[name])) for name, x in zip(state.names, given, strict=True)
            ]
    except Exception:
        # The loop itself reports a wrong step, and runs one that cannot be traced.
        return state
    promoted = [float(x) if is_float else x for x, is_float in zip(given, floats, strict=True)]
    return Carried.of(state.op, state.root, state.tree(promoted), sequences)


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


def _scan_infer(*types: TensorType, body: Graph, carries: int, sequences: int, reverse: bool) -> tuple[TensorType, ...]:
    carried, xs, closed = scan_operands(types, carries, sequences)
    count = _count(xs, None)
    sizes = bound_sizes(body, [*carried, *[TensorType(x.dtype, x.shape[1:]) for x in xs], *closed])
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
        _, pullback = linearize(replaying(body), [*c, *x, *closed], wanted)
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
