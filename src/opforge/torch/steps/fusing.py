"""Cells and steps as fused loops: asking whether one may be fused, and running it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import internals, modes, routes
from opforge.compiler.loops import run_loop
from opforge.core.errors import ShapeError
from opforge.ops.lengths import as_lengths
from opforge.ops.loops.timed import reached_outputs
from opforge.ops.recurrent.custom import ROWS, run_cell
from opforge.ops.recurrent.layer import precision_of
from opforge.torch import direct
from opforge.torch.capture import cache, proving
from opforge.torch.capture.cache import owner_of as owner_of
from opforge.torch.capture.forms import flat_cell, flat_step
from opforge.torch.capture.outcomes import Captured, Refusal
from opforge.torch.capture.proving import Request
from opforge.torch.capture.purpose import Purpose
from opforge.torch.int8_weights import stacked
from opforge.torch.steps.int8_cells import for_direct_call, int8_operands
from opforge.torch.steps.stepping import checked_resets, join_directions
from opforge.transforms.refusals import Unfusable, has_warned, place_of, warn_once

_HALVES = (torch.float16, torch.bfloat16)


def purpose_for(takes_bodies: bool, as_cell: bool, has_rows: bool, numbers: tuple[int, ...] = ()) -> Purpose:
    """On a device without kernels, only a cell is captured: it is no slower than the plain loop, but a body is."""
    return Purpose(as_cell or not takes_bodies, takes_bodies, has_rows, numbers)


_OF_CELLS = {takes_bodies: purpose_for(takes_bodies, True, True) for takes_bodies in (False, True)}


def outcome_of(cell: Any, kind: type | None, x: Tensor, states: Sequence[Tensor], seq_axis: int) -> Captured | Refusal:
    """Whether a cell may be fused. `states` have a leading axis of directions."""

    if internals.jit_state() is not None:
        with modes.unseen_by_jit():
            return outcome_of(cell, kind, x, states, seq_axis)

    def first_step() -> list[Tensor] | None:
        return [x.select(seq_axis, 0), *[state[0] for state in states]] if x.shape[0] and x.shape[1] else None

    tensors, purpose, rows = (x, *states), _OF_CELLS[routes.has_loop_kernels(x.device)], x.shape[1 - seq_axis]
    shapes = [t.shape[2:] for t in tensors]
    return proving.outcome_of(Request(cell, flat_cell, kind, purpose, 1, tensors, shapes, (rows,), first_step))


def outcome_of_step(
    step: Any,
    layouts: Any,
    xs: Sequence[Tensor],
    axes: Sequence[int],
    states: Sequence[Tensor],
    has_rows: bool,
    numbers: tuple[int, ...],
) -> Captured | Refusal:
    """Whether the step of a `scan` may be fused. Any of its sizes may change."""
    if internals.jit_state() is not None:
        with modes.unseen_by_jit():
            return outcome_of_step(step, layouts, xs, axes, states, has_rows, numbers)

    def first_step() -> list[Tensor] | None:
        is_empty = not all(t.numel() for t in (*xs, *states))
        return None if is_empty else [*[x.select(axis, 0) for x, axis in zip(xs, axes, strict=True)], *states]

    shapes, purpose = (
        _step_shapes(xs, axes, states),
        purpose_for(routes.has_loop_kernels(xs[0].device), False, has_rows, numbers),
    )
    sizes = (*shapes[0][:has_rows], *[size for shape in shapes for size in shape[has_rows:]])
    blanks, callees = [(None,) * (len(shape) - has_rows) for shape in shapes], cache.callees_of(step)
    return proving.outcome_of(
        Request(step, flat_step, layouts, purpose, len(xs), (*xs, *states), blanks, sizes, first_step, callees)
    )


def _step_shapes(xs: Sequence[Tensor], axes: Sequence[int], states: Sequence[Tensor]) -> list[tuple[int, ...]]:
    whole = [tuple(x.shape) for x in xs]
    slices = [shape[:axis] + shape[axis + 1 :] for shape, axis in zip(whole, axes, strict=True)]
    return slices + [tuple(state.shape) for state in states]


def warn(cell: torch.nn.Module, reason: Unfusable | None, owner: Any) -> None:
    if reason is not None and not has_warned(owner, reason):
        warn_once(owner, f"Recurrent: the cell {type(cell).__name__}", reason.at(place_of(cell.forward)))


def warn_of_step(step: Any, reason: Unfusable | None) -> None:
    if reason is not None and not has_warned(owner := owner_of(step), reason):
        name = getattr(step, "__name__", type(step).__name__)
        warn_once(owner, f"scan: the step {name}", reason.at(place_of(getattr(step, "forward", step))))


def run_step(
    captured: Captured,
    xs: Sequence[Tensor],
    axes: Sequence[int],
    states: Sequence[Tensor],
    dim: int | Sequence[int],
    reverse: bool,
    lengths: Any = None,
    resets: Tensor | None = None,
    owner: str = "scan",
) -> list[Tensor]:
    """The final states, then the outputs, stacked along `dim` or each along its own. `resets` is [T, B]."""
    translation, found, like = captured.translation, captured.found, xs[0]
    step, body = translation.step, translation.body
    needs_sizes = translation.sizes and (translation.numbers or translation.picks is None)
    sizes = translation.sizes_from(_step_shapes(xs, axes, states), found) if needs_sizes else {}
    given = translation.typed(states, sizes)
    ranks = [len(ref.shape) + 1 for ref in step.outputs[len(states) :]]
    dims = [dim] * len(ranks) if isinstance(dim, int) else dim
    if not all(-rank <= own < rank for own, rank in zip(dims, ranks, strict=True)):
        raise ShapeError(f"{owner}: dim={dim} is not an axis of each stacked y, whose ranks are {ranks}")
    if body is None:
        x, given = like.movedim(axes[0], 0), [state[None] for state in given]
        y, *finals = run_fused([captured], x, given, lengths, resets, 0, reverse)
        return [*[final[0].clone() for final in finals], *[y.movedim(0, own).contiguous() for own in dims]]
    keys: Sequence[Tensor] = ()
    if translation.draws:
        shape = translation.draws, like.shape[axes[0]], 2
        keys = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=like.device).unbind()
    picks = translation.picks
    constants = translation.weights_from(found, like, sizes) if picks is None else [found[k] for k in picks]
    if not like.is_cpu:
        # A step may use a scalar that lies on the host.
        constants = [constant.to(like.device) for constant in constants]
    operands, has_halves = [*given, *xs, *keys, *constants], translation.has_halves or internals.in_any_autocast()
    results = run_loop(
        body,
        list(map(modes.widened, operands)) if has_halves else operands,
        axes=[*axes, *[0] * len(keys), *map(operator.mod, dims, ranks)],
        reverse=reverse,
        lengths=None if lengths is None else as_lengths(owner, lengths),
        resets=resets,
        owner=owner,
    )
    if torch.is_grad_enabled() and modes.is_eager(operands):
        # Autograd marks every result as needing a gradient. One that the step has detached must not, or `numpy()`
        # fails.
        reached = reached_outputs(body, tuple([x.requires_grad for x in operands]))
        results = [
            y if is_reached or not y.requires_grad else y.detach()
            for y, is_reached in zip(results, reached, strict=True)
        ]
    if not has_halves:
        return list(results)
    dtypes = [*[state.dtype for state in given], *[ref.dtype for ref in step.outputs[len(states) :]]]
    return [result.to(dtype) for result, dtype in zip(results, dtypes, strict=True)]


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
    if first is None or last is None:
        return join_directions(
            [
                _run_direction(cell, x, [s[d : d + 1] for s in states], lengths, resets, seq_axis, reverse or d == 1)
                for d, cell in enumerate(cells)
            ]
        )
    together = first is last or first.cell == last.cell
    dtypes, precision = [state.dtype for state in states], {}
    if has_halves := x.dtype in _HALVES or any(dtype in _HALVES for dtype in dtypes):
        precision, x, *states = precision_of(x), *map(modes.widened, (x, *states))
    operands = [_operands(cell, x, seq_axis) for cell in cells]
    results = None
    if together and not first.per_row and not reverse and (given := for_direct_call(operands)):
        flat, int8, scaled = given
        results = direct.run_cell(first.cell, x, lengths, resets, states, flat, seq_axis, int8, scaled, **precision)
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
    if not has_halves:
        return results
    dtypes.insert(0, cells[0].translation.step.outputs[-1].dtype)
    return [result.to(dtype) for result, dtype in zip(results, dtypes, strict=True)]


def _run_direction(
    cell: Captured, x: Tensor, states: Sequence[Tensor], lengths: Any, resets: Any, seq_axis: int, reverse: bool
) -> list[Tensor]:
    if cell.translation.hoisted is not None:
        return run_fused([cell], x, states, lengths, resets, seq_axis, reverse)
    if resets is not None:
        resets = checked_resets("Recurrent", resets, x.device, x.shape[seq_axis], x.shape[1 - seq_axis], seq_axis)
    given = [state[0] for state in states]
    *finals, y = run_step(cell, [x], [seq_axis], given, seq_axis, reverse, lengths, resets, "Recurrent")
    # No result is a view, which `detach_` would refuse.
    return [y, *[torch.stack([final]) for final in finals]]


def _operands(cell: Captured, x: Tensor, seq_axis: int) -> list[Any]:
    """The `x` and the weights of the cell, for one direction."""
    translation, found = cell.translation, cell.found
    if translation.picks is not None and (x.is_cpu or not any(found[k].is_cpu for k in translation.picks)):
        return [x, *[found[position] for position in translation.picks]]
    if translation.step.calls and (operands := int8_operands(translation, found, x, seq_axis)):
        return operands
    assert translation.hoisted is not None
    weights = translation.weights_from(found, x, {ROWS: x.shape[1 - seq_axis]})
    return translation.hoisted.operands(x, weights, seq_axis)
