"""A `time_loop`'s operators on a card. Each new kernel is first compared with the operator's decomposition."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.compiler.triton.resident.source import Source
from opforge.core.errors import OpforgeError
from opforge.core.operator import Attrs, Operator
from opforge.core.plans import PlanCache
from opforge.kernels import gpu
from opforge.kernels.gpu import launch, trials
from opforge.kernels.gpu.sweep_plans import SweepPlan
from opforge.ops.loops.timed import TIME_LOOP_BACKWARD, TIME_LOOP_TRAINING
from opforge.transforms.refusals import Unfusable, warn_once

# More than the shortest chunk that a backward pass replays.
_TRIED_STEPS = 18
_TOLERANCE = 2e-2
_plans = PlanCache()
# Kept for this process only, because a failure may be temporary.
_is_sound: weakref.WeakKeyDictionary[Source, bool] = weakref.WeakKeyDictionary()


def run(op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> Any:
    """The outputs of a call that inference has accepted, or NotImplemented."""
    if gpu.pinned_route() == "unfused" or not launch.accepts(inputs[0]):
        return NotImplemented
    # PyTorch's zero tensors have no memory, and a lazily negated one holds the other sign.
    inputs = [x if x.data_ptr() and not x.is_neg() else x.new_empty(x.shape).copy_(x) for x in inputs]
    with launch.on_device_of(inputs[0]):
        plan = _sound_plan(op, inputs, attrs)
        return NotImplemented if plan is None else plan(inputs)


def _sound_plan(op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> SweepPlan | None:
    key = (op, inputs[0].device, *attrs.values(), *[(x.shape, x.stride(), x.dtype) for x in inputs])
    try:
        plan: SweepPlan | None = _plans[key]
        return plan
    except KeyError:
        operands = inputs[: len(attrs["body"].graph.inputs)]
    if launch.is_capturing(inputs[0].device) or not all(x.numel() for x in operands):
        return None
    # Only a forward kernel fills the saved bytes.
    if op is TIME_LOOP_BACKWARD and _sound_plan(TIME_LOOP_TRAINING, operands, _of_forward(attrs)) is None:
        return None
    try:
        plan = SweepPlan(op, inputs, attrs)
    except Unfusable as reason:
        warn_once(attrs["body"], "scan: on this GPU, the step", reason)
        plan = None
    if plan is not None and plan.source not in _is_sound:
        _is_sound[plan.source] = _passes_trial(op, inputs, attrs)
    return _plans.keep(key, plan if plan is not None and _is_sound[plan.source] else None)  # type: ignore[no-any-return]


def _of_forward(attrs: Attrs) -> Attrs:
    return {name: attrs[name] for name in ("body", "axes", "reverse")}


def _passes_trial(op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> bool:
    """Bad data and a lack of memory are the caller's errors, and say nothing about the kernel."""
    try:
        inputs = _first_steps(op, inputs, attrs)
        plan = SweepPlan(op, inputs, attrs)
        # The second launch is bound, as all later ones are.
        found = [plan(inputs, raises=True) for _ in range(2)][-1]
    except (OpforgeError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Compilers and drivers fail in ways of their own.
        return _dropped(trials.described(error))
    decompose: Callable[..., Sequence[Tensor]] = op.decompose  # type: ignore[assignment]
    with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        expected = decompose(*inputs, **attrs)[: len(found) - (op is TIME_LOOP_TRAINING)]
    agrees = all(trials.are_close(a, b, _TOLERANCE) for a, b in zip(found, expected, strict=False))
    return agrees or _dropped("disagreed with the portable path")


def _dropped(cause: str) -> bool:
    trials.warn_of_dropped([f"a loop's kernel {cause}"])
    return False


def _first_steps(op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
    """The same call for the steps that the loop visits first."""
    body, axes = attrs["body"], attrs["axes"]
    count = len(body.graph.inputs)
    steps = inputs[body.states].shape[axes[0]]
    kept = min(steps, _TRIED_STEPS)

    def cut(x: Tensor, axis: int | None) -> Tensor:
        return x.detach() if axis is None else x.detach().narrow(axis, (steps - kept) * attrs["reverse"], kept)

    time_axes = [*[None] * body.states, *axes[: body.sequences], *[None] * count]
    operands = list(map(cut, inputs[:count], time_axes))
    if op is not TIME_LOOP_BACKWARD:
        return operands
    saved = SweepPlan(TIME_LOOP_TRAINING, operands, _of_forward(attrs))(operands, raises=True)[-1]
    time_axes = [*[None] * body.states, *axes[body.sequences :]]
    given = [axis for axis, is_given in zip(time_axes, attrs["given"], strict=True) if is_given]
    return [*operands, saved, *map(cut, inputs[count + 1 :], given)]
