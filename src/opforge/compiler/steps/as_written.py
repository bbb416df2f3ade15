"""A step function in a Python loop, in which each step is given only the rows that reach it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core.dispatch import constant
from opforge.core.lengths import spans_of
from opforge.core.types import Array, Tensor
from opforge.ops.loops.scanning import steps_of
from opforge.ops.recurrent.cell import States

# As `StepCall.run_steps`.
Steps = Callable[[Sequence[Tensor], States], tuple[list[Tensor], Sequence[Tensor]]]


def on_live_rows(
    run: Steps, x: Tensor, lengths: Array, resets: Tensor | None, states: States, seq_axis: int, backwards: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    """`y` and the final states. At least one row has a step, and a step that no row reaches is not run."""
    steps, order = x.shape[seq_axis], -1 if backwards else 1
    real = np.arange(lengths.max())[:, None] < lengths
    xs, counts = _steps_of(ops.moveaxis(x, seq_axis, 0)), real.sum(1).tolist()
    marks = () if resets is None else ops.unstack(resets, axis=seq_axis)
    spans = []
    for span in spans_of(counts, backwards, bool(marks)):
        live, is_all, marked = np.flatnonzero(real[span[0]]), counts[span[0]] == len(lengths), span[0] + backwards
        own = states if is_all else tuple([ops.gather(state, live) for state in states])
        if marks and marked < len(real):
            restarts = ops.logical_and(ops.gather(marks[marked], live), constant(real[marked, live], marks[0]))
            own = tuple([ops.where(_along_rows(restarts, state), ops.zeros_like(state), state) for state in own])
        outputs, new = run([xs[t] if is_all else ops.gather(xs[t], live) for t in span], own)
        own, shape = tuple(new), outputs[0].shape
        # It is one call, where `ops.stack` makes one for each step.
        joined = ops.concat(outputs[::order]) if shape else ops.stack(outputs[::order])
        y = ops.moveaxis(ops.reshape(joined, (len(span), *shape), allowzero=True), 0, seq_axis if shape else 0)
        if not is_all:
            # Each row is taken from the live ones, or else from those that come after them.
            places = np.where(real[span[0]], np.cumsum(real[span[0]]) - 1, len(live) + np.arange(len(lengths)))
            own = tuple([ops.gather(ops.concat(pair), places) for pair in zip(own, states, strict=True)])
            y = ops.gather(_padded(y, 1 - seq_axis, 1), np.minimum(places, len(live)), 1 - seq_axis)
        states = own
        spans.append(y)
    y = ops.concat(spans[::order], seq_axis)
    return y if len(real) == steps else _padded(y, seq_axis, steps - len(real)), states


def _steps_of(x: Any) -> Sequence[Tensor]:
    steps: Sequence[Tensor] = x.unbind() if hasattr(x, "unbind") else list(steps_of(x, False))
    return steps


def _along_rows(mask: Tensor, like: Tensor) -> Tensor:
    mask = constant(mask, like) if isinstance(mask, np.ndarray) else mask
    return ops.reshape(mask, (mask.shape[0], *[1] * (len(like.shape) - 1)))


def _padded(x: Tensor, axis: int, count: int) -> Tensor:
    return ops.pad(x, [(0, count * (other == axis)) for other in range(len(x.shape))])
