"""How a loop runs once the outcome for its step is known: fused, as written, or as written for its first step alone."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import internals, modes
from opforge.core import first_use
from opforge.core.errors import ArgumentError, BoundsError
from opforge.torch.capture import trees
from opforge.torch.capture.outcomes import Captured, Refusal
from opforge.torch.steps.stepping import Batch, Loop, Results, may_see_padding, run_as_written, without_rows
from opforge.transforms.refusals import Unfusable

AS_WRITTEN = Refusal(None)
# What a kernel raises for an index or a matrix that PyTorch refuses too. The plain loop then gives PyTorch's error.
DATA_ERRORS = (ArgumentError, BoundsError)
# The outcome after such an error. The proof showed that the step has no effects and mixes no rows, but it may read a
# tensor with an entry for each row.
AFTER_DATA_ERROR = Refusal(None, mixes_rows=False, holds_rows=True, has_effects=False)
_NEVER_FILLED = Unfusable("its first step keeps differing from the others", "fill its caches before the loop")
# The steps whose first call ran as written under hooks on saved tensors, such as those of checkpointing.
_settled: weakref.WeakSet[Any] = weakref.WeakSet()


def data_errors() -> tuple[type[Exception], ...]:
    """The errors on which to fall back to the plain loop.

    A tracer runs no kernel, so an error there has another cause, and falling back would unroll the loop in silence.
    """
    return () if modes.in_jit_trace() or torch.compiler.is_exporting() else DATA_ERRORS


def fusing() -> Any:
    """The module that fuses a step, here or in Dynamo's graph. It loads late, because it needs private names."""
    if torch.compiler.is_dynamo_compiling():
        from opforge.torch.steps import fusing_in_graph

        return fusing_in_graph
    return first_use.module("opforge.torch.steps.fusing")


class FusableLoop(Loop):
    """A loop of `scan`, or one direction of `Recurrent`. `axes` has the time axis of each of `xs`."""

    def capture(self, xs: Sequence[Tensor], axes: Sequence[int], states: Sequence[Tensor]) -> Captured | Refusal:
        raise NotImplementedError

    def run_fused(self, captured: Captured, batch: Batch, states: list[Tensor]) -> Results:
        raise NotImplementedError

    def warn(self, reason: Any) -> None:
        raise NotImplementedError

    def gains_in_one_step(self) -> bool:
        return False

    def outcome(
        self, xs: Sequence[Tensor], axes: Sequence[int], states: Sequence[Tensor], lengths: Any, may_settle: bool = True
    ) -> Captured | Refusal:
        steps = xs[0].shape[axes[0]]
        if not torch.compiler.is_dynamo_compiling():
            is_single = type(steps) is int and steps == 1 and lengths is None
            if xs[0].is_meta or (is_single and not self.gains_in_one_step()):
                return AS_WRITTEN
            # Checkpointing runs a loop again, and it must then save what it saved the first time.
            if may_settle and _settled and internals.saving_hooks(True) and fusing().owner_of(self.target) in _settled:
                return Refusal(None, settles=True)
        outcome = self.capture(xs, axes, states)
        if type(outcome) is Captured and not outcome.assigns:
            return outcome
        fills = isinstance(outcome, Refusal) and outcome.fills
        if (fills or isinstance(outcome, Captured)) and steps:
            # Run one step only for its effects, which do not depend on the data.
            with modes.uncounted(xs[0]):
                first = [x.select(axis, 0).clone() for x, axis in zip(xs, axes, strict=True)]
                carry = trees.unflatten(self.of_carry, [state.clone() for state in self.of_one_direction(states)])
                self.step(carry, trees.unflatten(self.of_xs, first))
        if not (fills and steps):
            return outcome
        outcome = self.capture(xs, axes, states)
        return Refusal(_NEVER_FILLED) if isinstance(outcome, Refusal) and outcome.fills else outcome

    def of_one_direction(self, states: Sequence[Tensor]) -> Sequence[Tensor]:
        """The states as a step takes them, from those that `capture` takes. `for_capture` is the inverse."""
        return states

    def for_capture(self, states: Sequence[Tensor]) -> Sequence[Tensor]:
        return states

    def run(self, outcome: Any, batch: Batch, states: list[Tensor], may_settle: bool = True) -> Results:
        if isinstance(outcome, Captured):
            try:
                return self.run_fused(outcome, batch, states)
            except data_errors():
                outcome = AFTER_DATA_ERROR
        if torch.compiler.is_dynamo_compiling() and batch.lengths is not None and not may_see_padding(outcome):
            internals.break_graph(f"{self.name}: this step must be given only the rows that have not ended")
        if outcome.settles and may_settle and batch.has_known_lengths and batch.longest() > 1:
            return self._after_first_step(outcome, batch, states)
        results = run_as_written(self, batch, states, outcome)
        # Warn only now, because a step that cannot be traced may simply be wrong, and then has raised.
        if outcome.reason is not None:
            self.warn(outcome.reason)
        return results

    def _after_first_step(self, refusal: Refusal, batch: Batch, states: list[Tensor]) -> Results:
        """The first step differs from the others, so it runs as written. The others may then be fused."""
        early, late = batch.cut(batch.longest() - 1 if self.backwards else 1)
        first, rest = (late, early) if self.backwards else (early, late)
        states, ys, _ = run_as_written(self, first, states, refusal)
        if self.backwards and late.resets is not None:
            states = without_rows(late.resets[0], states)
        self.numbers = tuple([position for position in self.numbers if not states[position].dim()])
        outcome = self.outcome(rest.xs, [0] * len(rest.xs), self.for_capture(states), rest.lengths, False)
        if isinstance(outcome, Captured) and not torch.compiler.is_dynamo_compiling() and internals.saving_hooks(True):
            _settled.add(fusing().owner_of(self.target))
        states, others, layout = self.run(outcome, rest, states, may_settle=False)
        pairs = zip(others, ys, strict=True) if self.backwards else zip(ys, others, strict=True)
        return Results(states, [torch.cat(pair, self.dim) for pair in pairs], layout)
