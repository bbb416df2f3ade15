"""The usual call of a layer, on plain CPU tensors, handed to the kernels by address.

A decoder makes this call once per step, so it stacks no weights and takes no NumPy views. Nothing is remembered about a
tensor but its layout. Whatever is unusual, a bad argument included, is left to the operators.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opforge.arrays.torch import buffers, internals, modes, routes
from opforge.arrays.torch.gradients import for_plain_tensors
from opforge.core import first_use
from opforge.core.errors import LengthError, OpforgeError
from opforge.core.plans import PlanCache
from opforge.core.types import Array, TensorType
from opforge.kernels.cpu.runtime.memory import allocator
from opforge.ops.lengths import as_lengths
from opforge.ops.recurrent.cell import Cell
from opforge.torch.layers import direct_gpu, repeats
from opforge.torch.layers.forms import Form, form_of_cell, form_of_layer
from opforge.transforms.column_scales import with_column_scales

# Plans by the layout of every tensor, and the latest of them by the few facts that nearly always decide.
_plans, _likely = PlanCache(), PlanCache()
_NO_MARKS = None, None
_address, _adopt = Tensor.data_ptr, torch.from_numpy


def run(
    module: Any, index: int, x: Tensor, lengths: Any, resets: Any, states: Sequence[Any], seq_axis: int
) -> tuple[Tensor, list[Tensor]] | None:
    """`y` and the list of final states of the module's layer `index`, or None."""
    repeat = lengths is None and resets is None and repeats.find(id(module) + index)
    if repeat and (results := repeat(module, index, x, states, seq_axis)):
        return results  # type: ignore[no-any-return]
    results = _run_layer(module, index, x, lengths, resets, states, seq_axis)
    return (results[0], list(results[1:])) if results else None


def _run_layer(
    module: Any, index: int, x: Tensor, lengths: Any, resets: Any, states: Sequence[Any], seq_axis: int
) -> Any:
    has_states = states[0] is not None
    if type(x) not in modes.PLAIN or (states[-1] is not None) != has_states:
        return None
    if not (on_host := modes.is_eager_on_host((x,))) and (module._is_int8 or not routes.is_direct_on_gpu(x)):
        return None
    form = form_of_layer(module.mode, module.bias, module.bidirectional, module.proj_size > 0, module._is_int8, index)
    if module._is_int8 and module._has_column_scales and (form := form.with_column_scales_of(module)) is None:
        return None
    tensors = [x, *states, *form.weights_of(module)] if has_states else [x, *form.weights_of(module)]
    if not on_host:
        return direct_gpu.run(form, tensors, has_states, lengths, resets, seq_axis)
    # An int8 call is never repeated, since loading a state dict may add or remove its column scales.
    layer = (module, index) if lengths is None and resets is None and not form.int8 else None
    return _run(form, module.hidden_size, tensors, has_states, lengths, resets, seq_axis, layer=layer)


def run_cell(
    cell: Cell,
    x: Tensor,
    lengths: Any,
    resets: Any,
    states: Sequence[Tensor],
    weights: Sequence[Any],
    seq_axis: int,
    int8: tuple[int, ...] = (),
    scaled: tuple[int, ...] = (),
    products: str | None = None,
) -> Any:
    """The same for any cell. `weights` are those of each direction in turn, and `products` is the layer's attribute.

    `int8` and `scaled` say which weights have scales, as in a `Form`.
    """
    tensors = [x, *states, *weights]
    on_host = modes.is_eager_on_host(tensors)
    if not on_host and (int8 or not (routes.is_direct_on_gpu(x) and modes.is_eager(tensors))):
        return None
    form, tensors[1 + len(states) :] = form_of_cell(cell, len(states[0]), int8, scaled), map(Tensor.contiguous, weights)
    if not on_host:
        return direct_gpu.run(form, tensors, True, lengths, resets, seq_axis, products=products)
    return _run(form, 0, tensors, True, lengths, resets, seq_axis, products == "bfloat16")


