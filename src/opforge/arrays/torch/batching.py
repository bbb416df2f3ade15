"""`torch.vmap` over an opaque step: as one larger call where the operator has an axis to spare, else as a loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opforge.arrays.torch import buffers, checks
from opforge.arrays.torch.execution import Tensors
from opforge.arrays.torch.gradients import Task
from opforge.ops.cross import CROSS, axis_from_end
from opforge.ops.recurrent.layer import has_role
from opforge.ops.reverse import REVERSE
from opforge.ops.reverse_sequence import REVERSE_SEQUENCE

Step = Callable[[Task, Tensors], Tensors]


def run(task: Task, inputs: Tensors, axes: Sequence[int | None], size: int, step: Step) -> tuple[Any, Any]:
    """The outputs, and the mapped axis of each. `axes` are those of the inputs, and `step` runs a task."""
    mapped = [axis is not None for axis in axes]
    # From here on every input has the mapped axis in front.
    inputs = [x.expand(size, *x.shape) if a is None else x.movedim(a, 0) for x, a in zip(inputs, axes, strict=True)]
    outputs = _empty(task, inputs) if size == 0 else _merged(task, inputs, mapped, step)
    if outputs is None:
        calls = [step(task, slices) for slices in zip(*(x.unbind() for x in inputs), strict=True)]
        outputs = [torch.stack(parts) for parts in zip(*calls, strict=True)]
    return tuple(outputs), (0,) * len(outputs)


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
    if has_role(op, "forward") and not task.reserve:
        return _merged_layer(task, inputs, mapped, step)
    return None


def _merged_layer(task: Task, inputs: Tensors, mapped: Sequence[bool], step: Step) -> Tensors | None:
    """With shared weights, the mapped axis is only more rows."""
    sequence_rows = -2 - task.attrs["seq_axis"]
    states = task.attrs["cell"].states if "cell" in task.attrs else ("h0", "c0")
    row_axes = {"x": sequence_rows, "lengths": -1, "resets": sequence_rows + 1, **dict.fromkeys(states, -2)}
    given = task.attrs["given"]
    if any(is_mapped and name not in row_axes for name, is_mapped in zip(given, mapped, strict=True)):
        return None
    operands = [_into_rows(x, row_axes[n]) if n in row_axes else x[0] for n, x in zip(given, inputs, strict=True)]
    y, *states = step(task, operands)
    size = inputs[0].shape[0]
    return [_out_of_rows(y, sequence_rows, size), *(_out_of_rows(state, -2, size) for state in states)]


def _into_rows(x: torch.Tensor, axis: int) -> torch.Tensor:
    """Merge the leading axis into `axis`, which is negative."""
    return x.movedim(0, axis - 1).flatten(axis - 1, axis)


def _out_of_rows(y: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    rows: torch.Tensor = y.unflatten(axis, (size, y.shape[axis] // size))  # type: ignore[no-untyped-call]
    return rows.movedim(axis - 1, 0)
