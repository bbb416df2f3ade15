"""A cell module in a plain loop, in PyTorch's own calls, which Dynamo can follow into the cell."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from opforge.arrays.torch import modes
from opforge.compiler.steps.surroundings import Survey
from opforge.core.errors import ArgumentError, DTypeError, ShapeError
from opforge.ops.lengths import BOUND_LENGTHS, spoiled_with_gradient, unchecked_bad_rows
from opforge.ops.loops import Carried
from opforge.torch.capture.outcomes import Refusal

_NOTHING = contextlib.nullcontext()


def packed(layout: type | None, states: Sequence[Tensor]) -> Any:
    """A state as a cell takes it. Its `layout` is the type of its container, or None for one tensor."""
    if layout is None:
        return states[0]
    return layout(*states) if hasattr(layout, "_fields") else layout(states)


def join_directions(directions: Sequence[list[Tensor]]) -> list[Tensor]:
    if len(directions) == 1:
        return directions[0]
    return [torch.cat(pair, 0 if position else 2) for position, pair in enumerate(zip(*directions, strict=True))]


class Batch(NamedTuple):
    """`x` is [T, B, ...], `lengths` have been checked, and `resets` is [T, B] and marks no padding."""

    x: Tensor
    lengths: Tensor | None
    resets: Tensor | None

    @property
    def has_known_lengths(self) -> bool:
        if self.lengths is None:
            return True
        return (
            not torch.compiler.is_compiling() and not modes.in_jit_trace() and modes.readable(self.lengths) is not None
        )

    def real(self) -> Tensor:
        assert self.lengths is not None
        return torch.arange(self.x.shape[0], device=self.x.device).unsqueeze(1) < self.lengths.to(self.x.device)

    def longest(self) -> int:
        return self.x.shape[0] if self.lengths is None or not len(self.lengths) else int(self.lengths.max())

    def cut(self, at: int) -> tuple["Batch", "Batch"]:
        """The steps before `at`, and the others."""
        x, lengths, resets = self
        before, after = (None, None) if lengths is None else (lengths.clamp(max=at), (lengths - at).clamp(min=0))
        marks = (None, None) if resets is None else (resets[:at], resets[at:])
        return Batch(x[:at], before, marks[0]), Batch(x[at:], after, marks[1])


def batch_of(x: Tensor, lengths: Any, resets: Any, seq_axis: int) -> Batch:
    steps, rows = x.shape[seq_axis], x.shape[1 - seq_axis]
    if lengths is not None:
        lengths = _as_tensor(lengths)
        # An empty list gives floats.
        lengths = BOUND_LENGTHS(lengths if lengths.numel() else lengths.long(), steps=steps, owner="Recurrent")
        if lengths.shape[0] != rows:
            raise ShapeError(f"Recurrent: lengths has {lengths.shape[0]} entries, but input has {rows} rows")
    batch = Batch(x.transpose(0, seq_axis), lengths, None)
    if resets is None:
        return batch
    resets = _as_tensor(resets).to(x.device)
    if resets.dtype != torch.bool:
        raise DTypeError(f"Recurrent: resets must be bool, got {resets.dtype}")
    if resets.shape != x.shape[:2]:
        raise ShapeError(f"Recurrent: resets must be {list(x.shape[:2])}, as input starts, got {list(resets.shape)}")
    resets = resets.transpose(0, seq_axis)
    return Batch(batch.x, lengths, resets if lengths is None else resets & batch.real())


def with_bad_rows_spoiled(results: list[Tensor], lengths: Any, steps: int, seq_axis: int) -> list[Tensor]:
    """For lengths on a device that cannot raise an error."""
    bad = unchecked_bad_rows(_as_tensor(lengths), steps)
    return [spoiled_with_gradient(y, bad, 1 if position else 1 - seq_axis) for position, y in enumerate(results)]


def _as_tensor(marks: Any) -> Tensor:
    """PyTorch takes no array that is reversed or read-only."""
    return torch.as_tensor(marks.copy() if isinstance(marks, np.ndarray) else marks)


def may_see_padding(refusal: Refusal) -> bool:
    """Whether nothing but its own results can tell that a step also ran on padding."""
    return refusal.mixes_rows is False and refusal.has_effects is False


def run_loop(
    cell: Any, layout: type | None, batch: Batch, states: list[Tensor], backwards: bool, refusal: Refusal, seq_axis: int
) -> list[Tensor]:
    """`y`, with its steps along `seq_axis`, and the final states."""
    x, stepper, first = batch.x, _Stepper(cell, layout), states[0]
    if not x.shape[0]:
        return [first.new_zeros(0, *first.shape).transpose(0, seq_axis), *states]
    if batch.lengths is None or not x.shape[1]:
        y, finals = _on_all_rows(stepper, batch._replace(lengths=None), states, backwards, x.shape[0], seq_axis)
    elif _sees_live_rows_only(cell, batch, refusal):
        y, finals = _on_live_rows(stepper, batch, states, backwards, seq_axis)
    else:
        steps = batch.longest() if batch.has_known_lengths and _may_wait(batch, refusal) else x.shape[0]
        y, finals = _on_all_rows(stepper, batch, states, backwards, steps, seq_axis)
    stepper.check(states, packed(layout, finals))
    return [y.to(first.dtype), *[new.to(old.dtype) for new, old in zip(finals, states, strict=True)]]


def _may_wait(batch: Batch, refusal: Refusal) -> bool:
    """Reading lengths waits for their device, which a CUDA graph forbids."""
    return batch.lengths is None or batch.lengths.is_cpu or not may_see_padding(refusal)


def _sees_live_rows_only(cell: Any, batch: Batch, refusal: Refusal) -> bool:
    """Otherwise padded rows compute on copies of the longest row, and their results are dropped."""
    mixes = refusal.mixes_rows or (refusal.mixes_rows is None and _has_batch_norm(cell))
    if not batch.has_known_lengths:
        if mixes:
            raise ArgumentError(
                "Recurrent: the cell works across the rows of the batch, so it must be given only the rows that have "
                "not ended, which cannot be done while lengths are traced; call eval() first, or leave out lengths"
            )
        return False
    holds_rows = refusal.holds_rows
    if holds_rows is None:
        holds_rows = not mixes and _holds_rows(cell, batch.x.shape[1])
    if holds_rows and mixes and batch.lengths is not None and batch.lengths.min() < batch.lengths.max():
        raise ArgumentError(
            "Recurrent: the cell works across the rows of the batch, so it must be given only the rows that have not "
            "ended, but it also reads a tensor with an entry for every row; pass that tensor as a further state"
        )
    return not holds_rows and _may_wait(batch, refusal)


def _has_batch_norm(cell: Any) -> bool:
    return any(isinstance(part, torch.nn.modules.batchnorm._BatchNorm) and part.training for part in cell.modules())


def _holds_rows(cell: Any, rows: int) -> bool:
    """A guess, for a cell that Dynamo could not follow. The first test is the quick one."""
    held = [item for part in cell.modules() for item in (*vars(part).values(), *part.buffers(False))]
    held += [entry for item in held if type(item) in (list, tuple) for entry in item[:1]]
    may_hold = any(type(item) is Tensor and rows in item.shape[:-1] for item in held)
    return may_hold and Survey(cell, (), reads_data=False).reads_rows(rows)


class _Stepper:
    """Runs steps as the plain loop does. A cell that writes to its arguments is given copies."""

    def __init__(self, cell: Any, layout: type | None) -> None:
        self.cell, self.layout = cell, layout
        self.outputs: list[Tensor] = []
        self.copies = True

    def run(self, xs: Sequence[Tensor], states: Sequence[Tensor]) -> list[Tensor]:
        cell, layout, outputs = self.cell, self.layout, self.outputs
        state = packed(layout, states)
        for x in xs:
            state = self._on_copies(x, state) if self.copies else cell(x, state)
            if layout is None:
                outputs.append(state)
            else:
                outputs.append(state[0])
                state = state if type(state) is layout else packed(layout, state)
        return [state] if layout is None else list(state)

    def _on_copies(self, x: Tensor, state: Any) -> Any:
        given = [x, state] if self.layout is None else [x, *state]
        is_first = not self.outputs and not torch.compiler.is_dynamo_compiling()
        learns = is_first and modes.is_eager(given)
        # A tensor that inference mode made has no version.
        with torch.inference_mode(False) if learns and torch.is_inference_mode_enabled() else _NOTHING:
            x, *states = given = [(t.detach() if learns and not torch.is_grad_enabled() else t).clone() for t in given]
        new = self.cell(x, packed(self.layout, states))
        if is_first:
            self.check(states, new)
        if learns:
            self.copies = any(tensor._version for tensor in given)
        return new

    def check(self, states: Sequence[Tensor], new: Any) -> None:
        """Raise unless the cell has returned states like those that it was given."""
        if torch.compiler.is_dynamo_compiling():
            return
        with modes.unseen_by_jit() if modes.in_jit_trace() else _NOTHING:
            found = [new] if self.layout is None else list(new) if isinstance(new, tuple | list) else []
            types = [(t.shape, t.dtype) if isinstance(t, Tensor) else None for t in found]
            if types == [(t.shape, t.dtype) for t in states]:
                return
            if modes.is_autocasting(states[0].device) and None not in types and len(found) == len(states):
                new = packed(self.layout, [a.to(b.dtype) for a, b in zip(found, states, strict=True)])
            Carried.of("Recurrent", "hx", packed(self.layout, states), ()).following(states, new)


def _on_all_rows(
    stepper: _Stepper, batch: Batch, states: list[Tensor], backwards: bool, steps: int, seq_axis: int
) -> tuple[Tensor, list[Tensor]]:
    """The first `steps` steps, by the rules of `ops.recurrent.stepping.Batch`."""
    x, real, order = batch.x, None if batch.lengths is None else batch.real(), -1 if backwards else 1
    if real is not None:
        lender = real.sum(0).argmax(0, keepdim=True)
        x = _select(real, x, _select(real[0], x[0], None).index_select(0, lender))
    xs = x.unbind()
    if real is None and batch.resets is None:
        states = stepper.run(xs[::order], states)
    else:
        for t in list(range(len(xs)))[:steps][::order]:
            given = states
            if batch.resets is not None and t + backwards < len(xs):
                given = without_rows(batch.resets[t + backwards], given)
            if real is not None:
                given = [
                    _select(real[t], state, _select(real[0], state, None).index_select(0, lender)) for state in given
                ]
            new = stepper.run(xs[t : t + 1], given)
            states = new if real is None else [_select(real[t], a, b) for a, b in zip(new, states, strict=True)]
    outputs = stepper.outputs[::order]
    y = torch.stack(outputs + [torch.zeros_like(states[0])] * (len(xs) - len(outputs)), seq_axis)
    return y if real is None else _select(real.transpose(0, seq_axis), y, None), states


def _on_live_rows(
    stepper: _Stepper, batch: Batch, states: list[Tensor], backwards: bool, seq_axis: int
) -> tuple[Tensor, list[Tensor]]:
    """Each step is given the rows that reach it, in their order, and a step that no row reaches is not run."""
    assert batch.lengths is not None
    (steps, rows), device, order = batch.x.shape[:2], batch.x.device, -1 if backwards else 1
    real = np.arange(steps)[:, None] < np.array(batch.lengths.tolist())
    counts = [count for count in real.sum(1).tolist() if count]
    at_step, at_row = (torch.as_tensor(positions, device=device) for positions in real.nonzero())
    xs, lives = torch.split(batch.x[at_step, at_row], counts), torch.split(at_row, counts)
    has_batch_norm = 1 in counts and _has_batch_norm(stepper.cell)
    # The steps of a span have the same rows, and only its first may have resets.
    key = counts.__getitem__ if batch.resets is None else None
    for _, group in itertools.groupby(range(len(counts))[::order], key):
        span = list(group)
        live = None if counts[span[0]] == rows else lives[span[0]]
        given = states
        if batch.resets is not None and span[0] + backwards < steps:
            given = without_rows(batch.resets[span[0] + backwards], given)
        with _LoneRow() if has_batch_norm and counts[span[0]] == 1 < rows else _NOTHING:
            new = stepper.run(
                [xs[t] for t in span], given if live is None else [t.index_select(0, live) for t in given]
            )
        states = (
            new if live is None else [a.index_copy(0, live, b.to(a.dtype)) for a, b in zip(states, new, strict=True)]
        )
    outputs = torch.cat(stepper.outputs[::order]) if counts else states[0][:0]
    sizes, positions = ((rows, steps), (at_row, at_step)) if seq_axis else ((steps, rows), (at_step, at_row))
    return outputs.new_zeros(*sizes, *outputs.shape[1:]).index_put(positions, outputs), states


class _LoneRow(TorchFunctionMode):
    """PyTorch's batch norm refuses a single row. Here the row is its own mean, and the running statistics stay."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function is not functional.batch_norm or not keywords["training"] or arguments[0][:, 0].numel() > 1:
            return function(*arguments, **keywords)
        return function(torch.cat([arguments[0]] * 2), None, None, **keywords)[:1]


def without_rows(marks: Tensor, states: list[Tensor]) -> list[Tensor]:
    """The states with zeros in the marked rows."""
    return [_select(~marks, state, None) for state in states]


def _select(mask: Tensor, chosen: Tensor, other: Tensor | None) -> Tensor:
    mask = mask.reshape(*mask.shape, *[1] * (chosen.dim() - mask.dim()))
    return torch.where(mask, chosen, chosen.new_zeros(()) if other is None else other)
