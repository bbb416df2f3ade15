"""`scan`, `while_loop` and `loop` as a Loop node.

The call's inputs are the most steps, whether to take a first one, the carry, then what the body reads. Its body takes
the step's number, a flag that it ignores, the carry and the rest, and gives whether to go on, the carry, then what is
stacked. OpenVINO 2026.5 leaves the results of a Loop without steps unwritten, so one that may have none is in an If.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opforge import ops
from opforge.backends.common.conditional import held
from opforge.backends.common.lowering import Refusal, Rule, Translation, shape_of
from opforge.backends.common.rules import SliceInputs
from opforge.core import dims
from opforge.core.bodies import Body
from opforge.core.dims import Dim, Size
from opforge.core.graph import Graph, Value
from opforge.core.replay import bind_sizes, replay
from opforge.core.types import Array, Tensor, TensorType
from opforge.ops.loops import LOOP, SCAN, scan_operands, while_operands
from opforge.ops.loops.carrying import Tensors, apply_loop
from opforge.transforms.carry_copies import copied, needs_copy


class Dialect(NamedTuple):
    """How a target's Loop differs from the other's."""

    slice_inputs: SliceInputs
    # The most steps of a loop that has no limit.
    unlimited: Array | None
    # Whether it joins each step's outputs along their first axis, and not along a new one.
    joins: bool


def loop_rules(dialect: Dialect) -> dict[str, Rule]:
    def scan(t: Translation, *operands: Value, body: Graph, carries: int, sequences: int, reverse: bool) -> Tensors:
        carried, xs, closed = scan_operands(operands, carries, sequences)
        steps, attrs = shape_of(xs[0])[0], t.node.attrs
        if steps == 0:
            return _skipped(t, carried)()
        # Where one of these is 0 the loop is skipped, so its steps need no guards against an empty batch.
        if doubtful := [size for size in dict.fromkeys([steps, *_common_sizes(t)]) if t.may_be_empty(size)]:
            has_work = functools.reduce(ops.logical_and, [ops.from_dims(size) > 0 for size in doubtful])
            return ops.cond(has_work, lambda: apply_loop(SCAN, operands, attrs), _skipped(t, carried))
        xs = [ops.reverse(x, 0) for x in xs] if reverse else xs
        results = _emit(t, dialect, body, carried, xs, closed, steps)
        return *results[:carries], *[ops.reverse(y, 0) if reverse else y for y in results[carries:]]

    def loop(t: Translation, proceed: Value, *operands: Value, body: Graph, carries: int) -> Tensors:
        if proceed.constant is not None and proceed.constant.item():
            return _emit(t, dialect, body, operands[:carries], (), operands[carries:], None)
        attrs = t.node.attrs
        return ops.cond(
            proceed, lambda: apply_loop(LOOP, [np.array(True), *operands], attrs), _skipped(t, operands[:carries])
        )

    return {"scan": scan, "loop": loop, "while_loop": _while_loop}


def _while_loop(t: Translation, *operands: Value, condition: Graph, body: Graph) -> Tensors:
    carried, for_condition, for_body = while_operands(operands, condition, body)

    def test(carried: Tensors) -> Tensor:
        return ops.reshape(replay(condition, [*carried, *for_condition], traced=True)[0], ())

    with Body() as trace:
        inputs = [trace.input(f"carry_{position}", x.type) for position, x in enumerate(carried)]
        after = replay(body, [*inputs, *for_body], traced=True)
        # A carry that never changes is tested at its first value, so a flag that stays true is seen to be.
        tested = [first if y is x else y for first, x, y in zip(carried, inputs, after, strict=True)]
        step = trace.finish([test(tested), *after])
    return apply_loop(LOOP, [test(carried), *carried, *trace.operands], {"body": step, "carries": len(carried)})


def _comes_from_the_loop(t: Translation, size: Size) -> bool:
    return any(t.source_of(name).producer is t.node for name in dims.symbols_of(size))


def _common_sizes(t: Translation) -> list[Size]:
    """The sizes that all of the loop's results have, if their shapes are known before it runs."""
    shapes = [shape_of(y) for y in t.node.outputs]
    if any(_comes_from_the_loop(t, size) for shape in shapes for size in shape):
        return []
    return [size for size in shapes[0] if isinstance(size, Dim) and all(size in shape for shape in shapes)]


