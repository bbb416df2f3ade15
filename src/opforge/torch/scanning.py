"""`scan`: a loop over time from a step in plain PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from opforge.arrays.torch import modes
from opforge.core.errors import ArgumentError, DTypeError, ShapeError
from opforge.torch.capture import trees
from opforge.torch.capture.forms import NUMBERS
from opforge.torch.capture.outcomes import Captured, Refusal
from opforge.torch.steps.entry_points import ENTRY_POINTS
from opforge.torch.steps.looping import AFTER_DATA_ERROR, FusableLoop, data_errors, fusing
from opforge.torch.steps.stepping import Batch, Results, as_marks, batch_of, checked_resets, with_bad_rows_spoiled


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    *,
    dim: int = 0,
    reverse: bool = False,
    length: int | None = None,
    lengths: Any = None,
    resets: Any = None,
) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, x)` for each `x` along `dim` of `xs`, fused. Returns the last carry and the `ys`.

    `carry`, `xs` and `y` are None, tensors, or tuples, lists and dicts of them. The `ys` are stacked along `dim`.
    Without `xs`, `length` gives the number of steps. `reverse` starts from the last step, and `ys` keep the order of
    `xs`. The carry keeps its shapes and dtypes; a Python number in it stands for a tensor like the one that the step
    returns there. Whatever the step closes over gets its gradient.

    With `lengths` or `resets`, rows are the first axis of each carry, `x` and `y`. A row keeps its carry past its
    length, where its `ys` are zeros, and its carry is set to zero before each step that `resets` marks. `resets` is
    [T, B] for `dim=0`, and otherwise [B, T].

    The step is fused only where it is proved that all steps are alike. Any other runs as a plain loop, with a warning
    that names the cause.

    >>> def step(total, x):
    ...     return total + x, total * x
    >>> scan(step, 0.0, torch.tensor([1.0, 2.0, 3.0]))
    (tensor(6.), tensor([0., 2., 9.]))
    """
    result = _run(step, carry, xs, dim, reverse, length, lengths, resets)
    return result[0], result[1]


def _run(
    step: Any, carry: Any, xs: Any, dim: int, reverse: bool, length: Any, lengths: Any, resets: Any
) -> tuple[Any, Any]:
    if not callable(step):
        raise DTypeError(f"scan: step must be callable, got {type(step).__name__}")
    states: list[Any] = []
    sequences: list[Any] = []
    of_carry, of_xs = trees.flatten(carry, states), trees.flatten(xs, sequences)
    has_rows = lengths is not None or resets is not None
    axes = _time_axes(sequences, dim, length)
    if not sequences:
        sequences, axes = [_counter(states, dim, length, lengths, resets)], [0]
    numbers = _as_tensors(states, sequences, resets is not None)
    if has_rows:
        _check_rows(sequences, axes, [state for k, state in enumerate(states) if k not in numbers])
    if resets is not None:
        steps, rows = sequences[0].shape[axes[0]], sequences[0].shape[int(axes[0] == 0)]
        resets = checked_resets("scan", resets, sequences[0].device, steps, rows, int(dim != 0))
    loop = _Scan(step, (of_carry, of_xs, len(sequences)), dim, bool(reverse), has_rows, numbers)
    outcome, results = loop.outcome(sequences, axes, states, lengths), None
    if isinstance(outcome, Captured):
        try:
            results = loop.fused(outcome, sequences, axes, states, lengths, resets)
        except data_errors():
            outcome = AFTER_DATA_ERROR
    if results is None:
        time_major = [x.movedim(axis, 0) if axis else x for x, axis in zip(sequences, axes, strict=True)]
        results = loop.run(outcome, batch_of("scan", time_major, lengths, resets), states)
        if lengths is not None and not (sequences[0].is_cpu or sequences[0].is_cuda):
            results = with_bad_rows_spoiled(results, lengths, time_major[0].shape[0], dim)
    return trees.unflatten(of_carry, results.states), trees.unflatten(results.layout, results.ys)


ENTRY_POINTS.append(_run)