def _run(
    form: Form,
    width: int,
    tensors: list[Tensor],
    has_states: bool,
    lengths: Any,
    resets: Any,
    seq_axis: int,
    rounds: bool = False,
    layer: tuple[Any, int] | None = None,
) -> Any:
    """`tensors` are x, any states, and the weights. With `rounds`, products may take bfloat16 operands.

    `layer` is the module and the index for which the call may be repeated.
    """
    call = (form, seq_axis, has_states, lengths is not None, resets is not None, rounds)
    plan = _likely.get(hint := (call, width, tensors[0].shape))
    try:
        for state in tensors[states := slice(1, 1 + has_states * len(form.states))]:
            if state.is_nested:
                return None
        if plan is None or not plan.suits(*tensors):
            tensors[states], layer = [state.contiguous() for state in tensors[states]], None
            if not (found := _plan_for(call, tensors)):
                return None
            plan = plan if found is plan else _likely.keep(hint, found)
        addresses = list(map(_address, tensors))
    except (AttributeError, RuntimeError, TypeError):
        return None
    try:
        # A tensor whose storage has been freed, as FSDP does, has the address 0.
        marks = _NO_MARKS if lengths is None and resets is None else plan.marks(lengths, resets)
        if 0 in addresses or marks is None:
            return None
        if not modes.wants_gradient(tensors):
            if layer is not None and type(plan) is _Plan:
                repeats.remember(*layer, plan, tensors)
            return plan.forward(plan.inference, marks, addresses, tensors)[0]
        if form.int8 or type(plan) is _PairedPlan:
            return None
        # They are small, and a loader may refill their buffers before the backward pass.
        marks = tuple([None if mark is None else mark.copy() for mark in marks])
        return _apply_step(plan, marks, addresses, *tensors)
    except (LengthError, first_use.Unfinished):
        return None


def _plan_for(call: tuple[Any, ...], tensors: Sequence[Tensor]) -> "_Plan | None":
    x, layouts = tensors[0], _layouts(tensors[1:])
    if layouts is None or x.is_neg():
        return None
    key = (call, x.shape, x.stride(), x.dtype, layouts)
    try:
        plan: _Plan | None = _plans[key]
    except KeyError:
        try:
            plan = _plans.keep(key, (_PairedPlan if x.dtype is torch.bfloat16 else _Plan)(x, tensors[1:], *call))
        except (OpforgeError, first_use.Unfinished):
            plan = _plans.keep(key, None)
    if plan is not None:
        plan.suits, plan.repeat = internals.likeness_test(tensors), None
    return plan


def _layouts(tensors: Sequence[Tensor]) -> tuple[Any, ...] | None:
    found: tuple[Any, ...] = ()
    for x in tensors:
        if type(x) not in modes.PLAIN or not x.is_cpu or not x.is_contiguous() or x.is_neg():
            return None
        found += (x.shape, x.dtype)
    return found


