"""A loop over a step's jaxpr, and the ways to run it: as `lax.scan`, which is its meaning, or fused."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import lax
from jax.extend.core import unmapped_aval

from opforge.arrays.jax import control, meshes
from opforge.arrays.jax.gradients import is_float
from opforge.arrays.jax.linear import Tensors, picked, replaced
from opforge.compiler.loops import require_fusable
from opforge.core.dims import holds_jax_size
from opforge.core.types import Tensor
from opforge.jax import padding
from opforge.jax.bodies import Translated, from_held, translate, work_of
from opforge.jax.programs import Program, avals_of, place_of_equation
from opforge.jax.rows import row_axes
from opforge.jax.translation import HOLDS_A_KERNEL
from opforge.transforms.refusals import MOVE_OUT, Blame, Unfusable

Flags = tuple[bool, ...]

# A loop with less work than this, as `work_of` counts it over all steps, takes XLA less time than a call of a kernel.
FUSED_FROM = 200_000


@dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """The operands are the states, the sequences, the constants and the marks. Results are states, then outputs."""

    # It takes the states, one step of each sequence, and the constants.
    step: Program
    states: int
    sequences: int
    length: Any
    reverse: bool
    unroll: Any
    # Which of "lengths" and "resets" are given.
    marks: tuple[str, ...]
    blame: Blame
    # What has been derived from the loop.
    derived: dict[Any, Any] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"<{self.length} steps of {len(self.step.equations)} equations>"

    def kept(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self.derived:
            self.derived[key] = make()
        return self.derived[key]

    def grouped(self, operands: Sequence[Any]) -> tuple[Tensors, Tensors, Tensors, dict[str, Any]]:
        first, last = self.states + self.sequences, len(self.step.inputs)
        marks = dict(zip(self.marks, operands[last:], strict=True))
        return operands[: self.states], operands[self.states : first], operands[first:last], marks

    @functools.cached_property
    def results(self) -> list[Any]:
        avals = avals_of(self.step.outputs)
        return [*avals[: self.states], *[unmapped_aval(self.length, 0, y) for y in avals[self.states :]]]

    def plain(self, *operands: Tensor, scan: Callable[..., Any] | None = None) -> list[Tensor]:
        """`scan` takes the place of `lax.scan`."""
        states, xs, constants, marks = self.grouped(operands)
        if "lengths" in marks and marks["lengths"].shape[0] not in (0, 1):
            axes = self.kept("row axes", lambda: row_axes(self.step, self.states + self.sequences))
            constants = padding.lent_constants(constants, axes, marks["lengths"])

        def step(states: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
            results = self.step(*states, *slices, *constants)
            return tuple(results[: self.states]), tuple(results[self.states :])

        run: Any = functools.partial(scan or lax.scan, reverse=self.reverse, unroll=self.unroll)
        is_padded = marks and self.length != 0
        finals, ys = padding.run(step, states, xs, marks, self.reverse, run) if is_padded else run(step, (*states,), xs)
        return [*finals, *ys]

    def translation(self, trains: bool) -> Translated | None:
        """None if the loop cannot be fused, and then the user is told why."""
        outcome: Translated | Unfusable = self.kept(("fused", trains), lambda: self._checked(trains))
        if isinstance(outcome, Unfusable):
            if outcome.cause != HOLDS_A_KERNEL.cause:
                self.blame.warn(outcome)
            return None
        return outcome

    def mixes_rows(self, step: Callable[[Tensors, Tensors], Tensors]) -> bool:
        """Whether a row may affect another. `step` is the user's, on flat states and slices of any number of rows."""
        avals = avals_of(self.step.inputs[: self.states + self.sequences])
        if not holds_jax_size(tuple([aval.shape for aval in avals_of(self.step.inputs)])):
            outcome = self._translated(trains=False)
            if not isinstance(outcome, Unfusable) and (verdict := outcome.mixes_rows()) is not None:
                return verdict
        return control.works_across_rows(lambda *arrays: step(arrays[: self.states], arrays[self.states :]), avals)

    def _translated(self, trains: bool) -> Translated | Unfusable:
        def attempt() -> Translated | Unfusable:
            try:
                return translate(self.step, self.states, self.sequences, trains)
            except Unfusable as reason:
                return reason.at("")

        outcome: Translated | Unfusable = self.kept(("translated", trains), attempt)
        return outcome

    def _checked(self, trains: bool) -> Translated | Unfusable:
        for equation in self.step.equations:
            if equation.effects:
                cause = f"it prints, calls back, writes to a reference or works across devices ({equation.primitive})"
                return Unfusable(cause, MOVE_OUT, place_of_equation(equation))
        # A kernel's results vary over each axis of a `shard_map` that any operand varies over.
        axes = frozenset().union(*[meshes.varying_axes(aval) for aval in avals_of(self.step.inputs)])
        if any(is_float(y) and meshes.varying_axes(y) != axes for y in self.results):
            cause = "under shard_map, some of its results are the same on all devices and others are not"
            return Unfusable(cause, "mark the whole carry and xs as varying with lax.pcast")
        outcome = self._translated(trains)
        try:
            if not isinstance(outcome, Unfusable):
                require_fusable(outcome.body, has_lengths="lengths" in self.marks)
        except Unfusable as reason:
            return reason.at("")
        return outcome

    def is_worth_fusing(self) -> bool:
        """With lengths it always is: the compiler finds each constant that has rows, where `row_axes` may miss one."""
        if (translated := self.translation(trains=False)) is None:
            return False
        return "lengths" in self.marks or self.length * work_of(translated.body.graph) >= FUSED_FROM

    def fused(self, translated: Translated, *operands: Tensor) -> list[Tensor]:
        states, xs, constants, marks = self.grouped(operands)
        results = translated.run(states, xs, constants, reverse=self.reverse, **marks)
        return [from_held(y, aval) for y, aval in zip(results, self.results, strict=True)]


