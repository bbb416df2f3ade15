"""`torch.vmap` over an opaque step: as one larger call where the operator has an axis to spare, else as a loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opforge.arrays.torch import buffers, checks, execution, modes, portable
from opforge.arrays.torch.execution import Tensors
from opforge.arrays.torch.gradients import Task
from opforge.compiler.staged.derived_cells import backward_by_example, weight_gradients
from opforge.core.operator import Attrs
from opforge.ops.cross import CROSS, axis_from_end
from opforge.ops.recurrent.cell import Cell
from opforge.ops.recurrent.layer import LayerOperator
from opforge.ops.recurrent.signature import MARKS, Named, named
from opforge.ops.reverse import REVERSE
from opforge.ops.reverse_sequence import REVERSE_SEQUENCE

Step = Callable[[Task, Tensors], Tensors]
# Merging takes a cell of its own, which is not worth compiling in place of two calls.
FEWEST_MERGED_GRADIENTS = 3
# On the CPU, merging saves a call for each sample, but triples the cost of a step. This is over a sample's rows.
MOST_MERGED_STEPS = 16


def run(task: Task, inputs: Tensors, axes: Sequence[int | None], size: int, step: Step) -> tuple[Any, Any]:
    """The outputs, and the mapped axis of each. `axes` are those of the inputs, and `step` runs a task."""
    mapped = [axis is not None for axis in axes]
    # From here on every input has the mapped axis in front.
    inputs = [x.expand(size, *x.shape) if a is None else x.movedim(a, 0) for x, a in zip(inputs, axes, strict=True)]
    if modes.is_eager_on_host(inputs) and not modes.wants_gradient(inputs):
        step = _unwatched_step
    outputs = _empty(task, inputs) if size == 0 else _merged(task, inputs, mapped, step)
    if outputs is None:
        calls = [step(task, slices) for slices in zip(*(x.unbind() for x in inputs), strict=True)]
        outputs = [torch.stack(parts) for parts in zip(*calls, strict=True)]
    return tuple(outputs), (0,) * len(outputs)


def _unwatched_step(task: Task, inputs: Tensors) -> Tensors:
    """Nothing is left below `vmap` that has to see the step, so it skips PyTorch's dispatcher."""
    op, attrs = task.to_run(padded=True)
    return execution.compute(op, inputs, attrs)


def _empty(task: Task, inputs: Tensors) -> Tensors:
    op, attrs = task.to_run(padded=True)
    types: Sequence[Any] = checks.infer(op, [x.new_empty(x.shape[1:], device="meta") for x in inputs], attrs)
    return [inputs[0].new_empty((0, *type.shape), dtype=buffers.torch_dtype(type.dtype)) for type in types]


