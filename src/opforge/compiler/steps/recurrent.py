"""Running a step that the user wrote as a layer, for `opforge.recurrent`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge import ops
from opforge.compiler.staged.hoisting import Hoisted, hoist
from opforge.compiler.staged.program import is_unwieldy
from opforge.compiler.steps.general import Untraceable, body_of, has_front_end, run_body, run_in_library
from opforge.compiler.steps.step_calls import StepCall
from opforge.compiler.steps.surroundings import Survey
from opforge.compiler.steps.unfused import Results, Unfused, judged, run_unfused
from opforge.core.dispatch import innermost
from opforge.core.errors import OpforgeError, TracingError
from opforge.core.graph import Graph, Value
from opforge.core.kinds import as_host_array, dtype_of
from opforge.core.operator import Trait, exact_key
from opforge.core.plans import PlanCache
from opforge.core.replay import replay
from opforge.core.subgraphs import describe
from opforge.core.types import Tensor, as_size
from opforge.ops.loops import LoopBody
from opforge.ops.recurrent.cell import Cell, States
from opforge.ops.recurrent.custom import run_cell
from opforge.transforms.refusals import MOVE_OUT, USE_WHERE, Unfusable, has_warned, place_in, place_of, warn_once

# For each step's code and the graph that it gave: the cell or the body, or why there is none.
_cells = PlanCache(256)
# For the outline of each step that is known to have no effect: how it runs, or None if it is fused.
_without_effect = PlanCache(256)
# For the switches of each step that has had effects: in how many calls in a row, and the latest.
_with_effects = PlanCache(256)
_UNWATCHED_CALLS = 16


def run(step: Callable[..., Any], *arguments: Any) -> tuple[Tensor, Any]:
    """`arguments` are the others of `opforge.recurrent`, in order."""
    call = StepCall.checked(step, *arguments)
    (y, finals), reason = _run(call.widened())
    if reason is not None and not has_warned(step, reason):
        warn_once(step, "recurrent: the step", reason.at(place_of(step)))
    if call.is_half:
        dtype = dtype_of(call.x)
        y, *finals = (
            ops.astype(result, dtype) if dtype_of(result) == np.float32 else result for result in (y, *finals)
        )
    return y, call.carried.tree(finals)


def cell_of(step: Callable[..., Any], x: Tensor, state: Any, weights: Any, seq_axis: int) -> Cell | LoopBody | str:
    """The cell or the body that `recurrent` runs for these arguments, or why it runs step by step."""
    call = StepCall.checked(step, x, None, state, weights, seq_axis, False, None).widened()
    plan = _plan(call, _survey(call, reads_data=True))
    if isinstance(plan, Unfused):
        return plan.reason.cause
    return plan.form if isinstance(plan.form, LoopBody) else plan.form.cell


class _Fused(NamedTuple):
    """`others` are the step's inputs after the states: its weights, and what it closes over."""

    form: Hoisted | LoopBody
    others: Sequence[Tensor]


class _RealStep(NamedTuple):
    inputs: Sequence[Tensor]
    results: Sequence[Tensor]


class _NoEffect(Exception):
    """Ends a loop whose first step had no effect."""

    def __init__(self, step: _RealStep | None) -> None:
        self.step = step


def _run(call: StepCall) -> tuple[Results, Unfusable | None]:
    """The results, and why they did not come from a fused kernel."""
    survey = _survey(call)
    if call.is_staged:
        return _run_staged(call, survey)
    arrays = [(type(innermost(t)), str(t.shape[2 * (t is call.x) :]), t.dtype) for t in (call.x, *call.carried.leaves)]
    key, first = (survey.outline, str(call.rows), "lengths" in call.operands, *arrays), None
    # `torch.jit.trace` runs a function twice, and wants the same calls from both runs.
    is_recorded = getattr(call.library, "is_traced", lambda x: False)(innermost(call.x))
    if (is_recorded or key not in _without_effect) and not survey.has_callbacks and 0 not in call.x.shape[:2]:
        try:
            return _run_until_proved(call, survey)
        except _NoEffect as proof:
            _with_effects.pop(survey.switches, None)
            first = proof.step
    plan = _without_effect.get(key) or _plan(call, survey, first, first is not None or key in _without_effect)
    if isinstance(plan, _Fused):
        _without_effect.keep(key, None, 0)
        return _run_fused(call, *plan), None
    if plan.has_effects:
        _without_effect.pop(key, None)
    else:
        _without_effect.keep(key, plan, 0)
    if plan.is_foreign:
        try:
            return run_in_library(call), None
        except Untraceable as error:
            plan = plan._replace(reason=_untraceable(error.__cause__ or error))
        except TracingError:
            # The plain loop can give the step any number of rows.
            pass
    return run_unfused(call, plan, call.run_steps), plan.reason


