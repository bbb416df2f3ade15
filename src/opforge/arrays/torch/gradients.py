"""An operator's `Gradient` rule as a node of `torch.autograd`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opforge.arrays.torch import buffers
from opforge.arrays.torch.execution import Compute, Tensors
from opforge.compiler.staged.derived_cells import gradient_of_backward
from opforge.compiler.staged.program import saved_size
from opforge.core.dispatch import apply
from opforge.core.errors import GradientError
from opforge.core.operator import Attrs, Backward, Gradient, Operator
from opforge.core.tape import Unsaved, zeros_for
from opforge.ops.recurrent.layer import LayerOperator

# Over all rows.
FEWEST_FUSED_STEPS = 32


@dataclass(slots=True)
class Task:
    """A call that PyTorch sees as one step. With `saves`, it has a last output of saved values, for the gradient."""

    op: Operator
    attrs: Attrs
    saves: bool = False

    @classmethod
    def for_gradient(cls, op: Operator, attrs: Attrs) -> "Task":
        return cls(op, attrs, op.gradient is not None and op.gradient.forward is not None)

    def to_run(self, padded: bool) -> tuple[Operator, Attrs]:
        """The operator that computes the outputs. `padded` saved values have a size that follows from shapes alone."""
        if not self.saves:
            # As text, the attribute can only be True.
            return self.op, {**self.attrs, "padded": saved_size} if "padded" in self.attrs else self.attrs
        assert self.op.gradient is not None and self.op.gradient.forward is not None
        padded &= isinstance(self.op, LayerOperator)
        return self.op.gradient.forward, {**self.attrs, "padded": saved_size} if padded else self.attrs


def save(ctx: Any, task: Task, inputs: Tensors, outputs: Tensors) -> None:
    """Keep what the rule reads, and the types of the rest."""
    ctx.task, ctx.input_count = task, len(inputs)
    ctx.set_materialize_grads(False)
    if task.saves:
        ctx.mark_non_differentiable(outputs[-1])
    if task.op.gradient is None:
        return
    ctx.stand_ins, kept = [], []
    for x, read in zip(
        (*inputs, *outputs), _reads(task.op.gradient, len(inputs), len(outputs), task.saves), strict=True
    ):
        ctx.stand_ins.append(None if read else Unsaved(buffers.dtype_of(x), x.shape))
        if read:
            kept.append(x)
    ctx.save_for_backward(*kept)


@functools.lru_cache(maxsize=256)
def _reads(gradient: Gradient, inputs: int, outputs: int, saves: bool) -> tuple[bool, ...]:
    """For each input and then each output, whether the backward pass needs its data."""
    # Without its saved values, the rule needs every input in order to compute them.
    all_inputs = gradient.inputs is None or (gradient.forward is not None and not saves)
    read = [all_inputs or position in (gradient.inputs or ()) for position in range(inputs)]
    read += [gradient.outputs is None or position in gradient.outputs for position in range(outputs)]
    read[-1] |= saves
    return tuple(read)


def pull(ctx: Any, cotangents: Sequence[torch.Tensor | None], wanted: Sequence[bool]) -> list[torch.Tensor | None]:
    """The gradients of the inputs. PyTorch's complex gradients are the conjugates of ours, on the way in and out."""
    task: Task = ctx.task
    gradient = task.op.gradient
    if gradient is None:
        raise GradientError(f"{task.op.name} has no gradient")
    like = next((g for g in cotangents if g is not None), None)
    if like is None:
        return [None] * ctx.input_count
    saved = iter(ctx.saved_tensors)
    tensors = tuple([next(saved) if stand_in is None else stand_in for stand_in in ctx.stand_ins])
    inputs, outputs = tensors[: ctx.input_count], tensors[ctx.input_count :]
    if isinstance(task.op, LayerOperator) and task.op.role == "backward" and _is_worth_a_kernel(inputs[0]):
        found = gradient_of_backward(task.op.layer, inputs, cotangents, wanted, task.attrs)
        return [part if want else None for part, want in zip(found, wanted, strict=True)]
    visible = len(outputs) - task.saves
    if gradient.forward is not None and not task.saves:
        outputs += (_late_saved(task, inputs),)
    filled = [None if g is None else _conjugate(g) for g in cotangents[:visible]]
    if not gradient.takes_none:
        filled = [zeros_for(y, like) if g is None else g for g, y in zip(filled, outputs, strict=False)]
    parts = gradient.rule(Backward(tuple(filled), inputs, outputs, tuple(wanted)), **task.attrs)
    return [_conjugate(part) if want and part is not None else None for part, want in zip(parts, wanted, strict=True)]


def _is_worth_a_kernel(x: torch.Tensor) -> bool:
    """A second derivative has a cell of its own, which takes seconds to compile. A few steps do without."""
    return bool(x.shape[0] * x.shape[1] >= FEWEST_FUSED_STEPS)


def _late_saved(task: Task, inputs: Tensors) -> Any:
    if isinstance(task.op, LayerOperator):
        # A layer's backward pass makes what it needs, after `vmap` has merged its calls.
        return inputs[0].new_empty(0)
    op, attrs = Task(task.op, task.attrs, saves=True).to_run(padded=True)
    with torch.no_grad():
        return apply(op, inputs, attrs)[-1]


def _conjugate(x: torch.Tensor) -> torch.Tensor:
    return x.conj().resolve_conj() if x.is_complex() else x


class EagerStep(torch.autograd.Function):
    """The node for plain tensors. It has no `setup_context`, with which `apply` would bind a signature on each call."""

    @staticmethod
    def forward(ctx: Any, task: Task, compute: Compute, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        op, attrs = task.to_run(padded=False)
        outputs = compute(op, inputs, attrs)
        save(ctx, task, inputs, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *pull(ctx, cotangents, ctx.needs_input_grad[2:])


def for_plain_tensors(function: Any) -> Callable[..., Any]:
    """`function.apply` without its search through the arguments for those of `torch.func`."""
    found: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return found


apply_eager_step = for_plain_tensors(EagerStep)