def _skipped(t: Translation, carried: Tensors) -> Callable[[], Tensors]:
    """The results of a loop that is not run. A size that only running it would tell is 0."""
    outputs = t.node.outputs
    types = [(y.dtype, [0 if _comes_from_the_loop(t, n) else n for n in shape_of(y)]) for y in outputs[len(carried) :]]
    return lambda: [*carried, *[ops.zeros(tuple(shape), dtype=dtype, like=outputs[0]) for dtype, shape in types]]


def _emit(
    t: Translation, dialect: Dialect, body: Graph, carried: Tensors, xs: Tensors, closed: Tensors, steps: Size | None
) -> Tensors:
    """A Loop of one step or more. Without `steps`, the body's first result says whether to go on."""
    carries, results = len(carried), t.node.outputs
    operands = [t.lift(x) for x in (*carried, *xs, *closed)]
    sequences = range(carries, carries + len(xs))
    types = [TensorType(x.dtype, shape_of(x)[i in sequences :]) for i, x in enumerate(operands)]
    # A constant stays one inside the body, so that a runtime can prepare its weights.
    passed = [i for i, x in enumerate(operands) if i < carries or x.constant is None]
    variables = {body.inputs[i] for i in passed}
    sizes = bind_sizes(body, [type.shape for type in types])
    fixed = {name: size for name, size in sizes.items() if body.sources[name][0] not in variables}
    # OpenVINO divides by the size of a step's output.
    stacked = [i for i in range(carries, len(results)) if steps is None or 0 not in shape_of(results[i])]
    inputs: list[Value] = []
    # Two more carries: a zero for `held`, and the outcome of the checks, if the body has any.
    extra: list[Array] = [np.zeros(1, np.int64)]

    def enter(inner: Translation) -> tuple[list[Value], list[Tensor]]:
        inputs.extend([inner.input("step", TensorType(np.int64, ())), inner.input("flag", TensorType(bool, ()))])
        given = dict(enumerate(operands))
        for i in passed:
            own: tuple[Size | None, ...] | None = body.inputs[i].shape
            if own is None:
                # The body was traced before this operand had a rank.
                own = tuple([size if isinstance(size, int) else None for size in types[i].shape or ()])
            shape = (*[None] * (i in sequences), *dims.substitute(own, fixed))
            inputs.append(inner.input(f"operand_{i}", TensorType(operands[i].dtype, shape)))
            given[i] = inputs[-1]
        with inner.trusting():
            lifted = [(inner.lift(x), i in sequences) for i, x in given.items()]
            return inputs, [ops.gather(x, inputs[0]) if is_sequence else x for x, is_sequence in lifted]

    def finish(inner: Translation, outputs: list[Value]) -> list[Tensor]:
        proceed, *outputs = outputs if steps is None else (inner.lift(np.array(True)), *outputs)
        if steps is None and proceed.constant is not None and proceed.constant.item():
            # A runtime cannot be interrupted, and OpenVINO would hang while it compiles.
            raise Refusal("it would never end, since its condition is always true and it has no limit")
        before = inputs[2 : 2 + carries]
        after = [copied(y) if needs_copy(x, y, set(before)) else y for x, y in zip(before, outputs, strict=False)]
        if (outcome := inner.outcome) is not None:
            extra.append(np.zeros((), np.float32))
            # What a failed step computes may never end the loop.
            proceed = proceed & (outcome == 0)
        added = [inner.input(f"extra_{i}", TensorType(x.dtype, x.shape)) for i, x in enumerate(extra)]
        inputs[2 + carries : 2 + carries] = added
        with inner.trusting():
            after += [extra[0], *[outcome + earlier for earlier in added[1:]]]
        return [proceed, *after, *[ops.expand_dims(outputs[i], 0) if dialect.joins else outputs[i] for i in stacked]]

    lowered = t.branch(body, types, finish, enter)
    most = dialect.unlimited if steps is None else ops.from_dims(steps)
    returned: list[Tensor] = [*results[:carries], *extra, *[results[i] for i in stacked]]
    outputs = t.emit(
        "Loop",
        [most, np.array(True), *operands[:carries], *extra, *[operands[i] for i in passed[carries:]]],
        {"body": lowered, "carries": carries + len(extra)},
        [(y.dtype, y.shape) for y in returned],
    )
    zero, *outcomes = outputs[carries : carries + len(extra)]
    for outcome in outcomes:
        t.report(outcome)
    found = dict(zip([*range(carries), *stacked], [*outputs[:carries], *outputs[carries + len(extra) :]], strict=True))
    return [
        held(t, dialect.slice_inputs, found[i], zero) if i in found else ops.zeros_like(y)
        for i, y in enumerate(results)
    ]