def _run_staged(call: StepCall, survey: Survey) -> tuple[Results, Unfusable | None]:
    """In a graph or under `jax.jit`, where the step is written once. An effect that is seen is an error."""
    plan = _plan(call, survey)
    if isinstance(plan, _Fused):
        return _run_fused(call, *plan), None
    effects = [plan.reason] if plan.has_effects else []
    if not effects and not plan.is_traceable:
        # Our own trace has stopped early, as it does at `jax.numpy`. JAX's reaches the rest of the step.
        try:
            results = run_in_library(call, lambda: _watched(call, _survey(call), effects))
        except Untraceable as error:
            raise error.__cause__ or error from None
    elif not effects:
        with _watched(call, _survey(call), effects):
            results = run_unfused(call, plan, call.run_steps)
    if effects:
        problem = f"one step must stand for all in a graph or under jit, but {effects[0].cause}"
        raise TracingError(f"recurrent: {problem}; {effects[0].remedy}")
    return results, plan.reason if plan.is_traceable else None


def _survey(call: StepCall, reads_data: bool = False) -> Survey:
    return Survey(call.step, call.tree, reads_data=reads_data)


@contextlib.contextmanager
def _watched(call: StepCall, before: Survey, effects: list[Unfusable]) -> Iterator[None]:
    """Add the effects of this block to the list. Where a plain loop can run, a doubt counts as one."""
    try:
        with before.watching(effects):
            yield
    finally:
        change = before.change_in(_survey(call, before.reads_data))
        effects[:] = filter(None, [change, *effects, None if call.is_staged else before.doubt])


def _run_until_proved(call: StepCall, survey: Survey) -> tuple[Results, Unfusable | None]:
    """Start the plain loop. If its first step has an effect, it goes on, so that nothing has to be undone."""
    effects: list[Unfusable] = []

    def run(xs: Sequence[Tensor], states: States) -> tuple[list[Tensor], Sequence[Tensor]]:
        if effects:
            return call.run_steps(xs, states)
        # The step may write to its arguments.
        own_x, *own_states = map(ops.copy, (xs[0], *states))
        try:
            with _watched(call, _survey(call, reads_data=True), effects):
                y, new = call.flat_step(own_x, tuple(own_states), call.tree)
        except Exception:
            if effects:
                raise
            # It may need all rows. If it is simply wrong, it raises its error again.
            raise _NoEffect(None) from None
        if not effects:
            raise _NoEffect(_RealStep([xs[0], *states], [y, *new]))
        first_step.close()
        others, last = call.run_steps(xs[1:], tuple(new)) if len(xs) > 1 else ([], new)
        return [y, *others], last

    # Watching a step takes as long as many steps, so one that keeps having effects is watched only now and then.
    streak, reason = _with_effects.get(survey.switches, (0, Unfusable("it may have an effect", MOVE_OUT)))
    effects += [reason] * bool(streak > 1 and streak % _UNWATCHED_CALLS)
    holds_rows = "lengths" in call.operands and survey.reads_rows(call.rows)
    with contextlib.ExitStack() as first_step:
        if not effects:
            first_step.enter_context(_uncounted(call))
        results = run_unfused(call, Unfused(reason, has_effects=True, holds_rows=holds_rows), run)
    if not effects:
        return results, None
    _with_effects.keep(survey.switches, (streak + 1, effects[0]), 0)
    return results, effects[0]


def _uncounted(call: StepCall) -> Any:
    return getattr(call.library, "uncounted", contextlib.nullcontext)(innermost(call.x))


