"""A step in a plain loop, in PyTorch's own calls, which Dynamo can follow into the step."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from opforge.arrays.torch import internals, modes
from opforge.compiler.steps.surroundings import Survey
from opforge.core.errors import ArgumentError, DTypeError, ShapeError
from opforge.core.lengths import spans_of
from opforge.ops.lengths import BOUND_LENGTHS, spoiled_with_gradient, unchecked_bad_rows
from opforge.ops.loops.carrying import Carried, as_pair
from opforge.torch.capture import trees
from opforge.torch.capture.forms import NUMBERS, as_output, as_states, modules_of
from opforge.torch.capture.outcomes import Refusal

_NOTHING = contextlib.nullcontext()


class Loop:
    """`step(carry, x)` is the `target`, or calls it. `name` and `root` are what errors call the loop and its carry.

    `of_carry` and `of_xs` are layouts, and `dim` is the time axis of the outputs. The states at the positions in
    `numbers` were given as Python numbers, so the step may change their types.
    """

    name: str
    root: str
    target: Any
    of_xs: Any
    dim: int
    backwards: bool
    numbers: tuple[int, ...] = ()

    @property
    def step(self) -> Callable[[Any, Any], Any]:
        raise NotImplementedError

    @property
    def of_carry(self) -> Any:
        raise NotImplementedError

    def outputs_without_steps(self, xs: Sequence[Tensor], states: Sequence[Tensor], refusal: Refusal) -> Any:
        """Something with the types of a step's `y`, where no step is run. Only a step, on zeros, can tell."""
        x = trees.unflatten(self.of_xs, [x.new_zeros(x.shape[1:]) for x in xs])
        return self.step(trees.unflatten(self.of_carry, [state.clone() for state in states]), x)[1]


class Results(NamedTuple):
    """The final states, and the stacked outputs with their layout."""

    states: list[Tensor]
    ys: list[Tensor]
    layout: Any


def join_directions(directions: Sequence[list[Tensor]]) -> list[Tensor]:
    """Each has `y`, then the final states. Outputs without an axis of features get one."""
    if len(directions) == 1:
        return directions[0]
    ys, *states = zip(*directions, strict=True)
    return [torch.cat(ys, 2) if ys[0].dim() > 2 else torch.stack(ys, 2), *[torch.cat(pair) for pair in states]]


class Batch(NamedTuple):
    """Each of `xs` is [T, ...], `lengths` have been checked, and `resets` is [T, B] and marks no padding."""

    xs: Sequence[Tensor]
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
        x = self.xs[0]
        return torch.arange(x.shape[0], device=x.device).unsqueeze(1) < self.lengths.to(x.device)

    def longest(self) -> int:
        return self.xs[0].shape[0] if self.lengths is None or not len(self.lengths) else int(self.lengths.max())

    def cut(self, at: int) -> tuple["Batch", "Batch"]:
        """The steps before `at`, and the others."""
        xs, lengths, resets = self
        before, after = (None, None) if lengths is None else (lengths.clamp(max=at), (lengths - at).clamp(min=0))
        marks = (None, None) if resets is None else (resets[:at], resets[at:])
        return Batch([x[:at] for x in xs], before, marks[0]), Batch([x[at:] for x in xs], after, marks[1])


def batch_of(owner: str, xs: Sequence[Tensor], lengths: Any, resets: Tensor | None) -> Batch:
    """`xs` and `resets` have their steps first."""
    if lengths is None:
        return Batch(xs, None, resets)
    (steps, rows), lengths = xs[0].shape[:2], as_marks(lengths)
    # An empty list gives floats.
    lengths = BOUND_LENGTHS(lengths if lengths.numel() else lengths.long(), steps=steps, owner=owner)
    if lengths.shape[0] != rows:
        raise ShapeError(f"{owner}: lengths has {lengths.shape[0]} entries, but the input has {rows} rows")
    return Batch(xs, lengths, None if resets is None else resets & Batch(xs, lengths, None).real())


def checked_resets(owner: str, resets: Any, device: torch.device, steps: int, rows: int, seq_axis: int) -> Tensor:
    """`resets`, checked, as [T, B]."""
    marks, shape = as_marks(resets).to(device), [rows, steps] if seq_axis else [steps, rows]
    if marks.dtype != torch.bool:
        raise DTypeError(f"{owner}: resets must be bool, got {marks.dtype}")
    if not modes.in_jit_trace() and list(marks.shape) != shape:
        axes = "rows and steps" if seq_axis else "steps and rows"
        raise ShapeError(f"{owner}: resets must be {shape}, for the {axes} of the input, got {list(marks.shape)}")
    return marks.transpose(0, seq_axis)


