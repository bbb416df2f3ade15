"""Running a step function that is not fused: as a scan or a Python loop, on all rows or on the live ones."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from opforge import ops
from opforge.compiler.steps.as_written import Steps, on_live_rows
from opforge.compiler.steps.live_rows import crossings, over_live_rows
from opforge.compiler.steps.step_calls import StepCall
from opforge.core.dispatch import innermost
from opforge.core.errors import OpforgeError, TracingError
from opforge.core.graph import Graph
from opforge.core.kinds import as_host_array
from opforge.core.replay import replay
from opforge.core.types import Array, Tensor
from opforge.ops.lengths import bounded_lengths
from opforge.ops.loops import run_scan
from opforge.ops.recurrent.cell import States
from opforge.ops.recurrent.custom import ROWS
from opforge.ops.recurrent.stepping import Batch, Loop
from opforge.transforms.refusals import Unfusable

Results: TypeAlias = tuple[Tensor, Sequence[Tensor]]


class Unfused(NamedTuple):
    """What is known of a step. One that `holds_rows` reads an array with an entry for each row, so it needs all."""

    reason: Unfusable
    is_traceable: bool = False
    has_effects: bool = False
    holds_rows: bool | None = None
    mixes_rows: bool | None = None
    # Whether its library may trace and fuse it, where we could not.
    is_foreign: bool = False


def judged(call: StepCall, graph: Graph, reason: Unfusable) -> Unfused:
    """For a step without effect that has this graph. With a symbol for their number, its rows are easier to follow."""
    symbolic = _with_any_rows(call)
    mixes_rows = bool(crossings(symbolic[0] if symbolic else graph, len(call.carried.leaves)))
    return Unfused(reason, is_traceable=True, holds_rows=symbolic is None, mixes_rows=mixes_rows)


def _with_any_rows(call: StepCall) -> tuple[Graph, list[Tensor]] | None:
    try:
        graph, others = call.traced(ROWS if isinstance(call.rows, int) else call.rows)
    except Exception:
        return None
    return None if graph.conditions and isinstance(call.rows, int) else (graph, others)


def run_unfused(call: StepCall, known: Unfused, run: Steps) -> Results:
    """`run` is the call's `run_steps`, or watches it."""
    has_lengths, library = "lengths" in call.operands, call.library
    scans = known.is_traceable and (call.is_staged or getattr(library, "HAS_CONTROL_FLOW", False))
    mixes_rows = has_lengths and known.mixes_rows
    if not (call.is_staged or (has_lengths and known.holds_rows) or (scans and not mixes_rows)):
        # Reading lengths waits for their device.
        lengths = _known_lengths(call, may_wait=known.mixes_rows is not False)
        if lengths is not None and lengths.any():
            resets, states = call.operands.get("resets"), tuple(call.carried.leaves)
            try:
                return on_live_rows(run, call.x, lengths, resets, states, call.seq_axis, call.reverse)
            except (OpforgeError, RuntimeError, TypeError, ValueError):
                # The step may have failed because it needs all rows. If that is unknown and it has no effect, retry.
                if known.holds_rows is not None or known.has_effects or lengths.min() == lengths.max():
                    raise
    batch = Batch("recurrent", call.operands, call.seq_axis, borrowing=True)
    if mixes_rows:
        return _with_masked_statistics(call, batch, None if scans else run_scan)

    def step(inputs: Sequence[Tensor], states: States) -> tuple[Tensor, Sequence[Tensor]]:
        (y,), new = run(inputs[:1], states)
        return y, new

    return batch.run(step, [batch.x], tuple(call.carried.leaves), call.reverse, None if scans else run_scan)


def _known_lengths(call: StepCall, may_wait: bool) -> Array | None:
    x, lengths = call.x, call.operands.get("lengths")
    steps, rows = x.shape[call.seq_axis], x.shape[1 - call.seq_axis]
    if not isinstance(steps, int) or not isinstance(rows, int):
        return None
    if lengths is None:
        return np.full(rows, steps)
    if getattr(call.library, "is_traced", None) and hasattr(lengths, "grad") and call.library.is_traced(lengths):
        return None
    lengths = innermost(bounded_lengths("recurrent", lengths, steps, lengths))
    try:
        return as_host_array(lengths)
    except TracingError:
        return None
    except OpforgeError:
        return np.array(lengths.tolist()) if may_wait and hasattr(lengths, "tolist") else None


def _with_masked_statistics(call: StepCall, batch: Batch, loop: Loop | None) -> Results:
    graph, others = _with_any_rows(call) or call.traced(call.rows)
    masked = over_live_rows(graph, len(call.carried.leaves))
    if masked is None:
        raise _cannot_hide_padding()
    others = call.beside_x(others)

    def step(inputs: Sequence[Tensor], states: States) -> tuple[Tensor, Sequence[Tensor]]:
        # A step that no row reaches takes all rows, so that its dropped results hold no NaN.
        live = ops.logical_or(inputs[1], ops.logical_not(ops.any(inputs[1])))
        y, *new = replay(masked, [inputs[0], *states, *others, live])
        return y, new

    return batch.run(step, [batch.x, batch.real], tuple(call.carried.leaves), call.reverse, loop)


def _cannot_hide_padding() -> TracingError:
    return TracingError(
        "recurrent: the step works across the rows of the batch, and here it cannot be given only the rows that have "
        "not ended; use ops.sum, mean, max and min over the rows, which leave out padding, or pass no lengths"
    )