def _merged(task: Task, inputs: Tensors, mapped: Sequence[bool], step: Step) -> Tensors | None:
    op, attrs, x = task.op, task.attrs, inputs[0]

    def from_end(axis: int) -> int:
        return axis if axis < 0 else axis + 1 - x.ndim

    if op is REVERSE:
        return step(Task(op, {"axes": tuple(map(from_end, attrs["axes"]))}), inputs)
    if op is CROSS:
        axis = axis_from_end(x.shape[1:], inputs[1].shape[1:], attrs["axis"])
        rank = max(x.ndim, inputs[1].ndim)
        return step(Task(op, {"axis": axis}), [v[(slice(None), *[None] * (rank - v.ndim))] for v in inputs])
    if op is REVERSE_SEQUENCE:
        seq_axis, batch_axis = from_end(attrs["seq_axis"]), from_end(attrs["batch_axis"])
        merged = Task(op, {"seq_axis": seq_axis, "batch_axis": batch_axis})
        if not mapped[1]:
            return step(merged, [x, inputs[1][0]])
        (y,) = step(merged, [_into_rows(x, batch_axis), inputs[1].flatten()])
        return [_out_of_rows(y, batch_axis, x.shape[0])]
    if not isinstance(op, LayerOperator) or op.role == "training" or task.saves:
        return None
    # With shared weights, the mapped axis is only more rows.
    rows, given = -2 - attrs["seq_axis"], attrs["given"]
    states = attrs["cell"].states if "cell" in attrs else ("h0", "c0")
    row_axes = {"x": rows, "lengths": -1, "resets": rows + 1, **dict.fromkeys(states, -2)}
    if any(is_mapped and name not in row_axes for name, is_mapped in zip(given, mapped, strict=False)):
        return None
    if op.role == "backward" and not _is_worth_merging(x, step):
        return None
    operands = {n: _into_rows(v, row_axes[n]) if n in row_axes else v[0] for n, v in named(inputs, given).items()}
    if op.role == "forward":
        y, *finals = step(task, list(operands.values()))
        return [_out_of_rows(y, rows, len(x)), *(_out_of_rows(final, -2, len(x)) for final in finals)]
    dy, *others = inputs[len(given) + 1 :]
    cotangents = [_into_rows(dy, rows), *(_into_rows(other, -2) for other in others)]
    found = _gradients_by_sample(op.layer.cell(operands, attrs), operands, cotangents, attrs, len(x))
    return [
        _out_of_rows(found[name], row_axes[name], len(x)) if name in row_axes else found[name]
        for name in given
        if name not in MARKS
    ]


def _is_worth_merging(x: torch.Tensor, step: Step) -> bool:
    """Whether one backward pass beats one for each sample. Calls that PyTorch watches are slow, or unrolled."""
    if len(x) < FEWEST_MERGED_GRADIENTS or not x.numel():
        return False
    return step is not _unwatched_step or x.shape[1] * x.shape[2] <= MOST_MERGED_STEPS


def _gradients_by_sample(cell: Cell, operands: Named, cotangents: Tensors, attrs: Attrs, size: int) -> Named:
    """A backward pass over the rows of `size` samples, which sums the weights' gradients within each sample alone."""
    x, seq_axis = operands["x"], attrs["seq_axis"]

    def by_sample(sequence: torch.Tensor) -> torch.Tensor:
        return _out_of_rows(sequence, -2 - seq_axis, size).flatten(1, 2)

    real = None
    if "lengths" in operands:
        real = portable.real_steps(x.transpose(0, seq_axis), operands["lengths"]).transpose(0, seq_axis)
        real = by_sample(real.unsqueeze(2))

    def mapped(weights: Tensors, steps: Tensors) -> Any:
        of_sample = functools.partial(_of_sample, cell, weights)
        return torch.vmap(of_sample, (None if real is None else 0, 0))(real, [*map(by_sample, steps)])

    return backward_by_example(cell, operands, cotangents, attrs, mapped, torch.cat)


def _of_sample(cell: Cell, weights: Tensors, real: torch.Tensor | None, steps: Tensors) -> Tensors:
    """`steps` are `x`, the states, and then the cotangents."""
    if real is None:
        return weight_gradients(cell, weights, steps[0], steps[1:])
    # Padding takes the place of a real step, with no cotangent: a cell may make NaN from zeros.
    lender, count = real.long().argmax(0), 1 + cell.carries
    x, *met = (torch.where(real, v, v.index_select(0, lender) if k < count else 0) for k, v in enumerate(steps))
    return [torch.where(real.any(), gradient, 0) for gradient in weight_gradients(cell, weights, x, met)]


def _into_rows(x: torch.Tensor, axis: int) -> torch.Tensor:
    """Merge the leading axis into `axis`, which is negative."""
    return x.movedim(0, axis - 1).flatten(axis - 1, axis)


def _out_of_rows(y: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    rows: torch.Tensor = y.unflatten(axis, (size, y.shape[axis] // size))  # type: ignore[no-untyped-call]
    return rows.movedim(axis - 1, 0)