def with_bad_rows_spoiled(results: Results, lengths: Any, steps: int, dim: int) -> Results:
    """The results with NaN in each row whose length is bad, for a device that cannot raise an error."""
    bad = unchecked_bad_rows(as_marks(lengths), steps)
    ys = [spoiled_with_gradient(y, bad, int(dim % y.dim() == 0)) for y in results.ys]
    return Results([spoiled_with_gradient(state, bad, 0) for state in results.states], ys, results.layout)


def as_marks(marks: Any) -> Tensor:
    """Lengths or resets as a tensor. PyTorch takes no array that is reversed or read-only."""
    return torch.as_tensor(marks.copy() if isinstance(marks, np.ndarray) else marks)


def may_see_padding(refusal: Refusal) -> bool:
    """Whether the step may also run on padding, because only the results for that padding would show it."""
    return refusal.mixes_rows is False and refusal.has_effects is False


def run_as_written(loop: Loop, batch: Batch, states: list[Tensor], refusal: Refusal) -> Results:
    x, stepper = batch.xs[0], _Stepper(loop, batch, refusal)
    if batch.lengths is None or not x.shape[0] or not x.shape[1]:
        finals, ys = _on_all_rows(stepper, batch._replace(lengths=None), states, x.shape[0])
    elif _sees_live_rows_only(loop, batch, refusal):
        finals, ys = _on_live_rows(stepper, batch, states)
    else:
        steps = batch.longest() if batch.has_known_lengths and _may_wait(batch, refusal) else x.shape[0]
        finals, ys = _on_all_rows(stepper, batch, states, steps)
    if not modes.in_jit_trace() and _have_types_of(finals, states):
        return Results(finals, ys, stepper.layout)
    stepper.check(states, trees.unflatten(loop.of_carry, finals))
    pairs = enumerate(zip(finals, states, strict=True))
    return Results([new if k in loop.numbers else new.to(old.dtype) for k, (new, old) in pairs], ys, stepper.layout)


def _have_types_of(found: Sequence[Any], given: Sequence[Tensor]) -> bool:
    for new, old in zip(found, given, strict=True):
        if not isinstance(new, Tensor) or new.dtype != old.dtype or new.shape != old.shape:
            return False
    return True


def _may_wait(batch: Batch, refusal: Refusal) -> bool:
    """Reading lengths waits for their device, which a CUDA graph forbids."""
    return batch.lengths is None or batch.lengths.is_cpu or not may_see_padding(refusal)


def _sees_live_rows_only(loop: Loop, batch: Batch, refusal: Refusal) -> bool:
    """Whether each step gets only the rows that have not ended.

    Otherwise padded rows compute on copies of the longest row, and their results are dropped.
    """
    mixes = refusal.mixes_rows or (refusal.mixes_rows is None and _has_batch_norm(loop.target))
    if not batch.has_known_lengths:
        if mixes:
            raise ArgumentError(
                f"{loop.name}: the step works across the rows of the batch, so it must be given only the rows that "
                "have not ended, which cannot be done while lengths are traced; call eval() first, or leave out lengths"
            )
        return False
    holds_rows = refusal.holds_rows
    if holds_rows is None:
        holds_rows = not mixes and _holds_rows(loop.target, batch.xs[0].shape[1])
    if holds_rows and mixes and batch.lengths is not None and batch.lengths.min() < batch.lengths.max():
        raise ArgumentError(
            f"{loop.name}: the step works across the rows of the batch, so it must be given only the rows that have "
            "not ended, but it also reads a tensor with an entry for every row; pass that tensor as a further state"
        )
    return not holds_rows and _may_wait(batch, refusal)


def _has_batch_norm(target: Any) -> bool:
    return any(internals.is_batch_norm(part) and part.training for part in modules_of(target))


def _holds_rows(target: Any, rows: int) -> bool:
    """A guess, for a step that Dynamo could not follow. The first test, for a module, is the quick one."""
    if isinstance(target, torch.nn.Module):
        held = [item for part in target.modules() for item in (*vars(part).values(), *part.buffers(False))]
        held += [entry for item in held if type(item) in (list, tuple) for entry in item[:1]]
        if not any(type(item) is Tensor and rows in item.shape[:-1] for item in held):
            return False
    return Survey(target, (), reads_data=False).reads_rows(rows)