def _plan(call: StepCall, survey: Survey, first: _RealStep | None = None, is_proved: bool = False) -> _Fused | Unfused:
    if survey.has_callbacks:
        return Unfused(Unfusable("it may call back from JAX", MOVE_OUT))
    effects: list[Unfusable] = []
    try:
        # The step takes the same path as when it had no effect, unless it may branch on data that the outline lacks.
        with contextlib.nullcontext() if is_proved and survey.is_outline_whole else _watched(call, survey, effects):
            graph, others = call.traced(call.rows)
    except Exception as error:
        if isinstance(innermost(call.x), Value):
            raise
        # A step that is simply wrong raises its error again in the plain loop, on real arrays.
        if effects:
            return Unfused(effects[0], has_effects=True)
        return Unfused(_untraceable(error), is_foreign=has_front_end(call))
    if effects and not (call.is_staged and _has_settled(call, graph)):
        return Unfused(effects[0], has_effects=True, holds_rows=survey.reads_rows(call.rows))
    if first is not None and _differs(call, *first):
        return Unfused(
            Unfusable("a real step gives other results than its trace", "do not test the kind of its arrays")
        )
    has_lengths = "lengths" in call.operands
    key = (id(getattr(call.step, "__code__", type(call.step))), exact_key(describe(graph)), has_lengths)
    if (outcome := _cells.get(key)) is None:
        try:
            outcome = _cells.keep(key, _fused_form(graph, len(call.carried.leaves), has_lengths))
        except Unfusable as reason:
            outcome = _cells.keep(key, judged(call, graph, reason.at("")), 0)
    return outcome if isinstance(outcome, Unfused) else _Fused(outcome, others)


def _untraceable(error: BaseException) -> Unfusable:
    cause = f"it cannot be traced ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
    remedy = f"write it with opforge.ops or jax.numpy, and in place of a branch {USE_WHERE}"
    return Unfusable(cause, remedy, place_in(error))


def _fused_form(graph: Graph, carries: int, has_lengths: bool) -> Hoisted | LoopBody:
    """A cell also has kernels for a GPU, and skips padded steps."""
    try:
        hoisted = hoist(graph, carries)
    except Unfusable:
        return body_of(graph, carries, has_lengths)
    if is_unwieldy(hoisted.cell):
        with contextlib.suppress(Unfusable):
            return body_of(graph, carries, has_lengths)
    return hoisted


def _has_settled(call: StepCall, graph: Graph) -> bool:
    """Whether a second step has no effect and does the same as the first, which may have filled a cache."""
    effects: list[Unfusable] = []
    with _watched(call, _survey(call), effects):
        again, _ = call.traced(call.rows)
    return not effects and describe(again) == describe(graph)


def _differs(call: StepCall, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
    """A second line of defence, against a step that treats traced values otherwise than arrays."""
    unseen = getattr(call.library, "unseen_by_jit", contextlib.nullcontext)
    try:
        with unseen(), _uncounted(call), np.errstate(all="ignore"):
            graph, others = call.traced(as_size("recurrent", "rows", inputs[0].shape[0]))
            if any(Trait.RANDOM in node.operator.traits for node in graph.walk()):
                return False
            pairs = zip(replay(graph, [*inputs, *call.beside_x(others)]), results, strict=True)
            hosted = [[as_host_array(innermost(ops.astype(y, "float32"))) for y in pair] for pair in pairs]
    except OpforgeError:
        # Their data cannot be read.
        return False
    return any(a.shape != b.shape or not np.allclose(a, b, 1e-2, 1e-4, equal_nan=True) for a, b in hosted)


def _run_fused(call: StepCall, hoisted: Hoisted | LoopBody, others: Sequence[Tensor]) -> Results:
    if isinstance(hoisted, LoopBody):
        return run_body(call, hoisted, others)
    cell, states = hoisted.cell, call.carried.leaves
    x, *weights = hoisted.operands(call.x, call.beside_x(others), call.seq_axis)
    names, tensors = (*cell.states, *cell.weights), (*states, *weights)
    operands = {**call.operands, "x": x, **{n: ops.expand_dims(t) for n, t in zip(names, tensors, strict=True)}}
    y, *finals = run_cell(cell, operands, seq_axis=call.seq_axis, reverse=call.reverse, **call.precision)
    return y, [ops.squeeze(final, 0) for final in finals]
