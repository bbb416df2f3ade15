"""The usual call of a layer on a card: one node of autograd, and no call of PyTorch's but to allocate.

The kernels take each direction's weights where they lie, in any precision. Whatever is unusual is left to the
operators, and so is the first call, which chooses the route.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opforge.arrays.torch import buffers, execution, modes
from opforge.arrays.torch.gradients import for_plain_tensors
from opforge.core.errors import OpforgeError
from opforge.core.lengths import check_lengths
from opforge.core.operator import Attrs
from opforge.core.types import TensorType
from opforge.kernels import gpu
from opforge.ops.lengths import as_lengths
from opforge.ops.recurrent.cell import Cell
from opforge.ops.recurrent.signature import MARKS
from opforge.torch.layers.forms import Form

_FLOATS = {torch.float16, torch.bfloat16, torch.float32}
_LENGTHS = (torch.int32, torch.int64)


class _Plan(NamedTuple):
    form: Form
    attrs: Attrs
    cell: Cell
    states: tuple[str, ...]

    def operands(self, marks: Sequence[Tensor | None], tensors: Sequence[Tensor]) -> dict[str, Any]:
        weights, first = self.form.weights, 1 + len(self.states)
        found: dict[str, Any] = dict(zip(("x", *self.states), tensors, strict=False))
        found |= {name: mark for name, mark in zip(MARKS, marks, strict=True) if mark is not None}
        return found | {name: tuple(tensors[first + k :: len(weights)]) for k, name in enumerate(weights)}


def run(
    form: Form,
    tensors: Sequence[Tensor],
    has_states: bool,
    lengths: Any,
    resets: Any,
    seq_axis: int,
    *,
    products: str | None = None,
) -> Any:
    """`y` and the final states, or None. `tensors` are x, any states, and the weights of each direction in turn."""
    x, first = tensors[0], 1 + len(form.states) * has_states
    if not modes.is_eager(tensors) or x.dim() != 3 or not all(map(Tensor.is_contiguous, tensors[first:])):
        return None
    device, dtypes = x.device, {tensor.dtype for tensor in tensors}
    if modes.is_autocasting(device):
        products = str(torch.get_autocast_dtype(device.type)).removeprefix("torch.")
    elif len(dtypes) > 1:
        return None
    elif x.dtype is not torch.float32:
        products = str(x.dtype).removeprefix("torch.")
    dtype = torch.float32 if torch.float32 in dtypes else x.dtype
    if not (dtypes <= _FLOATS and (dtype is torch.float32 or len(dtypes) == 1) and _are_on(device, tensors)):
        return None
    rows, shapes = x.shape[1 - seq_axis], tuple([tensor.shape for tensor in tensors[first:]])
    plan, widths = _plan(form, has_states, lengths is not None, resets is not None, seq_axis, x.shape[2], shapes)
    states = [(form.directions, rows, own) for own in widths]
    if plan is None or [state.shape for state in tensors[1:first]] != states[: first - 1]:
        return None
    if (marks := _marks(form, x, lengths, resets, seq_axis)) is None:
        return None
    dot, trains = products or gpu.module("recurrent").float32_products(plan.attrs), modes.wants_gradient(tensors)
    call = gpu.module("cell_passes").CellCall(plan.cell, plan.operands(marks, tensors), seq_axis, False, dot, dtype)
    if (tile := gpu.module("cell_routes").known(call, training=trains)) is None:
        return None
    with gpu.module("launch").on_device_of(x):
        if trains:
            return _apply_step(plan, call, tile, *tensors)
        return gpu.module("cell_passes").forward(call, tile, saving=False).results


def _are_on(device: torch.device, tensors: Sequence[Tensor]) -> bool:
    """A tensor without elements has the address 0, and so has one whose storage FSDP has freed."""
    return all(x.device == device and x.data_ptr() and not x.is_neg() for x in tensors)


@functools.lru_cache(maxsize=1024)
def _plan(
    form: Form,
    has_states: bool,
    has_lengths: bool,
    has_resets: bool,
    seq_axis: int,
    features: int,
    weights: tuple[torch.Size, ...],
) -> tuple[_Plan | None, Sequence[Any]]:
    """With the widths of the states. None unless the weights, which have these shapes, suit `x` and each other."""
    own = weights[: len(form.weights)]
    types = {
        name: TensorType("float32", (form.directions, *shape)) for name, shape in zip(form.weights, own, strict=True)
    }
    types["x"], states = TensorType("float32", (1, 1, features)), form.states if has_states else ()
    if cell := form.options.get("cell"):
        types |= {
            x: TensorType("float32", (form.directions, 1, y.shape[1]))
            for x, y in zip(states, cell.graph.inputs[1:], strict=False)
        }
    attrs = form.attrs(states, has_lengths, has_resets, seq_axis)
    try:
        widths = form.layer.sizes(types, attrs).widths[1:]
    except OpforgeError:
        return None, ()
    return _Plan(
        form, attrs, form.layer.cell(types, attrs), states
    ) if weights == own * form.directions else None, widths


def _marks(form: Form, x: Tensor, lengths: Any, resets: Any, seq_axis: int) -> tuple[Any, Any] | None:
    """Both on the card, if they are given. None where the operator has to judge them."""
    if resets is not None and not (_is_plain(resets, x.shape[:2], (torch.bool,)) and resets.device == x.device):
        return None
    if lengths is None:
        return None, resets
    if type(lengths := as_lengths(form.layer.name, lengths)) is np.ndarray and lengths.dtype == np.int64:
        lengths = buffers.host_tensor(lengths)
    if not _is_plain(lengths, (x.shape[1 - seq_axis],), _LENGTHS):
        return None
    if not lengths.is_cpu:
        return (lengths, resets) if lengths.device == x.device else None
    check_lengths(form.layer.name, lengths.numpy(), x.shape[seq_axis])
    return execution.moved(lengths, x.device), resets


def _is_plain(x: Any, shape: Sequence[int], dtypes: Sequence[torch.dtype]) -> bool:
    return type(x) is Tensor and x.shape == shape and x.dtype in dtypes and modes.is_eager((x,)) and not x.is_neg()


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, call: Any, tile: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, saved, lengths = gpu.module("cell_passes").forward(call, tile, saving=True)
        resets = call.operands.get("resets")
        # Copies, since a loader may refill their buffers before the backward pass.
        ctx.marks = lengths if "lengths" in call.operands else None, None if resets is None else resets.clone()
        ctx.plan, ctx.call, ctx.tile, ctx.shapes = plan, call._replace(operands={}), tile, [y.shape for y in results]
        ctx.layouts = [(tensor.shape, tensor.dtype) for tensor in (saved, *tensors)]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, *tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, (saved, *tensors), given = ctx.plan, ctx.saved_tensors, [g for g in cotangents if g is not None]
        is_plain = not (torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled()) and modes.is_eager(given)
        # A hook or an edit may have changed what was saved.
        is_plain = is_plain and ctx.layouts == [(tensor.shape, tensor.dtype) for tensor in (saved, *tensors)]
        if not (is_plain and _are_on(tensors[0].device, [saved, *tensors, *given])):
            return None, None, None, *_Step.by_operator(ctx, [saved, *tensors], cotangents)
        first, form = 1 + len(plan.states), plan.form
        tensors[first:] = map(Tensor.contiguous, tensors[first:])
        call = ctx.call._replace(operands=plan.operands(ctx.marks, tensors))
        with gpu.module("launch").on_device_of(tensors[0]):
            found = gpu.module("cell_passes").backward(call, ctx.tile, saved, cotangents)
        of_weights = [
            own for each in zip(*[found[name].unbind() for name in form.weights], strict=True) for own in each
        ]
        return None, None, None, found["x"], *[found[name] for name in plan.states], *of_weights

    @staticmethod
    def by_operator(ctx: Any, saved: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> list[Tensor]:
        plan, dot, wide = ctx.plan, ctx.call.dot, list(map(modes.widened, saved))
        filled = [
            wide[1].new_zeros(own) if g is None else modes.widened(g)
            for g, own in zip(cotangents, ctx.shapes, strict=True)
        ]
        attrs = {**plan.attrs, "products": dot} if dot in ("float16", "bfloat16") else plan.attrs
        found = plan.form.backward_by_operator(attrs, ctx.marks, wide, filled)
        return [gradient.to(x.dtype) for gradient, x in zip(found, saved[1:], strict=True)]


_apply_step = for_plain_tensors(_Step)