class _Stepper:
    """Runs steps as the plain loop does. A step that writes to its arguments is given copies."""

    def __init__(self, loop: Loop, batch: Batch, refusal: Refusal) -> None:
        self.loop, self.batch, self.refusal = loop, batch, refusal
        self.outputs: list[Any] = []
        self.layout: Any = None
        self.copies = True

    def slices(self, columns: Sequence[Sequence[Tensor]]) -> Sequence[Any]:
        """The `x` of each step, from the steps of each sequence."""
        return trees.zipped(self.loop.of_xs, iter(columns), len(columns[0]))

    def run(self, xs: Sequence[Any], states: Sequence[Tensor]) -> list[Tensor]:
        step, outputs = self.loop.step, self.outputs
        carry = trees.unflatten(self.loop.of_carry, states)
        for x in xs:
            carry, y = self._on_copies(carry, x, states) if self.copies else step(carry, x)
            outputs.append(y)
        return self._states_in(carry, states)

    def _states_in(self, carry: Any, before: Sequence[Tensor]) -> list[Tensor]:
        found: list[Any] = []
        if not trees.flatten_like(self.loop.of_carry, carry, found):
            self.check(before, carry)
            raise ShapeError(f"{self.loop.name}: the step must return a {self.loop.root} like the one that it is given")
        return as_states(found, before)

    def _on_copies(self, carry: Any, x: Any, before: Sequence[Tensor]) -> Any:
        loop, given = self.loop, self._states_in(carry, before)
        trees.flatten(x, given)
        is_first = not self.outputs and not torch.compiler.is_dynamo_compiling()
        learns = is_first and modes.is_eager(given)
        # A tensor that inference mode made has no version.
        with torch.inference_mode(False) if learns and torch.is_inference_mode_enabled() else _NOTHING:
            given = [(t.detach() if learns and not torch.is_grad_enabled() else t).clone() for t in given]
        states, slices = given[: len(before)], given[len(before) :]
        result = loop.step(trees.unflatten(loop.of_carry, states), trees.unflatten(loop.of_xs, slices))
        if is_first:
            self.check(states, as_pair(loop.name, "(carry, y)", result)[0])
        if learns:
            self.copies = any(internals.version_of(tensor) for tensor in given)
        return result

    def check(self, states: Sequence[Tensor], carry: Any) -> None:
        """Raise unless the step has returned states like those that it was given."""
        if torch.compiler.is_dynamo_compiling():
            return
        loop, found = self.loop, list[Any]()
        with modes.unseen_by_jit() if modes.in_jit_trace() else _NOTHING:
            if trees.flatten_like(loop.of_carry, carry, found) and all(
                isinstance(t, (Tensor, *NUMBERS)) for t in found
            ):
                found = as_states(found, states)
                states = [found[k] if k in loop.numbers else old for k, old in enumerate(states)]
                if _have_types_of(found, states):
                    return
                if modes.is_autocasting(states[0].device):
                    carry = trees.unflatten(loop.of_carry, [a.to(b.dtype) for a, b in zip(found, states, strict=True)])
            Carried.of(loop.name, loop.root, trees.unflatten(loop.of_carry, states), ()).following(states, carry)

    def columns(self, states: Sequence[Tensor]) -> tuple[list[Tensor], list[list[Tensor]]]:
        """For each output, a tensor of its type, and its value at each step that was run, in the order of time."""
        loop, like = self.loop, self.batch.xs[0]
        examples: list[Any] = []
        first = self.outputs[0] if self.outputs else loop.outputs_without_steps(self.batch.xs, states, self.refusal)
        self.layout = trees.flatten(first, examples)
        for y in examples:
            if not isinstance(y, (Tensor, *NUMBERS)):
                raise DTypeError(f"{loop.name}: y must hold tensors and numbers, got {type(y).__name__}")
        columns = trees.unzipped(self.layout, self.outputs[::-1] if loop.backwards else self.outputs)
        return [as_output(y, like) for y in examples], [
            list(column) if isinstance(y, Tensor) else [as_output(each, like) for each in column]
            for y, column in zip(examples, columns, strict=True)
        ]

    def require_rows(self, results: Sequence[Tensor], rows: int) -> None:
        for result in results:
            if not result.dim() or (not modes.in_jit_trace() and result.shape[0] != rows):
                rule = "with lengths or resets, each carry and y must have the rows as its first axis"
                raise ShapeError(f"{self.loop.name}: {rule}, but for {rows} rows the step gives {list(result.shape)}")