class _Plan:
    # Whether tensors are like those of the latest call. It is a quarter of the cost of comparing their layouts.
    suits: Callable[..., bool]
    repeat: Callable[..., Any] | None = None

    def __init__(
        self,
        x: Tensor,
        tensors: Sequence[Tensor],
        form: Form,
        seq_axis: int,
        has_states: bool,
        has_lengths: bool,
        has_resets: bool,
        rounds: bool,
    ) -> None:
        """Raises unless the tensors suit the kernels and each other."""
        has_steps = x.dim() == 3 and 0 not in x.shape and (x.shape[2] == 1 or x.stride(2) == 1)
        if not has_steps or x.dtype not in ((torch.float32,) if form.int8 else (torch.float32, torch.float64)):
            raise OpforgeError("the kernels cannot read x where it lies")
        self.form, self.dtype, self.passes = form, x.dtype, first_use.module("opforge.kernels.cpu.recurrent.passes")
        self.states = form.states if has_states else ()
        self.layouts, order = _layouts(tensors[len(self.states) :]) or (), 1 if seq_axis else -1
        (rows, steps), dtype = x.shape[:2][::order], buffers.dtype_of(x)
        types = {"x": buffers.type_of(x), **dict(zip(self.states, map(buffers.type_of, tensors), strict=False))}
        types |= self._weight_types(tensors[len(self.states) :])
        self.attrs = form.attrs(self.states, has_lengths, has_resets, seq_axis)
        results = form.layer.sizes(types, self.attrs).result_types(dtype, seq_axis)
        self.cell, self.marked = form.layer.cell(types, self.attrs), x.shape[:2]
        if form.scaled:
            self.cell = with_column_scales(self.cell, tuple([form.weights[k] for k in form.scaled]))
        self.shapes = [tuple(map(int, type.shape or ())) for type in results]
        self.results, self.dx = [_allocator(shape, dtype) for shape in self.shapes], _allocator(x.shape, dtype)
        self.gradients = [_allocator(tensor.shape, dtype) for tensor in tensors]
        self.absent = (None,) * (self.cell.carries - len(self.states))
        how = (order < 0, False, has_resets, 2 ** len(self.absent) - 1)
        self.shape = self.passes.Geometry(rows, steps, form.directions, *how, x.stride()[:2][::order], rounds)
        self.backward_passes = PlanCache(4)

    def _weight_types(self, tensors: Sequence[Tensor]) -> dict[str, TensorType]:
        form, count = self.form, len(self.form.weights) + len(self.form.scaled) + len(self.form.int8)
        own = [(tensor.shape, tensor.dtype) for tensor in tensors[:count]]
        expected: list[Any] = [
            (shape, torch.int8 if k in form.int8 else self.dtype) for k, (shape, _) in enumerate(own)
        ]
        shapes = [(1, *own[k][0][1:]) for k in form.scaled] + [(*own[k][0][:1], 1) for k in form.int8]
        expected[len(form.weights) :] = [(shape, self.dtype) for shape in shapes]
        if [(tensor.shape, tensor.dtype) for tensor in tensors] != expected * form.directions:
            raise OpforgeError("the weights do not suit each other")
        dtype = buffers.numpy_dtype(self.dtype)
        return {name: TensorType(dtype, (form.directions, *own[k][0])) for k, name in enumerate(form.weights)}

    @functools.cached_property
    def inference(self) -> Any:
        return self.passes.ForwardPass(self.form.layer.name, self.cell, self.shape, int8=self.form.int8)

    @functools.cached_property
    def training(self) -> Any:
        return self.passes.ForwardPass(self.form.layer.name, self.cell, self.shape, saving=True)

    def marks(self, lengths: Any, resets: Any) -> Any:
        """Both as arrays, if they are given. None where the operator has to judge them."""
        if lengths is not None:
            lengths = _as_array(as_lengths(self.form.layer.name, lengths), self.shape[:1], "iu")
            if lengths is None:
                return None
        if resets is not None and (resets := _as_array(resets, self.marked, "b")) is None:
            return None
        return lengths, resets

    def forward(
        self, run: Any, marks: Any, addresses: list[int], tensors: Sequence[Tensor]
    ) -> tuple[list[Tensor], Array | None]:
        """`addresses` are those of the `tensors`: x, any states, and the weights."""
        (lengths, resets), weights = marks, 1 + len(self.states)
        y, *finals = results = list(map(operator.call, self.results))
        operands = (addresses[0], y, *self.absent, *addresses[1:weights], *finals, *addresses[weights:])
        saved = run(torch.get_num_threads(), lengths, resets, operands)
        return list(map(_adopt, results)), saved

    def backward(self, marks: Any, saved: Tensor, weights: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Any:
        """The gradients of `x`, the states and the weights. None if a hook or an edit has changed what was saved."""
        addresses = list(map(_address, weights))
        if _layouts([*weights, saved]) != (*self.layouts, saved.shape, self.dtype) or 0 in addresses:
            return None
        dy, *dstates = (g.resolve_neg() for g in cotangents)
        dy, dstates = dy if dy.stride(2) == 1 else dy.contiguous(), [g.contiguous() for g in dstates]
        # PyTorch's zero tensors, such as the gradient of `sgn`, have no memory.
        dy, *dstates = (
            g if g.data_ptr() else torch.zeros(g.shape, dtype=g.dtype, device=g.device) for g in (dy, *dstates)
        )
        strides = dy.stride()[:2][:: -1 if self.shape.time_major else 1]
        run = self.backward_passes.get(strides)
        if run is None:
            run = self.passes.BackwardPass(self.form.layer.name, self.cell, self.shape._replace(strides=strides))
            self.backward_passes.keep(strides, run)
        dx, found, count = self.dx(), list(map(operator.call, self.gradients)), len(self.states)
        states = (*map(_address, dstates), *self.absent, *found[:count])
        operands = (dx, dy.data_ptr(), *states, *addresses, *found[count:])
        if not run(torch.get_num_threads(), *marks, operands, buffers.view_of(saved)):
            return None
        return _adopt(dx), *map(_adopt, found)


class _PairedPlan(_Plan):
    """Inference of a built-in layer in bfloat16. The kernels read `x` and the weights, and write `y`, as they lie."""

    def __init__(self, x: Tensor, tensors: Sequence[Tensor], form: Form, *call: Any) -> None:
        processor = first_use.module("opforge.kernels.cpu.runtime.processor")
        if any(own.dtype is not x.dtype for own in tensors) or "cell" in form.options:
            raise OpforgeError("only a built-in layer that is all in bfloat16 is read so")
        if not processor.multiplies_bfloat16(processor.vector_unit()):
            raise OpforgeError("the processor has no such products")
        wide = [
            torch.empty_strided(own.shape, own.stride(), dtype=torch.float32, device="meta") for own in (x, *tensors)
        ]
        super().__init__(wide[0], wide[1:], form, *call)
        if any(size % 2 for size in (*self.shape.strides, *[own.shape[-1] for own in (x, *tensors)])):
            raise OpforgeError("the kernels read pairs")
        self.shape = self.shape._replace(
            strides=tuple([n // 2 for n in self.shape.strides]), rounds=True, in_pairs=True
        )
        self.results[0] = _allocator(self.shapes[0], np.dtype(np.int16))

    def forward(
        self, run: Any, marks: Any, addresses: list[int], tensors: Sequence[Tensor]
    ) -> tuple[list[Tensor], None]:
        states = [state.float() for state in tensors[1 : 1 + len(self.states)]]
        addresses[1 : 1 + len(states)] = map(_address, states)
        y, *finals = super().forward(run, marks, addresses, tensors)[0]
        return [y.view(torch.bfloat16), *[final.bfloat16() for final in finals]], None


def _allocator(shape: Any, dtype: Any) -> Any:
    return allocator(tuple(shape), dtype, True)


def _as_array(marks: Any, shape: tuple[int, ...], kinds: str) -> Array | None:
    if type(marks) is Tensor and modes.is_eager_on_host((marks,)) and not marks.is_floating_point():
        marks = buffers.view_of(marks)
    if type(marks) is not np.ndarray or marks.shape != shape or marks.dtype.kind not in kinds:
        return None
    return np.ascontiguousarray(marks) if marks.dtype.isnative else None


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, marks: Any, addresses: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        results, saved = plan.forward(plan.training, marks, addresses, tensors)
        ctx.plan, ctx.marks = plan, marks
        ctx.save_for_backward(_adopt(saved), *tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        plan, kept, found = ctx.plan, ctx.saved_tensors, None
        is_plain = not (torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled())
        if is_plain and modes.is_eager_on_host(cotangents):
            found = plan.backward(ctx.marks, kept[0], kept[2 + len(plan.states) :], cotangents)
        if found is None:
            marks = [None if mark is None else _adopt(mark) for mark in ctx.marks]
            found = plan.form.backward_by_operator(plan.attrs, marks, kept, cotangents)
        return None, None, None, *found


_apply_step = for_plain_tensors(_Step)