@dataclass(frozen=True, eq=False, repr=False)
class Training:
    """The fused loop, linearised in its `moving` operands."""

    loop: Loop
    moving: Flags
    # It takes the operands and `closed`, and gives the results and then the residuals.
    forward: Program
    closed: Tensors
    # The linear map is a tree. Each leaf is the operand at a position, or else the next residual.
    layout: Any
    leaves: Sequence[int | None]

    def __repr__(self) -> str:
        return repr(self.loop)

    @property
    def residuals(self) -> list[Any]:
        return avals_of(self.forward.outputs[len(self.loop.results) :])

    @classmethod
    def of(cls, loop: Loop, translated: Translated, moving: Flags, avals: Sequence[Any]) -> "Training":
        found: list[Any] = []

        def forward(*operands: Tensor) -> list[Tensor]:
            def of_moving(*arrays: Tensor) -> Any:
                results = loop.fused(translated, *replaced(operands, moving, arrays))
                return [y for y in results if is_float(y)], results

            _, linear, results = jax.linearize(of_moving, *picked(operands, moving), has_aux=True)
            leaves, layout = jax.tree.flatten(linear)
            positions = [next((k for k, x in enumerate(operands) if x is leaf), None) for leaf in leaves]
            found.extend([layout, positions])
            return [*results, *[leaf for leaf, position in zip(leaves, positions, strict=True) if position is None]]

        return cls(loop, moving, *Program.trace(forward, avals), *found)

    def backward(self, given: Flags, operands: Tensors, residuals: Tensors, cotangents: Tensors) -> Tensors:
        """`given` says which floating-point results have cotangents. The others are left out, not set to 0."""
        rest = iter(residuals)
        linear = jax.tree.unflatten(self.layout, [next(rest) if k is None else operands[k] for k in self.leaves])
        transposed = jax.linear_transpose(lambda *ts: picked(linear(*ts), given), *picked(operands, self.moving))
        return list(transposed(list(cotangents)))