class _Scan(FusableLoop):
    """`layouts` are as for `forms.flat_step`."""

    name, root = "scan", "carry"

    def __init__(self, step: Any, layouts: Any, dim: int, backwards: bool, has_rows: bool, numbers: Any) -> None:
        self.target, self.layouts, self.of_xs = step, layouts, layouts[1]
        self.dim, self.backwards, self.has_rows, self.numbers = dim, backwards, has_rows, numbers

    @property
    def step(self) -> Any:
        return self.target

    @property
    def of_carry(self) -> Any:
        return self.layouts[0]

    def capture(self, xs: Sequence[Tensor], axes: Sequence[int], states: Sequence[Tensor]) -> Captured | Refusal:
        if modes.is_autocasting(xs[0].device):
            xs, states = [modes.widened(x) for x in xs], [modes.widened(state) for state in states]
        arguments = self.target, self.layouts, xs, axes, states
        if not self.has_rows and modes.in_jit_trace() and _start_alike(xs, axes, states, self.numbers):
            # A trace serves other batch sizes, which only a proof for rows leaves open.
            by_rows = fusing().outcome_of_step(*arguments, True, self.numbers)
            if isinstance(by_rows, Captured):
                return by_rows
        outcome: Captured | Refusal = fusing().outcome_of_step(*arguments, self.has_rows, self.numbers)
        return outcome

    def fused(
        self, captured: Captured, xs: Sequence[Tensor], axes: Sequence[int], states: list[Tensor], *marks: Any
    ) -> Results:
        found = fusing().run_step(captured, xs, axes, states, self.dim, self.backwards, *marks)
        return Results(found[: len(states)], found[len(states) :], captured.layout)

    def run_fused(self, captured: Captured, batch: Batch, states: list[Tensor]) -> Results:
        return self.fused(captured, batch.xs, [0] * len(batch.xs), states, batch.lengths, batch.resets)

    def warn(self, reason: Any) -> None:
        fusing().warn_of_step(self.target, reason)


def _start_alike(xs: Sequence[Tensor], axes: Sequence[int], states: Sequence[Tensor], numbers: Sequence[int]) -> bool:
    """Whether each x and carry of a step has a first axis of one size, which may then be the rows."""
    with modes.unseen_by_jit():
        firsts = {(*x.shape[:axis], *x.shape[axis + 1 :])[:1] for x, axis in zip(xs, axes, strict=True)}
        firsts |= {tuple(state.shape[:1]) for k, state in enumerate(states) if k not in numbers}
    return len(firsts) == 1 and () not in firsts


def _time_axes(sequences: Sequence[Any], dim: int, length: Any) -> list[int]:
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise DTypeError(f"scan: dim must be an int, got {type(dim).__name__}")
    for x in sequences:
        if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided:
            kind = "a nested or sparse one" if isinstance(x, Tensor) else type(x).__name__
            raise DTypeError(f"scan: xs must hold dense tensors, got {kind}")
        if not -x.dim() <= dim < x.dim():
            raise ShapeError(f"scan: dim={dim} is not an axis of a tensor in xs, whose shape is {list(x.shape)}")
    counts = [x.shape[dim] for x in sequences] + ([] if length is None else [length])
    for count in () if modes.in_jit_trace() else counts[1:]:
        if count != counts[0]:
            raise ShapeError(f"scan: xs and length must agree in the number of steps along dim={dim}, got {counts}")
    return [dim % x.dim() for x in sequences]


def _counter(states: Sequence[Any], dim: int, length: Any, lengths: Any, resets: Any) -> Tensor:
    """A sequence that no step reads, for a loop without `xs`."""
    if length is None:
        raise ArgumentError("scan: without xs, length must give the number of steps")
    if not isinstance(length, (int, torch.SymInt, Tensor)) or (not isinstance(length, Tensor) and length < 0):
        raise ArgumentError(f"scan: length must be an int from 0 up, got {length!r}")
    rows = [] if lengths is None else [as_marks(lengths).shape[0]]
    rows = rows if rows or resets is None else [as_marks(resets).shape[-1 if dim == 0 else 0]]
    devices = [state.device for state in states if isinstance(state, Tensor)]
    shape: Any = [length, *rows]
    return torch.zeros(shape, dtype=torch.bool, device=devices[0] if devices else None)


def _as_tensors(states: list[Any], sequences: Sequence[Tensor], has_resets: bool) -> tuple[int, ...]:
    """Replace each number among the states by a tensor without axes, and return their positions."""
    numbers = tuple([position for position, state in enumerate(states) if not isinstance(state, Tensor)])
    if not numbers:
        return ()
    floats = [x.dtype for x in (*sequences, *states) if isinstance(x, Tensor) and x.is_floating_point()]
    for position in numbers:
        number = states[position]
        if not isinstance(number, (*NUMBERS, torch.SymInt, torch.SymFloat)):
            raise DTypeError(f"scan: carry must hold tensors and numbers, got {type(number).__name__}")
        if has_resets and number != 0:
            raise ArgumentError(f"scan: with resets, a number in carry must be 0, got {number}; pass a tensor")
        dtype = floats[0] if floats and isinstance(number, float) else None
        states[position] = torch.full((), cast(Any, number), dtype=dtype, device=sequences[0].device)
    return numbers


def _check_rows(sequences: Sequence[Tensor], axes: Sequence[int], states: Sequence[Tensor]) -> None:
    shapes = [[*x.shape[:axis], *x.shape[axis + 1 :]] for x, axis in zip(sequences, axes, strict=True)]
    shapes += [list(state.shape) for state in states]
    for shape in shapes:
        if not shape or (not modes.in_jit_trace() and shape[0] != shapes[0][0]):
            rule = "with lengths or resets, each x and carry must have the rows as its first axis"
            raise ShapeError(f"scan: {rule}, but their shapes are {shapes}")
