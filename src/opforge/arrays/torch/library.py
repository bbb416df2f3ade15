"""`torch.ops.opforge.apply`: any operator as one opaque step, for the compiler, the exporter and `torch.func`."""

from collections.abc import Sequence
from typing import Any

import torch

from opforge.arrays.on_import import when_imported
from opforge.arrays.torch import attributes, batching, buffers, checks, execution, flops, gradients
from opforge.arrays.torch.execution import Tensors
from opforge.arrays.torch.gradients import Task
from opforge.core.dims import Dim
from opforge.core.errors import ShapeError
from opforge.ops.recurrent.quantized import INT8_LAYER, refuse_gradient


def run(task: Task, tensors: Tensors) -> tuple[torch.Tensor, ...]:
    attrs, sizes = attributes.as_text(task.op, task.attrs)
    return tuple(_apply(attributes.key_of(task.op), list(tensors), attrs, sizes, task.saves))


def _task(op: str, attrs: str, sizes: Sequence[int], saves: bool) -> Task:
    return Task(attributes.operator_named(op), attributes.from_text(attrs, sizes), saves)


# Exported files hold the names of these parameters. `reserve` is `Task.saves`.
@torch.library.custom_op("opforge::apply", mutates_args=())
def _apply(op: str, inputs: list[torch.Tensor], attrs: str, sizes: list[int], reserve: bool) -> list[torch.Tensor]:
    operator, decoded = _task(op, attrs, sizes, reserve).to_run(padded=True)
    with torch.no_grad():
        return [_with_standard_strides(y) for y in execution.compute(operator, inputs, decoded)]


def _with_standard_strides(y: torch.Tensor) -> torch.Tensor:
    """Compiled code relies on the strides that `_describe` promised."""
    return y.contiguous() if y.numel() else y.new_empty(y.shape)


@_apply.register_fake
def _describe(op: str, inputs: Tensors, attrs: str, sizes: Sequence[int], reserve: bool) -> list[torch.Tensor]:
    operator, decoded = _task(op, attrs, sizes, reserve).to_run(padded=True)
    device = execution.leading_device(operator, inputs, decoded)
    outputs = []
    for type in checks.infer(operator, inputs, decoded):
        if type.shape is None:
            raise ShapeError(f"{operator.label}: PyTorch cannot trace a result whose rank depends on data")
        shape = [torch.library.get_ctx().new_dynamic_size() if isinstance(n, Dim) else n for n in type.shape]
        outputs.append(torch.empty(shape, dtype=buffers.torch_dtype(type.dtype), device=device))
    return outputs


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    op, tensors, attrs, sizes, saves = inputs
    ctx.size_count = len(sizes)
    gradients.save(ctx, _task(op, attrs, sizes, saves), tensors, output)


def _backward(ctx: Any, cotangents: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
    # PyTorch takes an empty list of sizes for a list of tensors, and wants a list of gradients for it.
    return None, _pull(ctx, cotangents, ctx.needs_input_grad[1]), None, None if ctx.size_count else [], None


def _pull(ctx: Any, cotangents: Sequence[torch.Tensor | None], wanted: Sequence[bool]) -> list[torch.Tensor | None]:
    """The compiler traces a backward pass that may never run, so an int8 layer refuses only when it does."""
    given = [g for g in cotangents if g is not None]
    if ctx.task.op is not INT8_LAYER or not given:
        return gradients.pull(ctx, cotangents, wanted)
    pairs = zip(ctx.stand_ins, wanted, strict=False)
    return [_no_gradient(given, x.shape, buffers.torch_dtype(x.dtype)) if want else None for x, want in pairs]


@torch.library.custom_op("opforge::no_gradient", mutates_args=())
def _no_gradient(cotangents: list[torch.Tensor], shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    refuse_gradient()


_no_gradient.register_fake(lambda cotangents, shape, dtype: cotangents[0].new_empty(shape, dtype=dtype))


def _vmap(info: Any, in_dims: tuple[Any, ...], op: str, inputs: Tensors, *rest: Any) -> tuple[Any, Any]:
    outputs, axes = batching.run(_task(op, *rest), inputs, in_dims[1], info.batch_size, run)
    return list(outputs), list(axes)


def _flops(op: str, inputs: Tensors, attrs: str, sizes: Sequence[int], reserve: bool, out_val: Any = None) -> int:
    task = _task(op, attrs, sizes, reserve)
    return flops.count(task.op, inputs, task.attrs)


# The counter's module imports Triton.
when_imported(
    "torch.utils.flop_counter",
    lambda counter: counter.register_flop_formula(torch.ops.opforge.apply, get_raw=True)(_flops),
)
_apply.register_autograd(_backward, setup_context=_setup_context)
_apply.register_vmap(_vmap)


class TransformedStep(torch.autograd.Function):
    """The same step under `torch.func`, which cannot use a custom operator's own autograd."""

    @staticmethod
    def forward(task: Task, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return run(task, inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        gradients.save(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *gradients.pull(ctx, cotangents, ctx.needs_input_grad[1:])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], task: Task, *inputs: torch.Tensor) -> tuple[Any, Any]:
        return batching.run(task, inputs, in_dims[1:], info.batch_size, run_transformed)


def run_transformed(task: Task, tensors: Tensors) -> tuple[torch.Tensor, ...]:
    results: tuple[torch.Tensor, ...] = TransformedStep.apply(task, *tensors)  # type: ignore[no-untyped-call]
    return results
