"""Cell modules as fused layers: finding out whether one may be fused, and running it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin

from opforge.arrays.torch import internals, modes
from opforge.compiler.staged.program import program_for
from opforge.core import first_use
from opforge.ops.lengths import as_lengths
from opforge.ops.recurrent.custom import run_cell
from opforge.ops.recurrent.layer import precision_of
from opforge.torch import direct
from opforge.torch.capture import cache
from opforge.torch.capture.comparison import difference
from opforge.torch.capture.outcomes import Captured, Refusal, Signature
from opforge.torch.int8_cells import int8_operands, int8_values
from opforge.torch.int8_weights import stacked
from opforge.torch.stepping import join_directions, packed
from opforge.transforms.refusals import FEWER_PIECES, Unfusable, has_warned, place_of, warn_once

_HALVES = (torch.float16, torch.bfloat16)
_hook_tables = operator.attrgetter(
    "_global_backward_hooks", "_global_backward_pre_hooks", "_global_forward_hooks", "_global_forward_pre_hooks"
)
_WATCHED = Unfusable("a mode or a kind of tensor of your own must see every call", "call the layer without it")


def flat_step(cell: Any, layout: type | None) -> Callable[..., Sequence[Any]]:
    def step(x: Tensor, *states: Tensor) -> Sequence[Any]:
        new = cell(x, packed(layout, states))
        return [new] if layout is None else new if isinstance(new, (tuple, list)) and len(new) == len(states) else []

    return step


def outcome_of(
    cell: Any, layout: type | None, x: Tensor, states: Sequence[Tensor], seq_axis: int
) -> Captured | Refusal:
    """`states` have a leading axis of directions."""
    if modes.is_eager((x, *states)) and not internals.in_function_mode():
        outcome = _guarded_outcome(cell, layout, x, states, seq_axis, None)
    else:
        with modes.unseen_by_jit():
            outcome = _watched_outcome(cell, layout, x, states, seq_axis)
    # A graph keeps a cell that is too large for a kernel, since a plain loop would fix its number of steps.
    if type(outcome) is Captured and type(x) is Tensor and not modes.in_jit_trace():
        program = program_for(outcome.translation.hoisted.cell)
        return (
            Refusal(Unfusable(program, FEWER_PIECES), mixes_rows=False, has_effects=outcome.assigns)
            if isinstance(program, str)
            else outcome
        )
    return outcome


def _signature(layout: type | None, tensors: Sequence[Tensor], device: torch.device | None) -> Signature:
    wants = torch.is_grad_enabled()
    inputs = tuple([(t.shape[2:], t.dtype, t.device, wants and t.requires_grad) for t in tensors])
    settings = wants, torch.is_inference_mode_enabled(), torch.get_default_dtype(), device
    return Signature(flat_step, layout, 1, inputs, *settings, internals.in_any_autocast(), _global_hooks())


def _global_hooks() -> tuple[int, ...]:
    if not any(tables := _hook_tables(torch.nn.modules.module)):
        return ()
    return tuple([key for table in tables for key, hook in table.items() if not modes.tracks_modules(hook)])


def _guarded_outcome(
    cell: Any, layout: type | None, x: Tensor, states: Sequence[Tensor], seq_axis: int, device: torch.device | None
) -> Captured | Refusal:
    signature, rows = _signature(layout, (x, *states), device), x.shape[1 - seq_axis]
    found = cache.known(cell, signature, rows)
    if found is None and _is_lazy(cell):
        return Refusal(None, settles=True)
    try:
        guarded, outcome = found or first_use.run("capturing a step", cache.traced, cell, signature, rows)
    except first_use.Unfinished:
        return Refusal(None)
    if guarded is None or guarded.is_compared or type(outcome) is not Captured:
        return outcome
    if not (x.shape[seq_axis] and rows and modes.is_eager((x, *states, *outcome.leaves))):
        return outcome
    reason = difference(flat_step(cell, layout), outcome, x.select(seq_axis, 0), [state[0] for state in states])
    if guarded.outcome_for(cell, rows) is None:
        # Another thread has changed the cell meanwhile.
        return Refusal(None)
    guarded.is_compared = True
    if reason is not None:
        guarded.outcome = outcome = Refusal(reason)
    return outcome


def _watched_outcome(
    cell: Any, layout: type | None, x: Tensor, states: Sequence[Tensor], seq_axis: int
) -> Captured | Refusal:
    """Under a mode, a transform or a tracer."""
    watchers = [*internals.function_modes(), *internals.dispatch_modes(), x, *states]
    if any(type(watcher).__module__.partition(".")[0] != "torch" for watcher in watchers):
        return Refusal(_WATCHED)
    device = None if (default := torch.get_default_device()).type == "cpu" else default
    if all(type(t) in (Tensor, torch.nn.Parameter) for t in (x, *states)) and not torch.compiler.is_exporting():
        return _guarded_outcome(cell, layout, x, states, seq_axis, device)
    # Fake tensors serve once, so their outcome needs no guards.
    signature, rows = _signature(layout, (x, *states), device), x.shape[1 - seq_axis]
    inputs: Any = tuple([(tuple(map(int, shape)), *others) for shape, *others in signature.inputs])
    return cache.once(cell, signature._replace(inputs=inputs), rows)


def _is_lazy(cell: torch.nn.Module) -> bool:
    return any(isinstance(part, LazyModuleMixin) and hasattr(part, "_initialize_hook") for part in cell.modules())


def warn(cell: torch.nn.Module, reason: Unfusable | None, owner: Any) -> None:
    if reason is not None and not has_warned(owner, reason):
        warn_once(owner, f"Recurrent: the cell {type(cell).__name__}", reason.at(place_of(cell.forward)))


def run_fused(
    cells: Sequence[Captured],
    x: Tensor,
    states: Sequence[Tensor],
    lengths: Any,
    resets: Any,
    seq_axis: int,
    reverse: bool,
) -> list[Tensor]:
    """`y` and the final states, from a cell for each direction. Two alike share one call, and so run side by side."""
    first, last = cells[0].translation.hoisted, cells[-1].translation.hoisted
    together = first is last or first.cell == last.cell
    dtypes, precision = [state.dtype for state in (states[0], *states)], {}
    if has_halves := x.dtype in _HALVES or any(dtype in _HALVES for dtype in dtypes):
        precision, x, *states = precision_of(x), *map(modes.widened, (x, *states))
    operands = [_operands(cell, x, seq_axis) for cell in cells]
    results = None
    if together and not first.per_row and not reverse:
        weights = [weight for own in operands for weight in own[1:]]
        results = direct.run_cell(first.cell, x, lengths, resets, states, weights, seq_axis)
    if results is None:
        marks = {"lengths": as_lengths("Recurrent", lengths), "resets": resets}
        marks = {name: mark for name, mark in marks.items() if mark is not None}

        def run(cell: Any, own: Sequence[Sequence[Any]], states: Sequence[Tensor], reverse: bool) -> list[Tensor]:
            weights = [stacked(parts) for parts in zip(*[each[1:] for each in own], strict=True)]
            named = dict(zip((*cell.states, *cell.weights), (*states, *weights), strict=True))
            return list(
                run_cell(cell, {"x": own[0][0], **marks, **named}, seq_axis=seq_axis, reverse=reverse, **precision)
            )

        if len(cells) == 1 or (together and not first.per_row):
            results = run(first.cell, operands, states, reverse)
        else:
            parts = [
                run(own.cell, [operands[d]], [s[d : d + 1] for s in states], d == 1)
                for d, own in enumerate((first, last))
            ]
            results = join_directions(parts)
    return [result.to(dtype) for result, dtype in zip(results, dtypes, strict=True)] if has_halves else results


def _operands(cell: Captured, x: Tensor, seq_axis: int) -> list[Any]:
    """The `x` and the weights of the cell, for one direction."""
    translation, found = cell.translation, cell.found
    if translation.picks is not None and x.is_cpu:
        return [x, *[found[position] for position in translation.picks]]
    if translation.step.calls and (int8 := int8_values(translation.step)):
        return int8_operands(translation, found, int8, x, seq_axis)
    return translation.hoisted.operands(x, translation.weights_from(found, x, x.shape[1 - seq_axis]), seq_axis)