def _on_all_rows(
    stepper: _Stepper, batch: Batch, states: list[Tensor], steps: int
) -> tuple[list[Tensor], list[Tensor]]:
    """The first `steps` steps, by the rules of `ops.recurrent.stepping.Batch`."""
    sequences, real, backwards = batch.xs, None if batch.lengths is None else batch.real(), stepper.loop.backwards
    order, dim = -1 if backwards else 1, stepper.loop.dim

    def borrowed(mask: Tensor, x: Tensor, first: Tensor) -> Tensor:
        return _select(mask, x, _select(real[0], first, None).index_select(0, lender))  # type: ignore[index]

    if real is not None:
        lender = real.sum(0).argmax(0, keepdim=True)
        sequences = [borrowed(real, x, x[0]) for x in sequences]
    xs = stepper.slices([x.unbind() for x in sequences])
    if real is None and batch.resets is None:
        states = stepper.run(xs[::order], states)
    else:
        for t in list(range(len(xs)))[:steps][::order]:
            given = states
            if batch.resets is not None and t + backwards < len(xs):
                given = without_rows(batch.resets[t + backwards], given)
            if real is not None:
                given = [borrowed(real[t], state, state) if state.dim() else state for state in given]
            new = stepper.run(xs[t : t + 1], given)
            if stepper.loop.numbers:
                stepper.require_rows(new, sequences[0].shape[1])
            states = new if real is None else [_select(real[t], a, b) for a, b in zip(new, states, strict=True)]
    examples, columns = stepper.columns(states)
    if real is not None or batch.resets is not None:
        stepper.require_rows(examples, sequences[0].shape[1])
    ys = []
    for example, column in zip(examples, columns, strict=True):
        column += [torch.zeros_like(example)] * (len(xs) - len(column)) if len(column) < len(xs) else []
        y = torch.stack(column, dim) if column else example.unsqueeze(dim).narrow(dim, 0, 0).clone()
        if real is not None:
            y = torch.where(
                real.reshape(*real.shape, *[1] * (y.dim() - 2)).movedim(0, dim), y, y.new_zeros(())
            ).contiguous()
        ys.append(y)
    return states, ys


def _on_live_rows(stepper: _Stepper, batch: Batch, states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Each step is given the rows that reach it, in their order, and a step that no row reaches is not run."""
    assert batch.lengths is not None
    (steps, rows), device, backwards = batch.xs[0].shape[:2], batch.xs[0].device, stepper.loop.backwards
    real = np.arange(steps)[:, None] < np.array(batch.lengths.tolist())
    counts = [count for count in real.sum(1).tolist() if count]
    at_step, at_row = (torch.as_tensor(positions, device=device) for positions in real.nonzero())
    xs = stepper.slices([torch.split(x[at_step, at_row], counts) for x in batch.xs])
    lives, has_batch_norm = torch.split(at_row, counts), 1 in counts and _has_batch_norm(stepper.loop.target)
    for span in spans_of(counts, backwards, batch.resets is not None):
        live = None if counts[span[0]] == rows else lives[span[0]]
        given = states
        if batch.resets is not None and span[0] + backwards < steps:
            given = without_rows(batch.resets[span[0] + backwards], given)
        if live is not None:
            given = [state.index_select(0, live) if state.dim() else state for state in given]
        with _LoneRow() if has_batch_norm and counts[span[0]] == 1 < rows else _NOTHING:
            new = stepper.run([xs[t] for t in span], given)
        if stepper.loop.numbers:
            stepper.require_rows(new, counts[span[0]])
            states = [
                a if a.dim() else a.to(b.dtype).expand(rows, *b.shape[1:]) for a, b in zip(states, new, strict=True)
            ]
        states = (
            new if live is None else [a.index_copy(0, live, b.to(a.dtype)) for a, b in zip(states, new, strict=True)]
        )
    examples, columns = stepper.columns(states)
    stepper.require_rows(examples, counts[-1 if backwards else 0] if counts else rows)
    ys = []
    for example, column in zip(examples, columns, strict=True):
        shape = [rows, *example.shape[1:]]
        shape.insert(stepper.loop.dim % (len(shape) + 1), steps)
        ys.append(example.new_zeros(shape))
        ys[-1].movedim(stepper.loop.dim, 0).index_put_((at_step, at_row), torch.cat(column) if column else example[:0])
    return states, ys


class _LoneRow(TorchFunctionMode):
    """PyTorch's batch norm refuses a single row. Here the row is its own mean, and the running statistics stay."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function is not functional.batch_norm or not keywords["training"] or arguments[0][:, 0].numel() > 1:
            return function(*arguments, **keywords)
        return function(torch.cat([arguments[0]] * 2), None, None, **keywords)[:1]


def without_rows(marks: Tensor, states: list[Tensor]) -> list[Tensor]:
    """The states with zeros in the marked rows. One without axes was given as the number 0."""
    return [_select(~marks, state, None) if state.dim() else state for state in states]


def _select(mask: Tensor, chosen: Tensor, other: Tensor | None) -> Tensor:
    mask = mask.reshape(*mask.shape, *[1] * (chosen.dim() - mask.dim()))
    return torch.where(mask, chosen, chosen.new_zeros(()) if other is None else other)
