"""Finding out whether a step may be fused, outside `torch.compile`."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.arrays.torch import internals, modes
from opforge.core import first_use
from opforge.torch.capture import cache
from opforge.torch.capture.comparison import difference, translated_step
from opforge.torch.capture.forms import modules_of
from opforge.torch.capture.outcomes import Captured, Refusal, Signature
from opforge.torch.capture.purpose import Purpose
from opforge.transforms.refusals import FEWER_PIECES, Unfusable

_wants_gradient: Any = operator.attrgetter("requires_grad")
_WATCHED = Unfusable("a mode or a kind of tensor of your own must see every call", "run the loop without it")
UNKNOWN = Refusal(None, settles=True)


class Request(NamedTuple):
    """A call of a loop, in the terms of a `Signature`. `tensors` are the sequences and the states, whole.

    `shapes` has the signature's shape for each, and `first_step` gives their first step, or None if they are empty.
    """

    target: Any
    adapter: Callable[[Any, Any], Any]
    layout: Any
    purpose: Purpose
    sequences: int
    tensors: Sequence[Tensor]
    shapes: Sequence[Sequence[Any]]
    sizes: tuple[Any, ...]
    first_step: Callable[[], Sequence[Tensor] | None]
    callees: tuple[int, ...] = ()
    may_trace: bool = True
    # For a `for` statement, in place of `_difference`.
    difference: Callable[[Captured, Sequence[Tensor]], Unfusable | None] | None = None


def outcome_of(request: Request) -> Captured | Refusal:
    """The captured step, or why it must run as written. `torch.jit.trace` must not be watching."""
    tensors = request.tensors
    if modes.is_eager(tensors) and not internals.in_function_mode():
        return _guarded_outcome(request, None)
    watchers = [*internals.function_modes(), *internals.dispatch_modes(), *tensors]
    if any(type(watcher).__module__.partition(".")[0] != "torch" for watcher in watchers):
        return Refusal(_WATCHED)
    device = None if (default := torch.get_default_device()).type == "cpu" else default
    if all(type(t) in modes.PLAIN for t in tensors) and not torch.compiler.is_exporting():
        outcome = _guarded_outcome(request, device)
    elif not request.may_trace:
        return UNKNOWN
    else:
        # Fake tensors serve once, so their outcome needs no guards.
        shapes = [tuple([size if size is None else int(size) for size in shape]) for shape in request.shapes]
        outcome = cache.once(request.target, _signature(request._replace(shapes=shapes), device), request.sizes)
    if type(outcome) is Captured and outcome.translation.body is not None and modes.needs_own_operators(tensors):
        # A body would be taken apart into PyTorch's calls, without the rules that it has for gradients.
        return Refusal(None, mixes_rows=False, holds_rows=True, has_effects=outcome.assigns)
    return outcome


def _signature(request: Request, device: torch.device | None) -> Signature:
    wants, pairs = torch.is_grad_enabled(), zip(request.shapes, request.tensors, strict=True)
    # In a `for` statement any state may come to need a gradient.
    may_want = Tensor.is_floating_point if request.purpose.is_written else _wants_gradient
    inputs = tuple([(shape, t.dtype, t.device, wants and may_want(t)) for shape, t in pairs])
    settings = wants, torch.is_inference_mode_enabled(), torch.get_default_dtype(), device, internals.in_any_autocast()
    return Signature(
        request.adapter,
        request.layout,
        request.purpose,
        request.sequences,
        inputs,
        *settings,
        _global_hooks(),
        request.callees,
    )


def _global_hooks() -> tuple[int, ...]:
    if not any(tables := internals.global_hooks()):
        return ()
    return tuple([key for table in tables for key, hook in table.items() if not modes.tracks_modules(hook)])


def _guarded_outcome(request: Request, device: torch.device | None) -> Captured | Refusal:
    target, signature, sizes = request.target, _signature(request, device), request.sizes
    found = cache.known(target, signature, sizes)
    if found is None and (not request.may_trace or _is_lazy(target)):
        return UNKNOWN
    try:
        guarded, outcome = found or first_use.run("capturing a step", cache.traced, target, signature, sizes)
    except first_use.Unfinished:
        return Refusal(None)
    if guarded is None or guarded.is_compared or type(outcome) is not Captured:
        return outcome
    if objection := outcome.translation.kernel_objection:
        # An eager call gives up such a cell. A tracer's graph keeps it, since a plain loop would fix the number of
        # steps.
        guarded.outcome = Refusal(Unfusable(objection, FEWER_PIECES), mixes_rows=False, has_effects=outcome.assigns)
        return guarded.outcome
    if not modes.is_eager((*request.tensors, *outcome.leaves)) or (given := request.first_step()) is None:
        return outcome
    try:
        reason = request.difference(outcome, given) if request.difference else _difference(request, outcome, given)
    except Exception:
        # The plain loop will raise this error itself, unless padding caused it. The comparison waits for a later call.
        return Refusal(None, mixes_rows=False, holds_rows=True, has_effects=outcome.assigns)
    if guarded.outcome_for(target, sizes) is None:
        # Another thread has changed the target meanwhile.
        return Refusal(None)
    guarded.is_compared = True
    if reason is not None:
        guarded.outcome = outcome = Refusal(reason)
    return outcome


def _difference(request: Request, captured: Captured, given: Sequence[Tensor]) -> Unfusable | None:
    def real(inputs: Sequence[Tensor]) -> list[Tensor]:
        states, outputs, _ = request.adapter(request.target, request.layout)(*inputs)
        return [*states, *outputs]

    named = captured.translation.sizes_from([tensor.shape for tensor in given], captured.leaves)
    return difference(
        captured, captured.translation.typed(given, named), real, functools.partial(translated_step, captured, named)
    )


def _is_lazy(target: Any) -> bool:
    return any(map(internals.awaits_first_call, modules_of(target)))
