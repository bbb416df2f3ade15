"""Reverse-mode differentiation: run a function, record its operators, then apply their rules backwards.

The tape wraps whatever it is given, so one mechanism serves arrays, graph values and, nested, higher orders.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge.core.dispatch import apply, constant, innermost
from opforge.core.dtypes import is_inexact
from opforge.core.errors import GradientError, TracingError
from opforge.core.kinds import dtype_of, type_of
from opforge.core.operator import Attrs, Backward, Operator, registry
from opforge.core.tracer import Tracer, levels
from opforge.core.tracing import Trace
from opforge.core.types import Tensor


class Tracked(Tracer):
    """A tensor that depends on what is being differentiated. `private` data is out of the caller's reach."""

    __slots__ = ("level", "primal", "private", "slot", "tape")

    def __init__(self, tape: Tape, primal: Tensor, private: bool) -> None:
        self.tape, self.primal, self.private = tape, primal, private
        self.level, self.slot = tape.level, next(tape.slots)

    @property
    def type(self) -> Any:  # type: ignore[override]
        return type_of(self.primal)

    @property
    def dtype(self) -> Any:
        return dtype_of(self.primal)

    @property
    def shape(self) -> Any:
        shape = self.primal.shape
        return None if shape is None else tuple(shape)

    def handle(self, op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> Any:
        trace = Trace.current()
        # To a body that is traced under this tape, this is only an operand.
        return (trace if trace is not None and trace.level > self.level else self.tape).record(op, inputs, attrs)

    def __repr__(self) -> str:
        return f"<{self.type} being differentiated>"


class Unsaved(NamedTuple):
    """Stands in for a tensor whose data a gradient rule does not read."""

    dtype: Any
    shape: Any


class _Entry(NamedTuple):
    op: Operator
    attrs: Attrs
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    input_slots: tuple[int | None, ...]
    output_slots: tuple[int | None, ...]


class Tape:
    def __init__(self) -> None:
        self.level, self.slots = next(levels), itertools.count()
        self.recording = True
        self._entries: list[_Entry] = []
        self._saved: set[int] = set()
        self._snapshots: dict[int, Tensor] = {}

    def owns(self, x: Tensor) -> bool:
        return isinstance(x, Tracked) and x.tape is self

    def record(self, op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> Any:
        if not self.recording:
            raise TracingError(f"{op.label}: a value from inside of.vjp was used after the function returned")
        primals = [x.primal if self.owns(x) else x for x in inputs]
        gradient = op.gradient
        if gradient is None and op.decompose is not None:
            op.output_types([type_of(x) for x in primals], attrs)
            if op.check_values is not None and all(type(x) is np.ndarray for x in primals):
                op.check_values(*primals, **attrs)
            result = op.decompose(*inputs, **attrs)
            if result is not NotImplemented:
                return result
        runs = gradient.forward if gradient is not None and gradient.forward is not None else op
        results = runs.unpack(apply(runs, primals, attrs))
        private = not op.view or all(self.owns(x) and x.private for x in inputs)
        visible = results if runs is op else results[:-1]
        outputs = [Tracked(self, y, private) if is_inexact(dtype_of(y)) else y for y in visible]
        if any(map(self.owns, outputs)):
            reads, gives, exempt = (gradient.inputs, gradient.outputs, gradient.in_saved) if gradient else ((), (), ())
            saved_inputs = tuple([self._save(x, i, reads, i in exempt) for i, x in enumerate(inputs)])
            saved_outputs = tuple([self._save(y, i, gives, False) for i, y in enumerate(outputs)])
            saved_outputs += results[len(visible) :]
            self._entries.append(
                _Entry(op, attrs, saved_inputs, saved_outputs, self._slots(inputs), self._slots(outputs))
            )
        return op.pack(outputs)

    def release(self, y: Tensor) -> Tensor:
        """A result for the caller, who is free to change it."""
        if not self.owns(y):
            return y
        data = y.primal
        if type(data) is np.ndarray and id(data if data.base is None else data.base) in self._saved:
            return data.copy()
        return data

    def pull(self, seeds: Sequence[tuple[int, Tensor]]) -> dict[int, Tensor]:
        """From cotangents of some slots to those of the slots that no operator produced."""
        totals: dict[int, Tensor] = {}

        def accumulate(slot: int, part: Tensor) -> None:
            totals[slot] = apply(registry["add"], (totals[slot], part), {}) if slot in totals else part

        for slot, seed in seeds:
            accumulate(slot, seed)
        for op, attrs, inputs, outputs, input_slots, output_slots in reversed(self._entries):
            found = [None if slot is None else totals.pop(slot, None) for slot in output_slots]
            like = next((cotangent for cotangent in found if cotangent is not None), None)
            if like is None:
                continue
            if op.gradient is None:
                raise GradientError(f"{op.name} has no gradient")
            fills = not op.gradient.takes_none
            cotangents = [
                zeros_for(y, like) if g is None and fills else g for g, y in zip(found, outputs, strict=False)
            ]
            wanted = tuple([slot is not None for slot in input_slots])
            parts = op.gradient.rule(Backward(tuple(cotangents), inputs, outputs, wanted), **attrs)
            for input_slot, part in zip(input_slots, parts, strict=True):
                if input_slot is not None and part is not None:
                    accumulate(input_slot, part)
        return totals

    def _slots(self, tensors: Sequence[Tensor]) -> tuple[int | None, ...]:
        return tuple([x.slot if self.owns(x) else None for x in tensors])

    def _save(self, x: Tensor, position: int, read: tuple[int, ...] | None, exempt: bool) -> Tensor:
        """What the backward pass keeps of `x`: nothing unless it is read, and a copy if the caller could change it."""
        owned = self.owns(x)
        data = x.primal if owned else x
        if read is not None and position not in read:
            return stand_in(data)
        if type(data) is not np.ndarray or exempt:
            return data
        if not owned:
            return data.copy()
        if x.private:
            self._saved.add(id(data if data.base is None else data.base))
            return data
        if x.slot not in self._snapshots:
            self._snapshots[x.slot] = data.copy()
        return self._snapshots[x.slot]


def stand_in(x: Tensor) -> Tensor:
    """The type of `x` without its data. A graph value stands for itself: its shape may be known only at run time."""
    return (
        x if isinstance(innermost(x), Tracer) else Unsaved(x.dtype if type(x) is np.ndarray else dtype_of(x), x.shape)
    )


def zeros_for(x: Tensor, like: Tensor) -> Tensor:
    """Zeros of the type of `x`, which may be a stand-in, in the library of `like`."""
    zero = constant(np.zeros((), dtype_of(x)), x if isinstance(x, Tracer) else like)
    if x.shape is None:
        return apply(registry["fill_like"], (innermost(x), zero), {})
    return apply(registry["full"], (zero,), {"shape": tuple(x.shape)})


def linearize(
    fn: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], wanted: Sequence[bool]
) -> tuple[list[Tensor], Callable[[Sequence[Tensor | None]], list[Tensor | None]]]:
    """Run `fn`, which returns a flat sequence, and return its results with a pullback.

    The pullback takes a cotangent or None per result. It gives a gradient for each wanted input and None for the rest.
    """
    tape = Tape()
    tracked = [Tracked(tape, x, False) if want else x for x, want in zip(inputs, wanted, strict=True)]
    try:
        outputs = fn(*tracked)
    finally:
        tape.recording = False
    output_slots = [y.slot if tape.owns(y) else None for y in outputs]
    leaves = [(x.slot, stand_in(x.primal)) if tape.owns(x) else None for x in tracked]
    like = next((innermost(x) for x in inputs if type(innermost(x)) is not np.ndarray), None)

    def pullback(cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        pairs = zip(output_slots, cotangents, strict=True)
        totals = tape.pull([(slot, g) for slot, g in pairs if slot is not None and g is not None])
        return [
            None if leaf is None else totals[leaf[0]] if leaf[0] in totals else zeros_for(leaf[1], like)
            for leaf in leaves
        ]

    return [tape.release(y) for y in outputs], pullback
